"""Rules for the ONNX ops that IREE's importer refuses, gets wrong, or shreds. Importing a module files its rules."""

from korch.pipeline.frontends.onnx.rules import layout, resize

__all__ = ["layout", "resize"]
