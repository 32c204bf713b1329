"""Kernels for NVIDIA GPUs, generated as Triton source and compiled to PTX."""
