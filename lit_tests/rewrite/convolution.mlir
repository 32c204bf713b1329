// RUN: %opt --korch-fission --korch-rewrite=rules=winograd,few-channels --mlir-elide-elementsattrs-if-larger=4 | filecheck %s

// Each of the 4x4 phases has a matmul over the 3x3 tiles.
func.func @winograd(%x: tensor<1x16x8x8xf32>) -> tensor<1x16x6x6xf32> {
  %w = arith.constant dense_resource<w> : tensor<16x16x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x16x6x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x16x8x8xf32>, tensor<16x16x3x3xf32>)
      outs(%y_init : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  return %y : tensor<1x16x6x6xf32>
}
// CHECK-LABEL: @winograd
// CHECK: outs({{.*}} : tensor<4x4x3x3x16xf32>){{.*}}korch.kind = "linear"
// CHECK: "korch.either"{{.*}}rules = ["winograd"]

// -----

func.func @winograd_needs_a_stride_below_three(%x: tensor<1x16x9x9xf32>) -> tensor<1x16x3x3xf32> {
  %w = arith.constant dense_resource<w> : tensor<16x16x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x16x3x3xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x16x3x3xf32>) -> tensor<1x16x3x3xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<3> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x16x9x9xf32>, tensor<16x16x3x3xf32>)
      outs(%y_init : tensor<1x16x3x3xf32>) -> tensor<1x16x3x3xf32>
  return %y : tensor<1x16x3x3xf32>
}
// CHECK-LABEL: @winograd_needs_a_stride_below_three
// CHECK-NOT: korch.either
// CHECK: return

// -----

func.func @winograd_needs_channels(%x: tensor<1x8x8x8xf32>) -> tensor<1x8x6x6xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x8x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x8x6x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x8x6x6xf32>) -> tensor<1x8x6x6xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x8x8x8xf32>, tensor<8x8x3x3xf32>)
      outs(%y_init : tensor<1x8x6x6xf32>) -> tensor<1x8x6x6xf32>
  return %y : tensor<1x8x6x6xf32>
}
// CHECK-LABEL: @winograd_needs_channels
// CHECK-NOT: korch.either
// CHECK: return

// -----

func.func @winograd_needs_constant_weights(%x: tensor<1x16x8x8xf32>, %w: tensor<16x16x3x3xf32>) -> tensor<1x16x6x6xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x16x6x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x16x8x8xf32>, tensor<16x16x3x3xf32>)
      outs(%y_init : tensor<1x16x6x6xf32>) -> tensor<1x16x6x6xf32>
  return %y : tensor<1x16x6x6xf32>
}
// CHECK-LABEL: @winograd_needs_constant_weights
// CHECK-NOT: korch.either
// CHECK: return

// -----

// The five taps of a row join the three channels.
func.func @few_channels(%x: tensor<1x8x8x8xf32>) -> tensor<1x3x4x4xf32> {
  %w = arith.constant dense_resource<w> : tensor<3x8x5x5xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x3x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x8x8x8xf32>, tensor<3x8x5x5xf32>)
      outs(%y_init : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  return %y : tensor<1x3x4x4xf32>
}
// CHECK-LABEL: @few_channels
// CHECK: outs({{.*}} : tensor<4x8x5x3xf32>)
// CHECK: "korch.either"{{.*}}rules = ["few-channels"]

// -----

func.func @enough_channels(%x: tensor<1x8x8x8xf32>) -> tensor<1x8x4x4xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x8x5x5xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x8x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x8x4x4xf32>) -> tensor<1x8x4x4xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x8x8x8xf32>, tensor<8x8x5x5xf32>)
      outs(%y_init : tensor<1x8x4x4xf32>) -> tensor<1x8x4x4xf32>
  return %y : tensor<1x8x4x4xf32>
}
// CHECK-LABEL: @enough_channels
// CHECK-NOT: korch.either
// CHECK: return
