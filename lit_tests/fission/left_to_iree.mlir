// RUN: %opt --korch-fission --verify-diagnostics | filecheck %s

// The work on both sides of an unknown op is still split.
func.func @unknown_op(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %e_init = tensor.empty() : tensor<4x8xf32>
  %e = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x8xf32>) outs(%e_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.exp %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  // expected-remark @below {{'vendor.shuffle' is left to IREE: there is no rule for it}}
  %s = "vendor.shuffle"(%e) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.softmax dimension(1) ins(%s : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @unknown_op
// CHECK: korch.kind = "elementwise"
// CHECK: "vendor.shuffle"{{.*}}korch.left = "there is no rule for it"
// CHECK: korch.kind = "reduce"

// -----

func.func @dynamic(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  // expected-remark @below {{'linalg.softmax' is left to IREE: it has a dynamic shape}}
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x8xf32>) outs(%x : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
// CHECK-LABEL: @dynamic
// CHECK-NEXT: linalg.softmax
// CHECK-NEXT: return

// -----

func.func @dynamic_offset(%x: tensor<8x8xf32>, %at: index) -> tensor<2x3xf32> {
  // expected-remark @below {{'tensor.extract_slice' is left to IREE: its offsets or sizes are known only at run time}}
  %y = tensor.extract_slice %x[%at, 0] [2, 3] [1, 1] : tensor<8x8xf32> to tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
// CHECK-LABEL: @dynamic_offset
// CHECK-NEXT: tensor.extract_slice
// CHECK-NEXT: return

// -----

func.func @no_plain_reduction(%x: tensor<4x8xf32>) -> tensor<4xf32> {
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4xf32>) -> tensor<4xf32>
  // expected-remark @below {{'linalg.generic' is left to IREE: its reduction is no plain sum}}
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x8xf32>) outs(%y_init : tensor<4xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.subf %a, %old : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}
// CHECK-LABEL: @no_plain_reduction
// CHECK: linalg.generic {{.*}}korch.left
// CHECK: arith.subf

// -----

func.func @complex(%x: tensor<4xcomplex<f32>>) -> tensor<8xcomplex<f32>> {
  // expected-remark @below {{'tensor.concat' is left to IREE: it has elements of type complex<f32>}}
  %y = tensor.concat dim(0) %x, %x : (tensor<4xcomplex<f32>>, tensor<4xcomplex<f32>>) -> tensor<8xcomplex<f32>>
  return %y : tensor<8xcomplex<f32>>
}
// CHECK-LABEL: @complex
// CHECK-NEXT: tensor.concat
// CHECK-NEXT: return
