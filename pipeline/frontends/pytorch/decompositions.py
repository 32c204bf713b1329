"""Our own forms of the ATen ops that IREE's importer makes slow or wrong."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from korch.dialects.errors import KorchError

aten = torch.ops.aten
_OWN: dict[Any, Callable[..., Any]] = {}
# Left whole, because their core forms also compute indices, or gather through tables.
_KEPT = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
# Core ops that the importer refuses for some arguments, or makes a loop of. PyTorch has forms of them that gather.
_RESAMPLING = (aten.upsample_bilinear2d, aten.upsample_nearest2d, aten.grid_sampler_2d, aten._adaptive_avg_pool2d)
_MAX_SCAN_TERMS = 1 << 22


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    # A view was traced for the strides of PyTorch's own results, and a decomposition may give others.
    for node in program.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    program.graph_module.recompile()
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_RESAMPLING) | _OWN)
    for op in _KEPT:
        table.pop(op)
    return program.run_decompositions(table)


def _replaces(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: _OWN.setdefault(op, function)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_replaces(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise KorchError("the model applies dropout: call model.eval() first")
    if enable_gqa:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = _widened(query) @ _widened(key).transpose(-1, -2)
    scores = scores * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(each.size(-2), device=query.device) for each in (query, key))
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1).to(value.dtype) @ value
    # A row that sees no key gives zeros, where a plain softmax would give NaN.
    if attn_mask.dtype == torch.bool:
        sees_any = attn_mask.any(-1, keepdim=True)
        bias = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    else:
        sees_any = (attn_mask != -math.inf).any(-1, keepdim=True)
        bias = torch.where(sees_any, attn_mask, 0.0)
    return ((scores + bias).softmax(-1).to(value.dtype) @ value) * sees_any.to(value.dtype)


@_replaces(aten.squeeze.dims)
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The importer lacks it, and `nn.MultiheadAttention`, recurrent layers and 1-D pools all come to it."""
    dropped = {each % max(x.ndim, 1) for each in dims}
    return x.view([size for axis, size in enumerate(x.shape) if size != 1 or axis not in dropped])


def _positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.size(dim), device=x.device).view([-1] + [1] * (x.ndim - 1 - dim % x.ndim))


@_replaces(aten.cumsum.default)
def _running_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """A short one, as of a mask for its tokens' positions, is a plain sum for each element. A long one stays a scan."""
    if not x.ndim or not 0 < x.numel() * x.size(dim) <= _MAX_SCAN_TERMS:
        return NotImplemented
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    terms = x.to(dtype).unsqueeze(dim % x.ndim)
    is_earlier = _positions(terms, dim % x.ndim + 1) <= _positions(x, dim).unsqueeze(1)
    return (
        torch.where(is_earlier, _widened(terms) if dtype.is_floating_point else terms, 0)
        .sum(dim % x.ndim + 1)
        .to(dtype)
    )


def _place_of(extreme: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first that holds the extreme. A NaN beats every number, which the importer's own form overlooks."""
    if dim is None or not x.ndim:
        return _place_of(extreme, x.flatten(), 0).view([1] * x.ndim * keepdim)
    wins = (x == extreme(x, dim, keepdim=True)) | x.isnan()
    return torch.where(wins, _positions(x, dim), x.size(dim)).amin(dim, keepdim)


_OWN |= {aten.argmax.default: partial(_place_of, torch.amax), aten.argmin.default: partial(_place_of, torch.amin)}


@_replaces(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = _widened(x)
    weights = (wide - wide.amax(dim, keepdim=True)).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(wide.dtype if half_to_float else x.dtype)


@_replaces(aten.var.correction)
def _variance(x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    """The importer's own computes in f64."""
    dims = list(dim or range(x.ndim))
    centered = _widened(x) - _widened(x).mean(dims, keepdim=True)
    count = math.prod(x.size(each) for each in dims) - (1 if correction is None else correction)
    return ((centered * centered).sum(dims, keepdim) / max(count, 0)).to(x.dtype)


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centered = _widened(x) - _widened(x).mean(dims, keepdim=True)
    return centered * ((centered * centered).mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.ndim - 2)


@_replaces(aten.layer_norm.default)
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps), weight, bias, shape).to(x.dtype)


@_replaces(aten.group_norm.default)
def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    standard = _standardized(grouped, list(range(2, grouped.ndim)), eps).flatten(1, 2)
    return _affine(standard, weight, bias, _per_channel(x)).to(x.dtype)


@_replaces(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape, scale = _per_channel(x), _affine((_widened(variance) + eps).rsqrt(), weight, None, [-1])
    return _affine(_widened(x) - mean.view(shape), scale, bias, shape).to(x.dtype), mean.new_empty(0), mean.new_empty(0)


@_replaces(aten._native_batch_norm_legit.no_stats)
def _instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    standard, unused = _standardized(x, [0, *range(2, x.ndim)], eps), _widened(x).new_zeros(x.size(1))
    return _affine(standard, weight, bias, _per_channel(x)).to(x.dtype), unused, unused
