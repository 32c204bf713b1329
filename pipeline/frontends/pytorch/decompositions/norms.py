"""Softmax, variance and the norms, with their sums in f32."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from korch.pipeline.frontends.pytorch.decompositions.table import aten, replaces, widened


@replaces(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = widened(x)
    weights = (wide - wide.amax(dim, keepdim=True)).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(wide.dtype if half_to_float else x.dtype)


@replaces(aten.var.correction)
def _variance(x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    """The importer's own computes in f64."""
    dims = list(dim or range(x.ndim))
    centered = widened(x) - widened(x).mean(dims, keepdim=True)
    count = math.prod(x.size(each) for each in dims) - (1 if correction is None else correction)
    return ((centered * centered).sum(dims, keepdim) / max(count, 0)).to(x.dtype)


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centered = widened(x) - widened(x).mean(dims, keepdim=True)
    return centered * ((centered * centered).mean(dims, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _per_channel(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.ndim - 2)


@replaces(aten.layer_norm.default)
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardized(x, list(range(-len(shape), 0)), eps), weight, bias, shape).to(x.dtype)


@replaces(aten.group_norm.default)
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


@replaces(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape, scale = _per_channel(x), _affine((widened(variance) + eps).rsqrt(), weight, None, [-1])
    return _affine(widened(x) - mean.view(shape), scale, bias, shape).to(x.dtype), mean.new_empty(0), mean.new_empty(0)


@replaces(aten._native_batch_norm_legit.no_stats)
def _instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    standard, unused = _standardized(x, [0, *range(2, x.ndim)], eps), widened(x).new_zeros(x.size(1))
    return _affine(standard, weight, bias, _per_channel(x)).to(x.dtype), unused, unused
