"""Elementwise ops whose imported forms lose a NaN, compare in f64, or go through a rounded quotient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from korch.pipeline.frontends.pytorch.decompositions.table import OWN, aten, replaces


def _as_floats(x: Tensor, y: Tensor | float) -> tuple[Tensor, Tensor] | None:
    """Both in the type that PyTorch computes in, unless that is no float."""
    dtype = torch.result_type(x, y)
    if not dtype.is_floating_point:
        return None
    y = y if isinstance(y, Tensor) else torch.scalar_tensor(y, dtype=torch.float64, device=x.device)
    return x.to(dtype), y.to(dtype)


def _compare(op: Any, x: Tensor, number: float) -> Any:
    """The importer compares in f64, where an f32 0.1 is greater than 0.1."""
    floats = _as_floats(x, number)
    return op.Tensor(*floats) if floats else NotImplemented


OWN |= {op.Scalar: partial(_compare, op) for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)}


@replaces(aten.eq.Tensor)
def _equal(x: Tensor, y: Tensor) -> Any:
    """The importer takes `x == x` to be true, which is how `isfinite` and many models test for NaN."""
    return (x >= y) & (x <= y) if x.is_floating_point() and x.shape == y.shape else NotImplemented


def _extreme(beats: Any, x: Tensor, y: Tensor) -> Any:
    """The importer's form keeps a NaN only from its second operand."""
    return torch.where(beats(x, y) | x.isnan(), x, y) if x.is_floating_point() else NotImplemented


OWN |= {aten.maximum.default: partial(_extreme, torch.gt), aten.minimum.default: partial(_extreme, torch.lt)}


@replaces(aten.clamp.Tensor)
def _clamp_to_tensors(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else torch.maximum(x, min)
    return x if max is None else torch.minimum(x, max)


@replaces(aten.clamp.default)
def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Any:
    """The importer's form turns a NaN into a limit."""
    if not x.is_floating_point():
        return NotImplemented
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


@replaces(aten.hardtanh.default)
def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Any:
    return _clamp(x, min_val, max_val)


def _with_number(op: Any, x: Tensor, number: int) -> Tensor:
    return op.Tensor(x, torch.scalar_tensor(number, dtype=torch.result_type(x, number), device=x.device))


OWN |= {op.Scalar: partial(_with_number, op) for op in (aten.bitwise_or, aten.bitwise_xor)}  # The importer lacks them.


@replaces(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(x: Tensor, y: Tensor | float) -> Any:
    if not (floats := _as_floats(x, y)):
        return NotImplemented
    x, y = floats
    size = x.abs() % y.abs()
    return torch.where(x < 0, -size, size)


@replaces(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, y: Tensor | float, *, rounding_mode: str | None) -> Any:
    """As in Python, `1 // 0.1` is 9. The rounded quotient is 10."""
    if rounding_mode != "floor" or not (floats := _as_floats(x, y)):
        return NotImplemented
    x, y = floats
    rest = torch.fmod(x, y)
    whole = ((x - rest) / y).round()
    return torch.where(y == 0, x / y, torch.where((rest != 0) & ((rest < 0) != (y < 0)), whole - 1, whole))
