// RUN: %opt --korch-set-target="backend=cuda arch=sm_90 processors=132" --korch-fission --korch-rewrite=rules=norm,variance | filecheck %s
// RUN: %opt --korch-fission --korch-rewrite=rules=norm,variance | filecheck %s --check-prefix=CPU

// CPU-NOT: korch.either

!image = tensor<64x64x4xf32>
func.func @variance(%x: !image, %mean: tensor<4xf32>) -> (tensor<4xf32>, !image) {
  %empty = tensor.empty() : !image
  %zeros = arith.constant dense<0.0> : tensor<4xf32>
  %means = linalg.broadcast ins(%mean : tensor<4xf32>) outs(%empty : !image) dimensions = [0, 1]
  %centred = linalg.map { arith.subf } ins(%x, %means : !image, !image) outs(%empty : !image)
  %squares = linalg.map { arith.mulf } ins(%centred, %centred : !image, !image) outs(%empty : !image)
  %y = linalg.reduce { arith.addf } ins(%squares : !image) outs(%zeros : tensor<4xf32>) dimensions = [0, 1]
  return %y, %centred : tensor<4xf32>, !image
}
// Each row of the image has a sum, and a sum of squares that does not read the whole mean.
// CHECK-LABEL: @variance
// CHECK: %[[SUMS:\w+]] = linalg.generic {{.*}}ins(%arg0 : {{.*}}tensor<64x4xf32>)
// CHECK: ins(%arg0, %[[SUMS]] : {{.*}}outs({{.*}}tensor<64x4xf32>)
// CHECK: "korch.either"{{.*}}rules = ["variance"]

// -----

!rows = tensor<4x8xf32>
func.func @scaled(%x: !rows, %squares: tensor<4xf32>) -> tensor<4x6xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x6xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x6xf32>
  %empty = tensor.empty() : !rows
  %root = linalg.map { math.sqrt } ins(%squares : tensor<4xf32>) outs(%squares : tensor<4xf32>)
  %roots = linalg.broadcast ins(%root : tensor<4xf32>) outs(%empty : !rows) dimensions = [1]
  %n = linalg.map { arith.divf } ins(%x, %roots : !rows, !rows) outs(%empty : !rows)
  %y = linalg.matmul ins(%n, %w : !rows, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @scaled
// CHECK: ins(%arg0, {{.*}}korch.kind = "linear"
// CHECK: "korch.either"{{.*}}rules = ["norm"]

// -----

!rows = tensor<4x8xf32>
func.func @unbounded(%x: !rows, %divisor: tensor<4xf32>) -> tensor<4x6xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x6xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x6xf32>
  %empty = tensor.empty() : !rows
  %divisors = linalg.broadcast ins(%divisor : tensor<4xf32>) outs(%empty : !rows) dimensions = [1]
  %n = linalg.map { arith.divf } ins(%x, %divisors : !rows, !rows) outs(%empty : !rows)
  %y = linalg.matmul ins(%n, %w : !rows, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @unbounded
// CHECK-NOT: korch.either
// CHECK: return
