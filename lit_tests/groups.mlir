// RUN: %opt --korch-fission --korch-identify --korch-select | filecheck %s
// RUN: %opt --korch-fission --korch-identify --korch-select | korch-opt - --split-input-file --korch-lower | filecheck %s --check-prefix=LOWERED

func.func @independent(%x: tensor<2x32xf32>, %u: tensor<32x16xf32>, %v: tensor<32x32xf32>, %w: tensor<32x64xf32>)
    -> (tensor<2x16xf32>, tensor<2x32xf32>, tensor<2x64xf32>) {
  %a_start = arith.constant dense<0.0> : tensor<2x16xf32>
  %b_start = arith.constant dense<0.0> : tensor<2x32xf32>
  %c_start = arith.constant dense<0.0> : tensor<2x64xf32>
  %a = linalg.matmul ins(%x, %u : tensor<2x32xf32>, tensor<32x16xf32>) outs(%a_start : tensor<2x16xf32>) -> tensor<2x16xf32>
  %b = linalg.matmul ins(%x, %v : tensor<2x32xf32>, tensor<32x32xf32>) outs(%b_start : tensor<2x32xf32>) -> tensor<2x32xf32>
  %c = linalg.matmul ins(%x, %w : tensor<2x32xf32>, tensor<32x64xf32>) outs(%c_start : tensor<2x64xf32>) -> tensor<2x64xf32>
  return %a, %b, %c : tensor<2x16xf32>, tensor<2x32xf32>, tensor<2x64xf32>
}
// CHECK-LABEL: @independent
// CHECK: %[[ALL:.*]]:3 = "korch.kernel"
// CHECK: m0_rows = {{.*}}m2_rows = {{.*}}form = "group", generator = "group"
// CHECK-NEXT: return %[[ALL]]#2, %[[ALL]]#1, %[[ALL]]#0

// LOWERED-LABEL: @independent
// LOWERED-NEXT: flow.dispatch @korch_group_{{.*}}(%arg0, %arg3, %arg2, %arg1)
// LOWERED-NEXT: return

// -----

// The last product needs the first, through an op that is left to IREE.
func.func @through_a_barrier(%x: tensor<2x32xf32>, %v: tensor<32x32xf32>, %w: tensor<32x32xf32>) -> (tensor<2x32xf32>, tensor<2x32xf32>) {
  %start = arith.constant dense<0.0> : tensor<2x32xf32>
  %a = linalg.matmul ins(%x, %w : tensor<2x32xf32>, tensor<32x32xf32>) outs(%start : tensor<2x32xf32>) -> tensor<2x32xf32>
  %hidden = util.optimization_barrier %a : tensor<2x32xf32>
  %b = linalg.matmul ins(%x, %v : tensor<2x32xf32>, tensor<32x32xf32>) outs(%start : tensor<2x32xf32>) -> tensor<2x32xf32>
  %c = linalg.matmul ins(%hidden, %w : tensor<2x32xf32>, tensor<32x32xf32>) outs(%start : tensor<2x32xf32>) -> tensor<2x32xf32>
  return %b, %c : tensor<2x32xf32>, tensor<2x32xf32>
}
// CHECK-LABEL: @through_a_barrier
// CHECK: %[[FIRST:[0-9]+]] = "korch.kernel"
// CHECK: form = "contract"
// CHECK-NEXT: util.optimization_barrier %[[FIRST]]

// -----

// Each of these fills the device by itself.
func.func @large(%x: tensor<512x512xf32>, %v: tensor<512x512xf32>, %w: tensor<512x512xf32>) -> (tensor<512x512xf32>, tensor<512x512xf32>) {
  %start = arith.constant dense<0.0> : tensor<512x512xf32>
  %a = linalg.matmul ins(%x, %v : tensor<512x512xf32>, tensor<512x512xf32>) outs(%start : tensor<512x512xf32>) -> tensor<512x512xf32>
  %b = linalg.matmul ins(%x, %w : tensor<512x512xf32>, tensor<512x512xf32>) outs(%start : tensor<512x512xf32>) -> tensor<512x512xf32>
  return %a, %b : tensor<512x512xf32>, tensor<512x512xf32>
}
// CHECK-LABEL: @large
// CHECK: form = "contract"
// CHECK: form = "contract"
