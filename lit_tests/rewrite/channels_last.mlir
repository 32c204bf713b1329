// RUN: %opt --korch-fission --korch-rewrite=rules=channels-last --mlir-elide-elementsattrs-if-larger=4 | filecheck %s

// The result keeps its layout.
func.func @convolution(%x: tensor<1x3x6x6xf32>) -> tensor<1x5x4x4xf32> {
  %w = arith.constant dense_resource<w> : tensor<5x3x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x5x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x5x4x4xf32>) -> tensor<1x5x4x4xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x3x6x6xf32>, tensor<5x3x3x3xf32>)
      outs(%y_init : tensor<1x5x4x4xf32>) -> tensor<1x5x4x4xf32>
  return %y : tensor<1x5x4x4xf32>
}
// CHECK-LABEL: @convolution
// CHECK: outs({{.*}} : tensor<4x4x5xf32>){{.*}}korch.kind = "linear"
// CHECK: outs({{.*}} : tensor<5x4x4xf32>){{.*}}korch.kind = "layout"

// -----

func.func @no_weights(%x: tensor<1x3x6x6xf32>, %w: tensor<5x3x3x3xf32>) -> tensor<1x5x4x4xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x5x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x5x4x4xf32>) -> tensor<1x5x4x4xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x3x6x6xf32>, tensor<5x3x3x3xf32>)
      outs(%y_init : tensor<1x5x4x4xf32>) -> tensor<1x5x4x4xf32>
  return %y : tensor<1x5x4x4xf32>
}
// CHECK-LABEL: @no_weights
// CHECK: linalg.generic
// CHECK-SAME: tensor<5x4x4xf32>
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return
