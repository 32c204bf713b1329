// RUN: %opt --korch-set-target=precision=f16 --korch-fission --korch-narrow | filecheck %s
// RUN: %opt --korch-set-target=precision=tf32 --korch-fission --korch-narrow | filecheck %s --check-prefix=WIDE

// WIDE-NOT: f16

func.func @layers(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = arith.constant dense_resource<w> : tensor<8x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x8xf32>
  %h = linalg.matmul ins(%x, %w : tensor<4x8xf32>, tensor<8x8xf32>) outs(%zeros : tensor<4x8xf32>) -> tensor<4x8xf32>
  %a = linalg.map { math.tanh } ins(%h : tensor<4x8xf32>) outs(%zeros : tensor<4x8xf32>)
  %y = linalg.matmul ins(%a, %w : tensor<4x8xf32>, tensor<8x8xf32>) outs(%zeros : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @layers(%arg0: tensor<4x8xf32>) -> tensor<4x8xf32>
// CHECK: ins(%arg0, %[[W:\w+]] : tensor<4x8xf32>, tensor<8x8xf16>) outs({{.*}}tensor<4x8xf32>)
// CHECK: %[[A:\w+]] = linalg.generic {{.*}}outs({{.*}}tensor<4x8xf16>)
// CHECK: math.tanh {{.*}} : f32
// CHECK-NEXT: arith.truncf
// CHECK: ins(%[[A]], %[[W]] : tensor<4x8xf16>, tensor<8x8xf16>) outs({{.*}}tensor<4x8xf32>)
