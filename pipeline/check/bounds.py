"""Bounding the outputs of a kernel's primitives on a sub-grid of their elements."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from korch.dialects.evaluate import Evaluator, grid
from korch.dialects.expr import Expr, walk
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import loads
from korch.dialects.tensor import NARROW_FLOATS, Tensor, is_float
from korch.pipeline.check import intervals
from korch.pipeline.check.intervals import Interval

# The rising indices that are taken along each axis of a tensor.
SubGrid = tuple[np.ndarray, ...]

# How far a precision lets a contraction move its operands. Tensor cores cut TF32 operands short, with no rounding.
_OPERAND_ERRORS = {"exact": 0.0, "tf32": 2.0**-10, "f16": 2.0**-10, "bf16": 2.0**-8}
_INDEX_OPS = ("sum", "floordiv", "mod", "min", "max", "within")
_COST_AT_ONCE = 1 << 19
_PRODUCTS_PER_COST = 64  # BLAS does the products of a sum, far faster than NumPy does anything else.


@dataclass(frozen=True)
class _Part:
    """The bounds of a computed tensor, where they were asked for."""

    at: SubGrid
    values: Interval


def grid_of(primitive: Primitive, at: SubGrid) -> dict[Expr, np.ndarray]:
    return grid(primitive.domain, {axis: taken for axis, taken in zip(primitive.axes, at) if axis.op == "var"})


@lru_cache(maxsize=1 << 10)
def _nodes(body: Expr) -> list[Expr]:
    return list(walk(body))


def cost(primitive: Primitive, at: SubGrid) -> float:
    """Roughly how many array elements it takes to bound a primitive on a sub-grid."""
    counts = {axis: len(taken) for axis, taken in zip(primitive.axes, at)}
    factors = _factors(primitive.body)
    product = primitive.body.args[0] if len(factors) == 2 else None
    return sum(
        math.prod(counts.get(variable, variable.extent) for variable in expr.vars)
        / (_PRODUCTS_PER_COST if expr is product else 1)
        for expr in _nodes(primitive.body)
    )


def _factors(expr: Expr) -> tuple[Expr, ...]:
    """What a sum of floats multiplies in each term."""
    if expr.op != "reduce" or expr.data[0] != "addf":
        return ()
    return expr.args[0].args if expr.args[0].op == "mulf" else expr.args


def is_discrete(expr: Expr) -> bool:
    return not is_float(expr.dtype) or expr.op == "const" or expr.op in intervals.ROUNDINGS


def positional_nodes(primitive: Primitive, inputs: Container[Tensor]) -> set[Expr]:
    """The nodes that follow from positions and integer inputs alone. Their declared types give them one value."""
    found: set[Expr] = set()
    for expr in _nodes(primitive.body):
        reads_data = expr.op == "load" and (is_float(expr.dtype) or expr.data not in inputs)
        if not reads_data and expr.op not in intervals.APPROXIMATED and found.issuperset(expr.args):
            found.add(expr)
    return found


def bound_primitives(
    primitives: Sequence[Primitive],
    demands: Mapping[Tensor, SubGrid],
    inputs: Mapping[Tensor, np.ndarray],
    precision: str,
) -> dict[Tensor, Interval]:
    """The values that a right kernel may give for each demanded sub-grid."""
    parts: dict[Tensor, _Part] = {}
    for primitive in primitives:
        if (at := demands.get(primitive.output)) is None:
            continue
        longest = int(np.argmax([len(taken) for taken in at])) if at else 0
        slabs = [at]
        if at:
            count = min(len(at[longest]), math.ceil(cost(primitive, at) / _COST_AT_ONCE))
            slabs = [(*at[:longest], taken, *at[longest + 1 :]) for taken in np.array_split(at[longest], count)]
        with np.errstate(all="ignore"):
            pieces = [_Bounder(primitive, slab, inputs, parts, precision).output() for slab in slabs]
        parts[primitive.output] = _Part(at, _joined(pieces, longest))
    return {tensor: part.values for tensor, part in parts.items()}


def _joined(pieces: Sequence[Interval], axis: int) -> Interval:
    if len(pieces) == 1:
        return pieces[0]
    low = np.concatenate([piece.low for piece in pieces], axis)
    if all(piece.is_exact for piece in pieces):
        return Interval(low, low)
    return Interval(low, np.concatenate([piece.high for piece in pieces], axis))


class _Bounder:
    """Bounds the nodes of one primitive at all points of a sub-grid."""

    def __init__(
        self,
        primitive: Primitive,
        at: SubGrid,
        inputs: Mapping[Tensor, np.ndarray],
        parts: Mapping[Tensor, _Part],
        precision: str,
    ) -> None:
        self._primitive = primitive
        self._shape = tuple(map(len, at))
        self._inputs = inputs
        self._parts = parts
        self._operand_error = _OPERAND_ERRORS[precision]
        self._declared = Evaluator(grid_of(primitive, at), inputs.__getitem__)
        self._positional = positional_nodes(primitive, inputs)
        self._done: dict[Expr, Interval] = {}

    def output(self) -> Interval:
        padded = self._shape + (1,) * len(self._primitive.reduced)
        return self._bound(self._primitive.body).map(lambda end: np.broadcast_to(end, padded).reshape(self._shape))

    def _bound(self, expr: Expr) -> Interval:
        if expr not in self._done:
            self._done[expr] = self._compute(expr)
        return self._done[expr]

    def _compute(self, expr: Expr) -> Interval:
        if is_discrete(expr) and expr in self._positional:
            return Interval.exactly(self._declared(expr), expr.dtype)
        if expr.op == "reduce":
            return self._reduce(expr)
        operands = [self._bound(arg) for arg in expr.args]
        if expr.op == "load":
            result = self._load(expr.data, [operand.low for operand in operands])
        elif expr.op in _INDEX_OPS:
            known = {arg: operand.low for arg, operand in zip(expr.args, operands)}
            result = Interval.exactly(Evaluator(known, self._inputs.__getitem__)(expr), expr.dtype)
        else:
            return intervals.bound_op(expr, operands)
        return result.or_anything(intervals.any_unknown(operands))

    def _load(self, tensor: Tensor, indices: Sequence[np.ndarray]) -> Interval:
        if tensor in self._inputs:
            return Interval.exactly(_gather(self._inputs[tensor], indices), tensor.dtype)
        part = self._parts[tensor]
        places = [np.searchsorted(taken, index) for taken, index in zip(part.at, indices)]
        return part.values.map(lambda end: _gather(end, places))

    def _reduce(self, expr: Expr) -> Interval:
        combiner, variables = expr.data
        window = np.broadcast_shapes(*(self._declared(variable).shape for variable in variables))
        factors = _factors(expr)
        if not factors:
            return intervals.bound_fold(combiner, self._bound(expr.args[0]), window, expr.dtype)
        bound = self._bound_operand if len(factors) == 2 else self._bound
        return intervals.bound_sum([bound(factor) for factor in factors], window, expr.dtype)

    def _bound_operand(self, factor: Expr) -> Interval:
        values = self._bound(factor)
        if not self._operand_error or factor.dtype != "f32":
            return values
        is_narrow = values.is_exact and all(access.dtype in NARROW_FLOATS for access in loads(factor))
        return values if is_narrow else intervals.widened(values, self._operand_error)


def _gather(array: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """`array[indices]`, several times faster. An index that is in doubt may lie outside, and is clipped."""
    terms = [index * math.prod(array.shape[axis + 1 :]) for axis, index in enumerate(indices)]
    return array.reshape(-1).take(sum(sorted(terms, key=np.size)), mode="clip")
