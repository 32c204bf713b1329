// RUN: %opt --korch-fission --korch-rewrite=rules=upsampling,resize --mlir-elide-elementsattrs-if-larger=4 | filecheck %s

// Three taps after doubling are two taps for each of two phases.
func.func @upsampled(%x: tensor<1x4x8xf32>) -> tensor<1x8x14xf32> {
  %up_init = tensor.empty() : tensor<1x4x16xf32>
  %up = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (i, j, k)>], iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%up_init : tensor<1x4x16xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %k = linalg.index 2 : index
    %whole = arith.index_cast %k : index to i64
    %real = arith.sitofp %whole : i64 to f32
    %two = arith.constant 2.0 : f32
    %half = arith.divf %real, %two : f32
    %floor = math.floor %half : f32
    %near = arith.fptosi %floor : f32 to i64
    %at = arith.index_cast %near : i64 to index
    %r = tensor.extract %x[%i, %j, %at] : tensor<1x4x8xf32>
    linalg.yield %r : f32
  } -> tensor<1x4x16xf32>
  %w = arith.constant dense_resource<w> : tensor<8x4x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x8x14xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x8x14xf32>) -> tensor<1x8x14xf32>
  %y = linalg.conv_1d_ncw_fcw {strides = dense<1> : vector<1xi64>, dilations = dense<1> : vector<1xi64>} ins(%up, %w : tensor<1x4x16xf32>, tensor<8x4x3xf32>)
      outs(%y_init : tensor<1x8x14xf32>) -> tensor<1x8x14xf32>
  return %y : tensor<1x8x14xf32>
}
// CHECK-LABEL: @upsampled
// CHECK: tensor<2x2x4x8xf32>
// CHECK: "korch.either"{{.*}}rules = ["upsampling"]

// -----

func.func @not_upsampled(%x: tensor<1x8x8x8xf32>) -> tensor<1x8x6x6xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x8x3x3xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x8x6x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x8x6x6xf32>) -> tensor<1x8x6x6xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x8x8x8xf32>, tensor<8x8x3x3xf32>)
      outs(%y_init : tensor<1x8x6x6xf32>) -> tensor<1x8x6x6xf32>
  return %y : tensor<1x8x6x6xf32>
}
// CHECK-LABEL: @not_upsampled
// CHECK-NOT: korch.either
// CHECK: return

// -----

// A filter of one tap mixes the channels of the 8 pixels, and not of their 16 copies.
func.func @pointwise_after_resize(%x: tensor<1x4x8xf32>) -> tensor<1x6x16xf32> {
  %up_init = tensor.empty() : tensor<1x4x16xf32>
  %up = linalg.generic {indexing_maps = [affine_map<(i, j, k) -> (i, j, k)>], iterator_types = ["parallel", "parallel", "parallel"]}
      outs(%up_init : tensor<1x4x16xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %k = linalg.index 2 : index
    %whole = arith.index_cast %k : index to i64
    %real = arith.sitofp %whole : i64 to f32
    %two = arith.constant 2.0 : f32
    %half = arith.divf %real, %two : f32
    %floor = math.floor %half : f32
    %near = arith.fptosi %floor : f32 to i64
    %at = arith.index_cast %near : i64 to index
    %r = tensor.extract %x[%i, %j, %at] : tensor<1x4x8xf32>
    linalg.yield %r : f32
  } -> tensor<1x4x16xf32>
  %w = arith.constant dense_resource<w> : tensor<6x4x1xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x6x16xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x6x16xf32>) -> tensor<1x6x16xf32>
  %y = linalg.conv_1d_ncw_fcw {strides = dense<1> : vector<1xi64>, dilations = dense<1> : vector<1xi64>} ins(%up, %w : tensor<1x4x16xf32>, tensor<6x4x1xf32>)
      outs(%y_init : tensor<1x6x16xf32>) -> tensor<1x6x16xf32>
  return %y : tensor<1x6x16xf32>
}
// CHECK-LABEL: @pointwise_after_resize
// CHECK: outs({{.*}} : tensor<8x6xf32>)
// CHECK: "korch.either"{{.*}}rules = ["resize"]

// -----

func.func @pointwise_alone(%x: tensor<1x8x8x8xf32>) -> tensor<1x8x8x8xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x8x1x1xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<1x8x8x8xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<1x8x8x8xf32>) -> tensor<1x8x8x8xf32>
  %y = linalg.conv_2d_nchw_fchw {strides = dense<1> : vector<2xi64>, dilations = dense<1> : vector<2xi64>} ins(%x, %w : tensor<1x8x8x8xf32>, tensor<8x8x1x1xf32>)
      outs(%y_init : tensor<1x8x8x8xf32>) -> tensor<1x8x8x8xf32>
  return %y : tensor<1x8x8x8xf32>
}
// CHECK-LABEL: @pointwise_alone
// CHECK-NOT: korch.either
// CHECK: return
