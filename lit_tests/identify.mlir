// RUN: %opt --korch-fission --korch-identify | filecheck %s
// RUN: %opt --korch-fission --korch-identify=max-primitives=1 | filecheck %s --check-prefix=ALONE

func.func @softmax(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @softmax
// CHECK-DAG: "korch.candidate"() {form = "reduce", key = "{{.*}}", outputs = [0], primitives = [0]}
// CHECK-DAG: "korch.candidate"() {form = "map", key = "{{.*}}", outputs = [1], primitives = [1]}
// CHECK-DAG: "korch.candidate"() {form = "reduce", key = "{{.*}}", outputs = [3], primitives = [0, 1, 2, 3]}
// ALONE: korch.candidate
// ALONE-NOT: primitives = [{{[0-9]+}},

// -----

// A path from the first primitive to the last leaves through an unknown op, so they are not convex.
func.func @not_convex(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %e_init = tensor.empty() : tensor<4x8xf32>
  %e = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x8xf32>) outs(%e_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.exp %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  %s = "vendor.shuffle"(%e) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%e, %s : tensor<4x8xf32>, tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %r = arith.addf %a, %b : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @not_convex
// CHECK-NOT: outputs = [0, 1]
// CHECK: return

// -----

func.func @no_primitives(%y: tensor<4x8xf32>) -> tensor<4x8xf32> {
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @no_primitives
// CHECK-NEXT: return
