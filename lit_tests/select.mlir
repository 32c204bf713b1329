// RUN: %opt --korch-fission --korch-identify --korch-select=latencies=0:5,1:5,0+1:8 | filecheck %s
// RUN: %opt --korch-fission --korch-identify --korch-select=latencies=0:5,1:6,0+1:12 | filecheck %s --check-prefix=APART
// RUN: not %opt --korch-fission --korch-identify --korch-select=latencies=0:5 2>&1 | filecheck %s --check-prefix=NO-PLAN

func.func @two_stages(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %sum_start = arith.constant 0.0 : f32
  %sum_empty = tensor.empty() : tensor<4xf32>
  %sum_init = linalg.fill ins(%sum_start : f32) outs(%sum_empty : tensor<4xf32>) -> tensor<4xf32>
  %sum = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x8xf32>) outs(%sum_init : tensor<4xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.addf %a, %old : f32
    linalg.yield %r : f32
  } -> tensor<4xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sum : tensor<4x8xf32>, tensor<4xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %r = arith.divf %a, %b : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @two_stages
// CHECK-NEXT: "korch.kernel"
// CHECK: korch.id = 0
// CHECK-NOT: korch.kernel
// CHECK: korch.id = 1
// CHECK: form = "reduce", {{.*}}latency_us = 8.0
// CHECK-NEXT: return

// APART: "korch.kernel"
// APART: form = "reduce", {{.*}}latency_us = 5.0
// APART-NEXT: "korch.kernel"
// APART: form = "map", {{.*}}latency_us = 6.0
// APART-NEXT: return

// NO-PLAN: select.mlir:{{.*}} error:

// -----

// Work on constants needs no kernel.
func.func @constant() -> tensor<4x8xf32> {
  %w = arith.constant dense_resource<w> : tensor<4x8xf32>
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%w : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.exp %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @constant
// CHECK-NOT: korch.kernel
// CHECK: return
