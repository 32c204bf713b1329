// RUN: %opt --korch-fission --verify-diagnostics | filecheck %s

// The fill of zeros becomes the start of the sum.
func.func @matmul(%p: tensor<4x8xf32>, %q: tensor<8x6xf32>) -> tensor<4x6xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%p, %q : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @matmul
// CHECK: linalg.generic
// CHECK-SAME: (d0, d2)
// CHECK-SAME: (d2, d1)
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @batch_matmul(%p: tensor<2x4x8xf32>, %q: tensor<2x8x6xf32>) -> tensor<2x4x6xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<2x4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<2x4x6xf32>) -> tensor<2x4x6xf32>
  %y = linalg.batch_matmul ins(%p, %q : tensor<2x4x8xf32>, tensor<2x8x6xf32>)
      outs(%y_init : tensor<2x4x6xf32>) -> tensor<2x4x6xf32>
  return %y : tensor<2x4x6xf32>
}
// CHECK-LABEL: @batch_matmul
// CHECK: linalg.generic
// CHECK-SAME: (d0, d1, d3)
// CHECK-SAME: (d0, d3, d2)
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// A bias in `outs` is a primitive of its own.
func.func @bias(%p: tensor<4x8xf32>, %q: tensor<8x6xf32>, %c: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %y = linalg.matmul ins(%p, %q : tensor<4x8xf32>, tensor<8x6xf32>) outs(%c : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @bias
// CHECK: korch.kind = "linear"
// CHECK: linalg.generic
// CHECK-SAME: %arg2
// CHECK-SAME: korch.kind = "elementwise"
// CHECK: arith.addf
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// A transpose is a view: the matmul reads through it.
func.func @transposed(%p: tensor<4x8xf32>, %q: tensor<6x8xf32>) -> tensor<4x6xf32> {
  %e = tensor.empty() : tensor<8x6xf32>
  %t = linalg.transpose ins(%q : tensor<6x8xf32>) outs(%e : tensor<8x6xf32>) permutation = [1, 0]
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%p, %t : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @transposed
// CHECK: linalg.generic
// CHECK-SAME: (d0, d2)
// CHECK-SAME: (d1, d2)
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @conv_1d(%x: tensor<1x3x10xf32>, %w: tensor<4x3x3xf32>) -> tensor<1x4x8xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x4x8xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x4x8xf32>) -> tensor<1x4x8xf32>
  %y = linalg.conv_1d_ncw_fcw {strides = dense<1> : vector<1xi64>, dilations = dense<1> : vector<1xi64>} ins(%x, %w : tensor<1x3x10xf32>, tensor<4x3x3xf32>)
      outs(%y_init : tensor<1x4x8xf32>) -> tensor<1x4x8xf32>
  return %y : tensor<1x4x8xf32>
}
// CHECK-LABEL: @conv_1d
// CHECK: linalg.generic
// CHECK-SAME: d1 + d3
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @conv_strided_dilated(%x: tensor<1x3x11x11xf32>, %w: tensor<4x3x3x3xf32>) -> tensor<1x4x4x4xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x4x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x4x4x4xf32>) -> tensor<1x4x4x4xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<2> : vector<2xi64>, dilations = dense<2> : vector<2xi64>} ins(%x, %w : tensor<1x3x11x11xf32>, tensor<4x3x3x3xf32>)
      outs(%y_init : tensor<1x4x4x4xf32>) -> tensor<1x4x4x4xf32>
  return %y : tensor<1x4x4x4xf32>
}
// CHECK-LABEL: @conv_strided_dilated
// CHECK: linalg.generic
// CHECK-SAME: d1 * 2 + d4 * 2
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @conv_channels_last(%x: tensor<1x6x6x3xf32>, %w: tensor<3x3x3x5xf32>) -> tensor<1x4x4x5xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x4x4x5xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x4x4x5xf32>) -> tensor<1x4x4x5xf32>
  %y = linalg.conv_2d_nhwc_hwcf {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x6x6x3xf32>, tensor<3x3x3x5xf32>)
      outs(%y_init : tensor<1x4x4x5xf32>) -> tensor<1x4x4x5xf32>
  return %y : tensor<1x4x4x5xf32>
}
// CHECK-LABEL: @conv_channels_last
// CHECK: linalg.generic
// CHECK-SAME: d0 + d3, d1 + d4, d5
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @conv_3d(%x: tensor<1x2x4x4x4xf32>, %w: tensor<3x2x2x2x2xf32>) -> tensor<1x3x3x3x3xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x3x3x3x3xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x3x3x3x3xf32>) -> tensor<1x3x3x3x3xf32>
  %y = linalg.conv_3d_ncdhw_fcdhw {strides = dense<1> : vector<3xi64>, dilations = dense<1> : vector<3xi64>} ins(%x, %w : tensor<1x2x4x4x4xf32>, tensor<3x2x2x2x2xf32>)
      outs(%y_init : tensor<1x3x3x3x3xf32>) -> tensor<1x3x3x3x3xf32>
  return %y : tensor<1x3x3x3x3xf32>
}
// CHECK-LABEL: @conv_3d
// CHECK: linalg.generic
// CHECK-SAME: d1 + d5, d2 + d6, d3 + d7
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @conv_grouped(%x: tensor<1x2x3x6x6xf32>, %w: tensor<2x5x3x3x3xf32>) -> tensor<1x2x5x4x4xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x2x5x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x2x5x4x4xf32>) -> tensor<1x2x5x4x4xf32>
  %y = linalg.conv_2d_ngchw_gfchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x2x3x6x6xf32>, tensor<2x5x3x3x3xf32>)
      outs(%y_init : tensor<1x2x5x4x4xf32>) -> tensor<1x2x5x4x4xf32>
  return %y : tensor<1x2x5x4x4xf32>
}
// CHECK-LABEL: @conv_grouped
// CHECK: linalg.generic
// CHECK-SAME: (0, d0, d4, d2 + d5, d3 + d6)
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// No pixel serves two channels, so this is a window and no contraction.
func.func @conv_depthwise(%x: tensor<1x3x6x6xf32>) -> tensor<1x3x4x4xf32> {
  %w = arith.constant dense_resource<w> : tensor<3x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x3x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  %y = linalg.depthwise_conv_2d_nchw_chw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x3x6x6xf32>, tensor<3x3x3xf32>)
      outs(%y_init : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  return %y : tensor<1x3x4x4xf32>
}
// CHECK-LABEL: @conv_depthwise
// CHECK: linalg.generic
// CHECK-SAME: d1 + d3, d2 + d4
// CHECK-SAME: korch.kind = "reduce"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// A transposed convolution arrives as its input spread over zeros.
func.func @conv_transposed(%x: tensor<1x2x3x3xf32>, %w: tensor<4x2x3x3xf32>) -> tensor<1x4x5x5xf32> {
  %z_start = arith.constant 0.0 : f32
  %z_empty = tensor.empty() : tensor<1x2x7x7xf32>
  %z_init = linalg.fill ins(%z_start : f32) outs(%z_empty : tensor<1x2x7x7xf32>) -> tensor<1x2x7x7xf32>
  %spread = tensor.insert_slice %x into %z_init[0, 0, 1, 1] [1, 2, 3, 3] [1, 1, 2, 2]
      : tensor<1x2x3x3xf32> into tensor<1x2x7x7xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x4x5x5xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x4x5x5xf32>) -> tensor<1x4x5x5xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%spread, %w : tensor<1x2x7x7xf32>, tensor<4x2x3x3xf32>)
      outs(%y_init : tensor<1x4x5x5xf32>) -> tensor<1x4x5x5xf32>
  return %y : tensor<1x4x5x5xf32>
}
// CHECK-LABEL: @conv_transposed
// CHECK: korch.kind = "layout"
// CHECK: arith.select
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return
