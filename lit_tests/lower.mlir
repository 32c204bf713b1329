// RUN: %opt --korch-fission --korch-identify --korch-select=generator=vector --korch-lower | filecheck %s --check-prefixes=CHECK,OURS
// RUN: %opt --korch-fission --korch-identify --korch-select=generator=iree --korch-lower | filecheck %s --check-prefixes=CHECK,IREE

// OURS: stream.executable private @[[KERNEL:korch_map_[0-9a-f]+]]
func.func @kernel(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = math.exp %a : f32
    linalg.yield %r : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK: func.func @kernel
// OURS-NEXT: flow.dispatch @[[KERNEL]]::@[[KERNEL]](%arg0)
// IREE-NEXT: flow.dispatch.region
// IREE: math.exp
// CHECK-NOT: korch.
// CHECK: return

// -----

func.func @constants_fold() -> tensor<2xf32> {
  %w = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %y_init = tensor.empty() : tensor<2xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%w : tensor<2xf32>) outs(%y_init : tensor<2xf32>) {
  ^bb0(%a: f32, %old: f32):
    %r = arith.negf %a : f32
    linalg.yield %r : f32
  } -> tensor<2xf32>
  return %y : tensor<2xf32>
}
// CHECK-LABEL: @constants_fold
// CHECK-NEXT: arith.constant dense<[-1.000000e+00, -2.000000e+00]>
// CHECK-NEXT: return

// -----

func.func @left_to_iree(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y = "vendor.shuffle"(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @left_to_iree
// CHECK-NEXT: "vendor.shuffle"(%arg0) : 
// CHECK-NEXT: return
