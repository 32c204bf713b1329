// RUN: %opt --korch-fission --verify-diagnostics | filecheck %s

func.func @softmax(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @softmax
// CHECK-NOT: linalg.softmax
// CHECK: korch.kind = "reduce"
// CHECK: arith.maximumf
// CHECK: korch.kind = "elementwise"
// CHECK: math.exp
// CHECK: korch.kind = "reduce"
// CHECK: arith.addf
// CHECK: korch.kind = "elementwise"
// CHECK: arith.divf
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @attention(%q: tensor<2x4x8xf32>, %k: tensor<2x6x8xf32>, %v: tensor<2x6x5xf32>) -> tensor<2x4x5xf32> {
  %e = tensor.empty() : tensor<2x4x5xf32>
  %scale = arith.constant 0.5 : f32
  %y = iree_linalg_ext.attention <indexing_maps = [
      affine_map<(b, m, d, k, n) -> (b, m, d)>, affine_map<(b, m, d, k, n) -> (b, k, d)>,
      affine_map<(b, m, d, k, n) -> (b, k, n)>, affine_map<(b, m, d, k, n) -> ()>,
      affine_map<(b, m, d, k, n) -> (b, m, n)>]>
      ins(%q, %k, %v, %scale : tensor<2x4x8xf32>, tensor<2x6x8xf32>, tensor<2x6x5xf32>, f32) outs(%e : tensor<2x4x5xf32>) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> tensor<2x4x5xf32>
  return %y : tensor<2x4x5xf32>
}
// CHECK-LABEL: @attention
// CHECK-NOT: iree_linalg_ext
// CHECK: korch.kind = "linear"
// CHECK: korch.kind = "elementwise"
// CHECK: korch.kind = "reduce"
// CHECK: arith.maximumf
// CHECK: korch.kind = "elementwise"
// CHECK: math.exp
// CHECK: korch.kind = "reduce"
// CHECK: arith.addf
// CHECK: korch.kind = "elementwise"
// CHECK: arith.divf
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "linear"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// The square joins the sum that alone reads it. The scale, read by a whole row, stays apart.
func.func @rms_norm(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %square_init = tensor.empty() : tensor<4x8xf32>
  %square = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x8xf32>) outs(%square_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.mulf %a, %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  %sum_start = arith.constant 0.0 : f32
  %sum_empty = tensor.empty() : tensor<4xf32>
  %sum_init = linalg.fill ins(%sum_start : f32) outs(%sum_empty : tensor<4xf32>) -> tensor<4xf32>
  %sum = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%square : tensor<4x8xf32>) outs(%sum_init : tensor<4xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.addf %a, %old : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  %scale_init = tensor.empty() : tensor<4xf32>
  %scale = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%sum : tensor<4xf32>) outs(%scale_init : tensor<4xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.rsqrt %a : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %scale : tensor<4x8xf32>, tensor<4xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %r = arith.mulf %a, %b : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @rms_norm
// CHECK: korch.id = 0 : i64, korch.kind = "reduce"
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf
// CHECK: korch.kind = "elementwise"
// CHECK: math.rsqrt
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "elementwise"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @max_pool(%x: tensor<1x3x8x8xf32>, %window: tensor<2x2xf32>) -> tensor<1x3x4x4xf32> {
  %y_start = arith.constant 0xFF800000 : f32
  %y_empty = tensor.empty() : tensor<1x3x4x4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  %y = linalg.pooling_nchw_max {strides = dense<2> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %window : tensor<1x3x8x8xf32>, tensor<2x2xf32>)
      outs(%y_init : tensor<1x3x4x4xf32>) -> tensor<1x3x4x4xf32>
  return %y : tensor<1x3x4x4xf32>
}
// CHECK-LABEL: @max_pool
// CHECK: linalg.generic
// CHECK-SAME: d1 * 2 + d3, d2 * 2 + d4
// CHECK-SAME: korch.kind = "reduce"
// CHECK: arith.maximumf
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @sum_pool(%x: tensor<1x6x6x3xf32>, %window: tensor<3x3xf32>) -> tensor<1x4x4x3xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x4x4x3xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
  %y = linalg.pooling_nhwc_sum {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %window : tensor<1x6x6x3xf32>, tensor<3x3xf32>)
      outs(%y_init : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
  return %y : tensor<1x4x4x3xf32>
}
// CHECK-LABEL: @sum_pool
// CHECK: linalg.generic
// CHECK-SAME: d0 + d3, d1 + d4
// CHECK-SAME: korch.kind = "reduce"
// CHECK: arith.addf
// CHECK-NOT: linalg.generic
// CHECK: return
