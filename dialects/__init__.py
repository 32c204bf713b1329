"""The IR: expressions, primitives, kernels, and their form in MLIR."""
