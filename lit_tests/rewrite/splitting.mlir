// RUN: %opt --korch-set-target="backend=cuda arch=sm_90 processors=132" --korch-fission --korch-rewrite=rules=split | filecheck %s
// RUN: %opt --korch-fission --korch-rewrite=rules=split | filecheck %s --check-prefix=CPU

// CPU-NOT: korch.either

func.func @deep(%x: tensor<16x2048xf32>, %w: tensor<2048x32xf32>) -> tensor<16x32xf32> {
  %zeros = arith.constant dense<0.0> : tensor<16x32xf32>
  %y = linalg.matmul ins(%x, %w : tensor<16x2048xf32>, tensor<2048x32xf32>)
      outs(%zeros : tensor<16x32xf32>) -> tensor<16x32xf32>
  return %y : tensor<16x32xf32>
}
// CHECK-LABEL: @deep
// CHECK: outs({{.*}}tensor<8x16x32xf32>){{.*}}korch.kind = "linear"
// CHECK: ins({{.*}}tensor<8x16x32xf32>){{.*}}korch.kind = "reduce"
// CHECK: "korch.either"{{.*}}rules = ["split"]

// -----

func.func @long(%x: tensor<2x16384xf32>) -> tensor<2xf32> {
  %zeros = arith.constant dense<0.0> : tensor<2xf32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<2x16384xf32>) outs(%zeros : tensor<2xf32>) dimensions = [1]
  return %y : tensor<2xf32>
}
// CHECK-LABEL: @long
// CHECK: outs({{.*}}tensor<2x128xf32>){{.*}}korch.kind = "reduce"
// CHECK: "korch.either"{{.*}}rules = ["split"]

// -----

func.func @fills_the_device(%x: tensor<2048x2048xf32>) -> tensor<2048x2048xf32> {
  %zeros = arith.constant dense<0.0> : tensor<2048x2048xf32>
  %y = linalg.matmul ins(%x, %x : tensor<2048x2048xf32>, tensor<2048x2048xf32>)
      outs(%zeros : tensor<2048x2048xf32>) -> tensor<2048x2048xf32>
  return %y : tensor<2048x2048xf32>
}
// CHECK-LABEL: @fills_the_device
// CHECK-NOT: korch.either
// CHECK: return
