"""Which generators serve a target."""

from functools import cache

from korch.passes.codegen.generator import Generator
from korch.passes.codegen.stock import StockGenerator
from korch.passes.target import Target


@cache
def generators(target: Target) -> dict[str, Generator]:
    """By name, ours first."""
    if target.backend == "cuda":
        from korch.passes.codegen.cuda.generator import TritonGenerator  # Triton is an optional dependency.

        ours: Generator = TritonGenerator(target)
    else:
        from korch.passes.codegen.cpu import VectorGenerator

        ours = VectorGenerator(target)
    return {generator.name: generator for generator in (ours, StockGenerator(target))}
