"""Made-up inputs that exercise a kernel and keep most of its results finite."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from korch.dialects.expr import Expr, points, walk
from korch.dialects.kernel import Kernel
from korch.dialects.tensor import NUMPY_TYPES, Tensor, is_float

# Larger tensors repeat this many values. It is a prime, so no stride of a kernel meets the same values again.
_PERIOD = 65521
_MASKING_FACTOR = 1e4
# Which operand must be positive for a finite result, or for a defined one.
_POSITIVE_OPERAND = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log1p", "powf", "fptoui"), 0),
    **dict.fromkeys(("divf", "divsi", "remsi", "floordivsi", "divui", "remui", "shli", "shrsi", "shrui"), 1),
}


@dataclass
class _Roles:
    """What a kernel does with its inputs."""

    positive: set[Tensor] = field(default_factory=set)
    masks: set[Tensor] = field(default_factory=set)
    table_sizes: dict[Tensor, int] = field(default_factory=dict)
    scales: dict[Tensor, float] = field(default_factory=dict)


def make_inputs(kernel: Kernel, rng: np.random.Generator) -> list[np.ndarray]:
    """A fresh array for each of `kernel.inputs`."""
    roles = _find_roles(kernel)
    arrays = []
    for tensor in kernel.inputs:
        values = _draw(tensor, roles, min(tensor.size, _PERIOD), rng).astype(NUMPY_TYPES[tensor.dtype])
        arrays.append(np.tile(values, math.ceil(tensor.size / values.size))[: tensor.size].reshape(tensor.shape))
    return arrays


def _draw(tensor: Tensor, roles: _Roles, count: int, rng: np.random.Generator) -> np.ndarray:
    if tensor.dtype == "i1" or tensor in roles.masks:
        return rng.random(count) < 0.6
    if is_float(tensor.dtype):
        values = rng.uniform(0.1, 1, count) if tensor in roles.positive else rng.standard_normal(count, np.float32)
        return values * roles.scales.get(tensor, 1)
    if tensor in roles.positive:
        return rng.integers(1, 8, count)
    if size := roles.table_sizes.get(tensor):
        is_stray = rng.random(count) < 0.2
        return np.where(is_stray, rng.integers(-2 * size - 1, 2 * size + 2, count), rng.integers(0, size, count))
    # Half are 0 or 1, so that tests for equality and for truth go both ways.
    return np.where(rng.random(count) < 0.5, rng.integers(0, 2, count), rng.integers(-100, 100, count))


def _find_roles(kernel: Kernel) -> _Roles:
    bodies = {primitive.output: primitive.body for primitive in kernel.primitives}

    def feeding(roots: Iterable[Expr], stops: Callable[[Expr], bool]) -> list[Tensor]:
        """The inputs whose values reach `roots`, other than through a node that `stops`."""
        pending, seen, found = list(roots), set(), []
        while pending:
            expr = pending.pop()
            if expr in seen or stops(expr):
                continue
            seen.add(expr)
            if expr.op != "load":
                pending += expr.args
            elif expr.data in bodies:
                pending.append(bodies[expr.data])
            else:
                found.append(expr.data)
        return found

    roles = _Roles()
    for expr in walk(*bodies.values()):
        if expr.op in _POSITIVE_OPERAND and not _is_whole_power(expr):
            roles.positive.update(feeding([expr.args[_POSITIVE_OPERAND[expr.op]]], _hides_sign))
        elif expr.op == "mulf" and any(_is_masking_factor(arg) for arg in expr.args):
            roles.masks.update(each for each in feeding(expr.args, _is_reduction) if not is_float(each.dtype))
        elif expr.op == "load":
            for index, extent in zip(expr.args, expr.data.shape):
                roles.table_sizes.update(dict.fromkeys(feeding([index], _is_reduction), extent))
    for contraction in filter(None, (primitive.contraction for primitive in kernel.primitives)):
        # Sums near 1 keep an `exp` or a `tanh` after them away from its flat ends.
        if weights := feeding([contraction.right], _is_reduction):
            roles.scales[max(weights, key=lambda tensor: tensor.size)] = points(contraction.k) ** -0.5
    return roles


def _is_reduction(expr: Expr) -> bool:
    return expr.op == "reduce"


def _hides_sign(expr: Expr) -> bool:
    is_square = expr.op == "mulf" and expr.args[0] is expr.args[1]
    return is_square or _is_whole_power(expr) or expr.op in ("absf", "exp", "exp2", "cmpf")


def _is_whole_power(expr: Expr) -> bool:
    return expr.op == "powf" and expr.args[1].op == "const" and expr.args[1].data in (2, 3, 4)


def _is_masking_factor(expr: Expr) -> bool:
    return expr.op == "const" and abs(expr.data) >= _MASKING_FACTOR
