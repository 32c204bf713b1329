// RUN: %opt --korch-fission --verify-diagnostics | filecheck %s

func.func @pad(%x: tensor<4x6xf32>) -> tensor<4x9xf32> {
  %fill = arith.constant 7.0 : f32
  %y = tensor.pad %x low[0, 1] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<4x6xf32> to tensor<4x9xf32>
  return %y : tensor<4x9xf32>
}
// CHECK-LABEL: @pad
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "layout"
// CHECK: tensor.extract %arg0
// CHECK: arith.constant 7.0
// CHECK: arith.select
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// Importers shred a reflecting pad into slices, flips and a concat. It comes back as one load.
func.func @reflecting_pad(%x: tensor<4x6xf32>) -> tensor<4x10xf32> {
  %left = tensor.extract_slice %x[0, 1] [4, 2] [1, 1] : tensor<4x6xf32> to tensor<4x2xf32>
  %right = tensor.extract_slice %x[0, 3] [4, 2] [1, 1] : tensor<4x6xf32> to tensor<4x2xf32>
  %before_init = tensor.empty() : tensor<4x2xf32>
  %before = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%before_init : tensor<4x2xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %last = arith.constant 1 : index
    %back = arith.subi %last, %j : index
    %r = tensor.extract %left[%i, %back] : tensor<4x2xf32>
    linalg.yield %r : f32
  } -> tensor<4x2xf32>
  %after_init = tensor.empty() : tensor<4x2xf32>
  %after = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%after_init : tensor<4x2xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %last = arith.constant 1 : index
    %back = arith.subi %last, %j : index
    %r = tensor.extract %right[%i, %back] : tensor<4x2xf32>
    linalg.yield %r : f32
  } -> tensor<4x2xf32>
  %y = tensor.concat dim(1) %before, %x, %after : (tensor<4x2xf32>, tensor<4x6xf32>, tensor<4x2xf32>) -> tensor<4x10xf32>
  return %y : tensor<4x10xf32>
}
// CHECK-LABEL: @reflecting_pad
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "layout"
// CHECK-NOT: arith.select
// CHECK: tensor.extract %arg0
// CHECK-NEXT: linalg.yield
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @concat(%p: tensor<4x2xf32>, %q: tensor<4x3xf32>) -> tensor<4x5xf32> {
  %y = tensor.concat dim(1) %p, %q : (tensor<4x2xf32>, tensor<4x3xf32>) -> tensor<4x5xf32>
  return %y : tensor<4x5xf32>
}
// CHECK-LABEL: @concat
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "layout"
// CHECK: tensor.extract %arg0
// CHECK: tensor.extract %arg1
// CHECK: arith.select
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @slice(%x: tensor<8x8xf32>) -> tensor<2x3xf32> {
  %y = tensor.extract_slice %x[1, 2] [2, 3] [3, 2] : tensor<8x8xf32> to tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
// CHECK-LABEL: @slice
// CHECK: linalg.generic
// CHECK-SAME: (d0 * 3 + 1, d1 * 2 + 2)
// CHECK-SAME: korch.kind = "layout"
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

func.func @insert_slice(%x: tensor<2x2xf32>, %into: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = tensor.insert_slice %x into %into[1, 1] [2, 2] [1, 1] : tensor<2x2xf32> into tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
// CHECK-LABEL: @insert_slice
// CHECK: linalg.generic
// CHECK-SAME: %arg1
// CHECK-SAME: korch.kind = "layout"
// CHECK: tensor.extract %arg0
// CHECK: arith.select
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// A reshape moves nothing, so it is no primitive.
func.func @reshape(%x: tensor<4x6xf32>) -> tensor<24xf32> {
  %y = tensor.collapse_shape %x [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  return %y : tensor<24xf32>
}
// CHECK-LABEL: @reshape
// CHECK-NOT: linalg.generic
// CHECK: flow.tensor.reshape %arg0
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// The index arithmetic of a resize leaves the floats.
func.func @resize(%x: tensor<4x6xf32>) -> tensor<4x12xf32> {
  %y_init = tensor.empty() : tensor<4x12xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      outs(%y_init : tensor<4x12xf32>) {
  ^bb0(%old: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %whole = arith.index_cast %j : index to i64
    %real = arith.sitofp %whole : i64 to f32
    %two = arith.constant 2.0 : f32
    %half = arith.divf %real, %two : f32
    %floor = math.floor %half : f32
    %near = arith.fptosi %floor : f32 to i64
    %at = arith.index_cast %near : i64 to index
    %r = tensor.extract %x[%i, %at] : tensor<4x6xf32>
    linalg.yield %r : f32
  } -> tensor<4x12xf32>
  return %y : tensor<4x12xf32>
}
// CHECK-LABEL: @resize
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "layout"
// CHECK-NOT: math.floor
// CHECK: linalg.yield
// CHECK-NOT: linalg.generic
// CHECK: return

// -----

// A loaded index is clamped to its table.
func.func @gather(%table: tensor<10x4xf32>, %ids: tensor<3xi64>) -> tensor<3x4xf32> {
  %y_init = tensor.empty() : tensor<3x4xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%ids : tensor<3xi64>) outs(%y_init : tensor<3x4xf32>) {
  ^bb0(%a: i64, %old: f32):
    %row = arith.index_cast %a : i64 to index
    %j = linalg.index 1 : index
    %r = tensor.extract %table[%row, %j] : tensor<10x4xf32>
    linalg.yield %r : f32
  } -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
// CHECK-LABEL: @gather
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "layout"
// CHECK: arith.maxsi
// CHECK: arith.minsi
// CHECK: tensor.extract %arg0
// CHECK-NOT: linalg.generic
// CHECK: return
