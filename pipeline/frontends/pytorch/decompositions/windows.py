"""Pads, pools, resizes and transposed convolutions, for the arguments that the importer refuses or makes slow."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._decomp import decompositions
from torch.nn import functional

from korch.pipeline.frontends.pytorch.decompositions.table import OWN, aten, replaces


@replaces(aten.constant_pad_nd.default)
def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Any:
    """A negative pad cuts."""
    if min(pad, default=0) >= 0:
        return NotImplemented
    x = functional.pad(x, [max(each, 0) for each in pad], value=value)
    for place, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        x = x.narrow(-place, max(-before, 0), x.size(-place) + min(before, 0) + min(after, 0))
    return x


def _pool(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The importer wants a batch axis."""
    return op(x[None], *args, **kwargs)[0] if x.ndim == 3 else NotImplemented


OWN |= {op: partial(_pool, op) for op in (aten.avg_pool2d.default, aten.max_pool2d.default)}


@replaces(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """A transposed one is a plain one with zeros between the pixels, which the `phases` rewrite then skips."""
    if not transposed:
        return NotImplemented
    rank, pads = x.ndim - 2, list[int]()
    geometry = (list(each) * (rank // len(each)) for each in (stride, padding, dilation, output_padding))
    for axis, (step, cut, spacing, extra) in enumerate(zip(*geometry), 2):
        x = functional.pad(x.movedim(axis, -1)[..., None], (0, step - 1)).flatten(-2).movedim(-1, axis)
        reach = spacing * (weight.size(axis) - 1) - cut
        pads = [reach, reach + extra - (step - 1), *pads]
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.ndim)))
    return aten.convolution(
        functional.pad(x, pads), filters, bias, [1] * rank, [0] * rank, dilation, False, [0] * rank, groups
    )


@replaces(aten.upsample_bilinear2d.default)
def _bilinear(x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    """PyTorch's own form interpolates even where it only has to copy."""
    is_copy = tuple(size) == x.shape[2:] and set(scales) <= {None, 1}
    return x.clone() if is_copy else decompositions.upsample_bilinear2d(x, size, align_corners, *scales)
