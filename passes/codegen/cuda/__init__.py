"""Kernels for NVIDIA GPUs, generated as Triton source and compiled to PTX."""

from korch.passes.codegen.cuda.generator import TritonGenerator

__all__ = ["TritonGenerator"]
