// RUN: %opt --korch-fission | filecheck %s
// RUN: %opt --korch-fission=merge=false | filecheck %s --check-prefix=APART

func.func @chain(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %e_init = tensor.empty() : tensor<4x8xf32>
  %e = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x8xf32>) outs(%e_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.exp %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%e : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.negf %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @chain
// CHECK: linalg.generic
// CHECK-SAME: korch.kind = "elementwise"
// CHECK: math.exp
// CHECK-NEXT: arith.negf
// CHECK-NOT: linalg.generic
// CHECK: return
// APART: korch.id = 0
// APART: math.exp
// APART: korch.id = 1
// APART: arith.negf
