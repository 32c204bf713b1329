"""The NumPy meaning of expressions and primitives."""

import math
import string
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from korch.dialects.expr import Expr, extents
from korch.dialects.primitive import Primitive
from korch.dialects.scalar_ops import PREDICATES, compute
from korch.dialects.tensor import INDEX, NUMPY_TYPES, Tensor

Arrays = Callable[[Tensor], np.ndarray]
_ELEMENTS_AT_ONCE = 1 << 22


def grid(variables: Sequence[Expr], values: Mapping[Expr, np.ndarray] | None = None) -> dict[Expr, np.ndarray]:
    """Give each variable an array axis of its own, with the given values or else all that it takes."""
    chosen = values or {}
    ranges = [chosen[variable] if variable in chosen else np.arange(variable.extent) for variable in variables]
    return {variable: axis for variable, axis in zip(variables, np.ix_(*ranges)) if variable.op == "var"}


class Evaluator:
    """Evaluates expressions in their declared types, at all points of a `grid` that has their reduced variables too."""

    def __init__(self, variables: Mapping[Expr, np.ndarray], arrays: Arrays) -> None:
        self._values = dict(variables)
        self._arrays = arrays

    def __call__(self, expr: Expr) -> np.ndarray:
        if expr not in self._values:
            self._values[expr] = self._reduce(expr) if expr.op == "reduce" else np.asarray(self._compute(expr))
        return self._values[expr]

    def _compute(self, expr: Expr) -> np.ndarray:
        args = [self(arg) for arg in expr.args]
        match expr.op:
            case "const":
                return np.asarray(expr.data, NUMPY_TYPES[expr.dtype])
            case "sum":
                return sum((arg * factor for arg, factor in zip(args, expr.data[1])), expr.data[0])
            case "floordiv":
                return args[0] // expr.data
            case "mod":
                return args[0] % expr.data
            case "min":
                return np.minimum(*args)
            case "max":
                return np.maximum(*args)
            case "within":
                return (args[0] >= expr.data[0]) & (args[0] < expr.data[1])
            case "load":
                return self._arrays(expr.data)[tuple(args)]
        return compute(expr.op, expr.data if expr.op in PREDICATES else None, args, NUMPY_TYPES[expr.dtype])

    def _reduce(self, expr: Expr) -> np.ndarray:
        combiner, variables = expr.data
        body = expr.args[0]
        window = np.broadcast_shapes(*(self(variable).shape for variable in variables))
        if combiner == "addf":
            factors = body.args if body.op == "mulf" else (body,)
            return sum_of_products([self(factor) for factor in factors], window).astype(NUMPY_TYPES[expr.dtype])
        return fold(combiner, self(body), window)


def sum_of_products(factors: Sequence[np.ndarray], window: tuple[int, ...]) -> np.ndarray:
    """In float64, over the axes where `window` is not 1, with no array as large as the whole product."""
    shape = np.broadcast_shapes(window, *(factor.shape for factor in factors))
    letters = string.ascii_letters[: len(shape)]
    shapes = [(1,) * (len(shape) - factor.ndim) + factor.shape for factor in factors]
    terms = ["".join(letter for letter, extent in zip(letters, own) if extent > 1) for own in shapes]
    kept = "".join(letter for letter, extent, summed in zip(letters, shape, window) if extent > 1 and summed == 1)
    repeats = math.prod(extent for letter, extent in zip(letters, window) if letter not in "".join(terms))
    operands = [factor.squeeze().astype(np.float64, copy=False) for factor in factors]
    with np.errstate(all="ignore"):
        total = np.einsum(f"{','.join(terms)}->{kept}", *operands, optimize=True) * repeats
    return np.reshape(total, [1 if summed > 1 else extent for extent, summed in zip(shape, window)])


def fold(combiner: str, values: np.ndarray, window: tuple[int, ...]) -> np.ndarray:
    """Combine over the axes where `window` is not 1, half against half."""
    values = np.broadcast_to(values, np.broadcast_shapes(values.shape, window))
    for axis in np.flatnonzero(np.array(window) > 1):
        while (extent := values.shape[axis]) > 1:
            first, second, odd = np.split(values, [extent // 2, extent // 2 * 2], axis)
            values = np.concatenate([compute(combiner, None, [first, second], values.dtype), odd], axis)
    return values


def evaluate(primitive: Primitive, arrays: Arrays) -> np.ndarray:
    """The whole output, computed in slabs so that temporaries stay small."""
    output = np.empty(primitive.output.shape, NUMPY_TYPES[primitive.output.dtype])
    if not primitive.axes:
        return Evaluator(grid(primitive.domain), arrays)(primitive.body).reshape(()).astype(output.dtype)
    position = int(np.argmax(output.shape))
    longest = primitive.axes[position]
    work = output.size if primitive.contraction else primitive.work
    step = max(1, _ELEMENTS_AT_ONCE * longest.extent // work)
    for start in range(0, longest.extent, step):
        slab = output[(slice(None),) * position + (slice(start, start + step),)]
        rows = {longest: np.arange(start, start + slab.shape[position])} if longest.op == "var" else {}
        values = Evaluator(grid(primitive.domain, rows), arrays)(primitive.body)
        slab.reshape(slab.shape + (1,) * len(primitive.reduced))[...] = values
    return output


def tabulate(expr: Expr, variables: Sequence[Expr], arrays: Arrays) -> np.ndarray:
    """An index or a guard at every value of its variables."""
    values = Evaluator(grid(variables), arrays)(expr)
    return np.broadcast_to(values.astype(NUMPY_TYPES[INDEX]), extents(variables))
