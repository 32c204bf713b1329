// RUN: korch-opt --emit-bytecode < %s | korch-opt --pass-pipeline='builtin.module(func.func(cse), korch-fission{merge=false}, canonicalize{max-iterations=2})' --mlir-print-debuginfo --mlir-print-local-scope | filecheck %s
// RUN: korch-opt %s -cse --korch-fission --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 | filecheck %s --check-prefix=DUMP

// Bytecode, standard input, and MLIR's passes beside ours. The primitives keep the softmax's line.
func.func @softmax(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %y_init = tensor.empty() : tensor<4x8xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%y_init : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
// CHECK-LABEL: @softmax
// CHECK: korch.id = 0
// CHECK: } -> tensor<4xf32> loc("<stdin>":7:8)

// DUMP: IR Dump After cse
// DUMP: linalg.softmax
// DUMP: IR Dump After korch-fission
// DUMP: korch.id = 0
// DUMP: Execution time report
// DUMP: %) korch-fission
