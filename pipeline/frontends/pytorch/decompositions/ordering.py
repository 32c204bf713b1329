"""Scans, extremes and searches in forms that fission can split. The importer's are loops that stay with IREE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from korch.pipeline.frontends.pytorch.decompositions.table import OWN, aten, positions, replaces, widened

_MAX_TERMS = 1 << 22
Reduction = Callable[..., Tensor]


def _running(reduction: Reduction, neutral: int, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """A short scan, as of a mask for its tokens' positions, is a reduction for each element. A long one stays."""
    if not x.ndim or not 0 < x.numel() * x.size(dim) <= _MAX_TERMS:
        return NotImplemented
    dtype, axis = dtype or (x.dtype if x.is_floating_point() else torch.int64), dim % x.ndim
    terms = x.to(dtype).unsqueeze(axis)
    is_earlier = positions(terms, axis + 1) <= positions(x, axis).unsqueeze(1)
    wide = widened(terms) if dtype.is_floating_point else terms
    return reduction(torch.where(is_earlier, wide, neutral), axis + 1).to(dtype)


def _place_of(extreme: Reduction, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first that holds the extreme. A NaN beats every number, which the importer's own form overlooks."""
    if dim is None or not x.ndim:
        return _place_of(extreme, x.flatten(), 0).view([1] * x.ndim * keepdim)
    wins = (x == extreme(x, dim, keepdim=True)) | x.isnan()
    return torch.where(wins, positions(x, dim), x.size(dim)).amin(dim, keepdim)


def _with_place(extreme: Reduction, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extreme(x, dim, keepdim), _place_of(extreme, x, dim, keepdim)


OWN |= {
    aten.cumsum.default: partial(_running, torch.sum, 0),
    aten.cumprod.default: partial(_running, torch.prod, 1),
    aten.argmax.default: partial(_place_of, torch.amax),
    aten.argmin.default: partial(_place_of, torch.amin),
    aten.max.dim: partial(_with_place, torch.amax),
    aten.min.dim: partial(_with_place, torch.amin),
}


@replaces(aten.searchsorted.Tensor)
def _search(bounds: Tensor, x: Tensor, *, sorter: Tensor | None = None, **options: Any) -> Tensor:
    """A binary search, unrolled. A NaN comes after all the bounds."""
    bounds, size = bounds if sorter is None else bounds.gather(-1, sorter), bounds.size(-1)
    is_above = torch.gt if options.get("right") or options.get("side") == "right" else torch.ge
    count = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = (count + (1 << bit)).clamp(max=size)
        bound = bounds[further - 1] if bounds.ndim == 1 else bounds.gather(-1, further - 1)
        count = torch.where(is_above(bound, x), count, further)
    return count.int() if options.get("out_int32") else count


@replaces(aten.bucketize.Tensor)
def _bucketize(x: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    return _search(boundaries, x, **options)


@replaces(aten.logcumsumexp.default)
def _running_log_sum(x: Tensor, dim: int) -> Tensor:
    """Each step doubles the terms in a result. The importer's form overflows."""
    total = widened(x)
    for bit in range(max(x.size(dim) - 1, 0).bit_length() if x.ndim else 0):
        done, rest = total.split([1 << bit, x.size(dim) - (1 << bit)], dim)
        total = torch.cat([done, rest.logaddexp(total.narrow(dim, 0, rest.size(dim)))], dim)
    return total.to(x.dtype)
