"""An inference optimizer for MLIR and IREE."""
