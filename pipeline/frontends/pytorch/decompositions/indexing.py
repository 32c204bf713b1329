"""Reshapes, scatters and distances that the importer lacks or gets wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from korch.pipeline.frontends.pytorch.decompositions.table import aten, replaces


@replaces(aten.squeeze.dims)
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The importer lacks it, and `nn.MultiheadAttention`, recurrent layers and 1-D pools all come to it."""
    dropped = {each % max(x.ndim, 1) for each in dims}
    return x.view([size for axis, size in enumerate(x.shape) if size != 1 or axis not in dropped])


@replaces(aten.scatter_reduce.two)
def _scatter_reduce(x: Tensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    """The importer crashes on a negative axis."""
    return x.scatter_reduce(dim + x.ndim, *args, **kwargs) if -x.ndim <= dim < 0 else NotImplemented


@replaces(aten._cdist_forward.default)
def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@replaces(aten.index_put.default)
def _put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """One value under a mask needs no scatter. And the importer's scatter does not count from the end."""
    if all(each is None or each.dtype not in (torch.bool, torch.uint8) for each in indices):
        wrapped = [each if each is None else each + size * (each < 0) for each, size in zip(indices, x.shape)]
        return aten._unsafe_index_put(x, wrapped, values, accumulate)
    mask = indices[0]
    if mask is None or len(indices) > 1 or values.ndim > x.ndim - mask.ndim:
        return NotImplemented
    return torch.where(
        mask.bool().view(*mask.shape, *[1] * (x.ndim - mask.ndim)), x + values if accumulate else values, x
    )
