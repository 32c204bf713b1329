// RUN: %opt --korch-fission --korch-rewrite=rules=pack --mlir-elide-elementsattrs-if-larger=4 | filecheck %s
// RUN: %opt --korch-set-target='backend=cuda arch=sm_90' --korch-fission --korch-rewrite=rules=pack --mlir-elide-elementsattrs-if-larger=4 | filecheck %s --check-prefix=CUDA

// Packed weights cost nothing at run time, so they replace the others.
func.func @weights(%x: tensor<4x8xf32>) -> tensor<4x32xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x32xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x32xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x32xf32>) -> tensor<4x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x32xf32>)
      outs(%y_init : tensor<4x32xf32>) -> tensor<4x32xf32>
  return %y : tensor<4x32xf32>
}
// CHECK-LABEL: @weights
// CHECK: outs({{.*}} : tensor<2x8x16xf32>){{.*}}korch.kind = "layout"
// CHECK: korch.kind = "linear"
// CHECK-NOT: korch.either
// CHECK: return
// CUDA: korch.target = {arch = "sm_90", backend = "cuda"
// CUDA: outs({{.*}} : tensor<32x8xf32>){{.*}}korch.kind = "layout"
// CUDA-NOT: korch.either

// -----

func.func @transposed_operand(%x: tensor<4x8xf32>, %k: tensor<32x8xf32>) -> tensor<4x32xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x32xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x32xf32>) -> tensor<4x32xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>, affine_map<(i, j, k) -> (i, j)>], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %k : tensor<4x8xf32>, tensor<32x8xf32>) outs(%y_init : tensor<4x32xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %product = arith.mulf %a, %b : f32
    %r = arith.addf %product, %old : f32
    linalg.yield %r : f32
  } -> tensor<4x32xf32>
  return %y : tensor<4x32xf32>
}
// CHECK-LABEL: @transposed_operand
// CHECK: tensor<2x8x16xf32>
// CHECK: "korch.either"{{.*}}rules = ["pack"]

// -----

func.func @operand_in_order(%x: tensor<4x8xf32>, %k: tensor<8x32xf32>) -> tensor<4x32xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x32xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x32xf32>) -> tensor<4x32xf32>
  %y = linalg.matmul ins(%x, %k : tensor<4x8xf32>, tensor<8x32xf32>)
      outs(%y_init : tensor<4x32xf32>) -> tensor<4x32xf32>
  return %y : tensor<4x32xf32>
}
// CHECK-LABEL: @operand_in_order
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return
