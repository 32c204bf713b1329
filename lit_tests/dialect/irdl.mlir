// RUN: korch-opt %s --korch-fission --korch-rewrite --korch-identify -o %t.mlir
// RUN: iree-opt --irdl-file=%irdl %t.mlir | filecheck %s
// RUN: korch-opt %t.mlir --korch-select | iree-opt --irdl-file=%irdl | filecheck %s --check-prefix=SELECTED
// RUN: sed 's/rules =/other =/' %t.mlir | not iree-opt --irdl-file=%irdl 2>&1 | filecheck %s --check-prefix=REFUSED

// What the passes write is what the IRDL file describes.
func.func @attention_tail(%x: tensor<4x8xf32>, %v: tensor<8x6xf32>) -> tensor<4x6xf32> {
  %s_init = tensor.empty() : tensor<4x8xf32>
  %s = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%s_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  %y_start = arith.constant 0.0 : f32
  %y_empty = tensor.empty() : tensor<4x6xf32>
  %y_init = linalg.fill ins(%y_start : f32) outs(%y_empty : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = linalg.matmul ins(%s, %v : tensor<4x8xf32>, tensor<8x6xf32>)
      outs(%y_init : tensor<4x6xf32>) -> tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}
// CHECK-LABEL: @attention_tail
// CHECK: korch.either
// CHECK: korch.candidate
// SELECTED: korch.kernel
// REFUSED: error: {{.*}}"rules"
