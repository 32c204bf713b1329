"""Rules for the ONNX ops that IREE's importer refuses, gets wrong, or shreds. Importing a module files its rules."""

from korch.pipeline.frontends.onnx.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layout,
    linear,
    quantized,
    recurrent,
    reductions,
    resize,
    windows,
)
