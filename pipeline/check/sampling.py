"""Choosing which elements of a kernel's outputs to check, and finding what those need of each primitive."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from korch.dialects.evaluate import Evaluator
from korch.dialects.kernel import Kernel
from korch.dialects.tensor import Tensor
from korch.pipeline.check.bounds import SubGrid, cost, grid_of, positional_nodes

Demands = dict[Tensor, SubGrid]

_GRID_COST = 600_000
_LINE_COST = 400_000
_EVERY = 2**31
_GRID_COUNTS = (_EVERY, 128, 48, 24, 12, 8, 6, 4)
_LINE_COUNTS = (_EVERY, 512, 64)
_FEWEST = 3


def samples(kernel: Kernel, inputs: Mapping[Tensor, np.ndarray]) -> Iterator[Demands]:
    """A small kernel is taken whole. A large one gives a grid with its edges, and a line along each axis.

    The grid finds faults at corners, and the lines find those of a single row, column or channel.
    """
    for count in _GRID_COUNTS:
        if demands := demands_for(kernel, _sub_grids(kernel, count), inputs, _GRID_COST):
            yield demands
            break
    else:
        yield demands_for(kernel, _sub_grids(kernel, _FEWEST), inputs)
        return
    for tensor in kernel.outputs:
        for axis in (axis for axis, extent in enumerate(tensor.shape) if extent > count):
            through = [_indices(extent, _FEWEST)[1:2] if extent > 1 else np.arange(1) for extent in tensor.shape]
            for length in (length for length in _LINE_COUNTS if length > count):
                line = (*through[:axis], _indices(tensor.shape[axis], length), *through[axis + 1 :])
                if demands := demands_for(kernel, {tensor: line}, inputs, _LINE_COST):
                    yield demands
                    break


def _sub_grids(kernel: Kernel, count: int) -> Demands:
    return {tensor: tuple(_indices(extent, count) for extent in tensor.shape) for tensor in kernel.outputs}


@lru_cache(maxsize=256)
def _indices(extent: int, count: int) -> np.ndarray:
    """Both ends of an axis, and one index from each of equal stretches between them."""
    if extent <= count:
        return np.arange(extent)
    edge = max(1, min(count // 4, 4))
    borders = np.linspace(edge, extent - edge, count - 2 * edge + 1).astype(np.int64)
    between = np.random.default_rng(extent).integers(borders[:-1], borders[1:])
    return np.concatenate([np.arange(edge), between, np.arange(extent - edge, extent)])


def demands_for(
    kernel: Kernel, wanted: Demands, inputs: Mapping[Tensor, np.ndarray], budget: float = np.inf
) -> Demands:
    """`wanted`, with all that it reads of the computed tensors. It is empty if that would cost more than `budget`."""
    demands = dict(wanted)
    for primitive in reversed(kernel.primitives):
        if (at := demands.get(primitive.output)) is None:
            continue
        budget -= cost(primitive, at)
        if budget < 0:
            return {}
        evaluate = Evaluator(grid_of(primitive, at), inputs.__getitem__)
        positional = positional_nodes(primitive, inputs)
        for access in primitive.loads:
            if access.data not in inputs:
                read = [
                    np.unique(evaluate(index)) if index in positional else np.arange(extent)
                    for index, extent in zip(access.args, access.data.shape)
                ]
                demands[access.data] = _union(read, demands.get(access.data, read))
    return demands


def _union(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> SubGrid:
    return tuple(np.union1d(one, other) for one, other in zip(first, second))
