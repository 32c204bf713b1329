// RUN: %opt --korch-set-target="backend=cuda arch=sm_90" --korch-fission --korch-rewrite=rules=siblings | filecheck %s

func.func @shared_input(%x: tensor<4x8xf32>) -> tensor<4x6xf32> {
  %v = arith.constant dense_resource<v> : tensor<8x6xf32>
  %w = arith.constant dense_resource<w> : tensor<8x6xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x6xf32>
  %gate = linalg.matmul ins(%x, %v : tensor<4x8xf32>, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  %up = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.map { arith.mulf } ins(%gate, %up : tensor<4x6xf32>, tensor<4x6xf32>) outs(%zeros : tensor<4x6xf32>)
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @shared_input
// CHECK: ins(%arg0, {{.*}}tensor<8x12xf32>{{.*}}korch.kind = "linear"
// CHECK-NOT: korch.kind = "linear"
// CHECK: return

// -----

func.func @other_inputs(%x: tensor<4x8xf32>, %z: tensor<4x8xf32>) -> tensor<4x6xf32> {
  %v = arith.constant dense_resource<v> : tensor<8x6xf32>
  %w = arith.constant dense_resource<w> : tensor<8x6xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x6xf32>
  %gate = linalg.matmul ins(%x, %v : tensor<4x8xf32>, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  %up = linalg.matmul ins(%z, %w : tensor<4x8xf32>, tensor<8x6xf32>) outs(%zeros : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.map { arith.mulf } ins(%gate, %up : tensor<4x6xf32>, tensor<4x6xf32>) outs(%zeros : tensor<4x6xf32>)
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @other_inputs
// CHECK: ins(%arg0, {{.*}}korch.kind = "linear"
// CHECK: ins(%arg1, {{.*}}korch.kind = "linear"
