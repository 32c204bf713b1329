"""Which generators serve a target."""

from functools import cache

from korch.dialects.kernel import Group, Kernel
from korch.passes.codegen.generator import Generator
from korch.passes.codegen.group import GroupGenerator
from korch.passes.codegen.stock import StockGenerator
from korch.passes.target import Target


@cache
def group_generator(target: Target) -> GroupGenerator:
    if target.backend == "cuda":
        from korch.passes.codegen.cuda.group import TritonGroupGenerator  # Triton is an optional dependency.

        return TritonGroupGenerator(target)
    from korch.passes.codegen.cpu.group import VectorGroupGenerator

    return VectorGroupGenerator(target)


@cache
def generators(target: Target) -> dict[str, Generator]:
    """By name, ours first."""
    groups = group_generator(target)
    found = [groups.alone, StockGenerator(target), groups]
    if target.backend == "cuda":
        from korch.passes.codegen.cuda.persistent import PersistentGenerator

        found.insert(1, PersistentGenerator(target))
    return {generator.name: generator for generator in found}


def own_generator(target: Target, kernel: Kernel) -> Generator:
    """The one of ours that is meant for the kernel."""
    groups = group_generator(target)
    return groups if isinstance(kernel, Group) else groups.alone
