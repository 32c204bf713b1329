"""The values that a right kernel may give for each scalar op, as intervals around the op's float64 meaning.

Callers turn NumPy's floating-point warnings off.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from korch.dialects.evaluate import fold, sum_of_products
from korch.dialects.expr import Expr
from korch.dialects.scalar_ops import PREDICATES, compute
from korch.dialects.tensor import NARROW_FLOATS, NUMPY_TYPES, is_float

ROUNDINGS = frozenset(("floor", "ceil", "trunc", "round", "roundeven"))
CORRECTLY_ROUNDED = frozenset(("addf", "subf", "mulf", "truncf", "sitofp", "uitofp"))
_EXPONENTIALS = frozenset(("exp", "exp2", "powf"))
_POLYNOMIALS = frozenset(("expm1", "log", "log2", "log1p", "erf", "erfc", "tanh", "sin", "cos", "tan", "atan"))
APPROXIMATED = _EXPONENTIALS | _POLYNOMIALS
_MONOTONIC_ON_INTEGERS = frozenset(("maxsi", "minsi", "extsi", "index_cast", "sitofp"))
_INTEGER_DIVISIONS = frozenset(("divsi", "remsi", "floordivsi", "divui", "remui"))
_APPROXIMATION_EPSILONS = 8


@dataclass(frozen=True)
class Interval:
    """Floats are held as float64. NaN at both ends means NaN, and -inf to inf means anything, NaN included."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def exactly(cls, values: np.ndarray, dtype: str) -> "Interval":
        values = np.asarray(values, held_as(dtype))
        return cls(values, values)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def ends(self) -> tuple[np.ndarray, ...]:
        return (self.low,) if self.is_exact else (self.low, self.high)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Interval":
        ends = [np.asarray(function(end)) for end in self.ends]
        return Interval(ends[0], ends[-1])

    def is_unknown(self) -> np.ndarray:
        """Where a float may be anything, or an integer more than one thing."""
        if self.is_exact:
            return np.asarray(False)
        if self.low.dtype.kind != "f":
            return self.low != self.high
        return (self.low == -np.inf) & (self.high == np.inf)

    def or_anything(self, where: np.ndarray) -> "Interval":
        if not where.any():
            return self
        lowest, highest = _whole_range(self.low.dtype)
        return Interval(np.where(where, lowest, self.low), np.where(where, highest, self.high))

    def holds(self, values: np.ndarray) -> np.ndarray:
        inside = (self.low <= values) & (values <= self.high)
        if self.low.dtype.kind != "f":
            return inside
        return inside | (np.isnan(values) & (np.isnan(self.low) | self.is_unknown()))


def held_as(dtype: str) -> np.dtype:
    return NUMPY_TYPES["f64" if is_float(dtype) else dtype]


def _whole_range(dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "i":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype.kind == "b" else [-np.inf, np.inf])


@functools.cache
def _limits(dtype: str) -> tuple[float, float, float]:
    """The relative and the absolute error of one rounding, with room to spare, and the largest finite value."""
    info = ml_dtypes.finfo(NUMPY_TYPES[dtype])
    relative = float(info.eps) * (0.51 if dtype in NARROW_FLOATS else 1)
    # Devices flush subnormal numbers to zero, except those of f16.
    return relative, float(info.smallest_subnormal if dtype == "f16" else info.smallest_normal), float(info.max)


def any_unknown(operands: Sequence[Interval]) -> np.ndarray:
    return functools.reduce(np.logical_or, [operand.is_unknown() for operand in operands], np.asarray(False))


def _hull(values: Sequence[np.ndarray]) -> Interval:
    hull = Interval(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))
    if hull.is_exact or hull.low.dtype.kind != "f" or not (has_nan := np.isnan(hull.low)).any():
        return hull
    return hull.or_anything(has_nan & ~np.isnan(functools.reduce(np.fmax, values)))


def widened(values: Interval, relative: float | np.ndarray, absolute: float | np.ndarray = 0.0) -> Interval:
    low = values.low * (1 - np.copysign(relative, values.low)) - absolute
    high = values.high * (1 + np.copysign(relative, values.high)) + absolute
    return Interval(np.asarray(low), np.asarray(high))


def _overflowed(values: Interval, dtype: str) -> Interval:
    """The finite end stays, because a kernel may hold a value in a wider type than the declared one."""
    largest = _limits(dtype)[2]
    below, above = values.low < -largest, values.high > largest
    if not (below.any() or above.any()):
        return values
    return Interval(np.where(below, -np.inf, values.low), np.where(above, np.inf, values.high))


def bound_op(expr: Expr, operands: Sequence[Interval]) -> Interval:
    """The results of a scalar op, for operands anywhere in their intervals."""
    if expr.op == "select":
        return _select(*operands)
    if expr.op == "cmpf":
        return _compare(expr.data, *operands)
    if expr.op == "absf" or (expr.op == "mulf" and operands[0] is operands[1]):
        operands = [_magnitude(operands[0])] * len(operands)
    predicate = expr.data if expr.op in PREDICATES else None
    corners = itertools.product(*(operand.ends for operand in operands))
    result = _hull([compute(expr.op, predicate, list(corner), held_as(expr.dtype)) for corner in corners])
    if is_float(expr.dtype):
        result = _with_rounding(expr, result, operands[0])
    if expr.op not in _MONOTONIC_ON_INTEGERS:
        result = result.or_anything(any_unknown(operands))
    return result.or_anything(np.asarray(_escapes_corners(expr, operands)))


def _escapes_corners(expr: Expr, operands: Sequence[Interval]) -> np.ndarray | bool:
    """Where the op has a pole or no defined result, so that the ends of its operands do not bound it."""
    first, last = operands[0], operands[-1]
    match expr.op:
        case "divf" | "rsqrt" if not last.is_exact:
            return (last.low <= 0) & (last.high >= 0)
        case "powf" if not (first.is_exact and last.is_exact):
            return (first.low < 0) & ((first.high >= 0) | (last.low != last.high))
        case "remf" if not (first.is_exact and last.is_exact):
            quotients = _hull([np.trunc(x / y) for x in first.ends for y in last.ends])
            return quotients.low != quotients.high
        case "tan" if not first.is_exact:
            return np.floor(first.low / np.pi + 0.5) != np.floor(first.high / np.pi + 0.5)
        case "sin" | "cos" if not first.is_exact:
            return first.high - first.low > 1
        case "fptosi" | "fptoui":
            count = 2.0 ** (8 * NUMPY_TYPES[expr.dtype].itemsize)
            start = -count / 2 if expr.op == "fptosi" else 0
            # Unsigned values are held as signed ones, whose order differs in the upper half.
            changes_half = (first.low < count / 2) != (first.high < count / 2)
            return ~((first.low > start - 1) & (first.high < start + count)) | changes_half
        case "shli" | "shrsi" | "shrui":
            return (last.low < 0) | (last.low >= 8 * last.low.itemsize)
    return expr.op in _INTEGER_DIVISIONS and last.low == 0


def _with_rounding(expr: Expr, result: Interval, operand: Interval) -> Interval:
    relative, absolute, _ = _limits(expr.dtype)
    if expr.op in CORRECTLY_ROUNDED:
        if result.is_exact and expr.dtype != "f64":
            # Masks are made of exact zeros and ones, and a huge factor would magnify any doubt about them.
            is_rounded = result.low.astype(NUMPY_TYPES[expr.dtype]) != result.low
            if not is_rounded.any():
                return result
            return _overflowed(widened(result, relative * is_rounded, absolute * is_rounded), expr.dtype)
        result = widened(result, relative, absolute)
    elif expr.op in ("divf", "sqrt", "rsqrt"):
        result = widened(result, 3 * relative, absolute)
    elif expr.op in _EXPONENTIALS:
        # The exponent is rounded before it is raised, and is clamped near the end of the type's range.
        exponent = np.fmin(np.abs(np.log(np.abs(result.high))), -math.log(absolute))
        result = widened(result, relative * (_APPROXIMATION_EPSILONS + 2 * exponent), 16 * absolute)
    elif expr.op in _POLYNOMIALS:
        slack = 4 * relative
        if expr.op in ("sin", "cos", "tan"):
            reduction_error = relative * np.abs(operand.low) + (operand.high - operand.low) ** 2
            slack = (slack + reduction_error) * (1 + result.high**2)
        result = widened(result, _APPROXIMATION_EPSILONS * relative, slack)
    else:
        return result
    return _overflowed(result, expr.dtype)


def _magnitude(values: Interval) -> Interval:
    if values.is_exact:
        return values.map(np.abs)
    low = np.maximum(np.maximum(values.low, -values.high), 0)
    return Interval(low, np.maximum(-values.low, values.high)).or_anything(values.is_unknown())


def _select(condition: Interval, chosen: Interval, other: Interval) -> Interval:
    if condition.is_exact and chosen.is_exact and other.is_exact:
        return condition.map(lambda flags: np.where(flags, chosen.low, other.low))
    pairs = ((chosen.low, other.low), (chosen.high, other.high))
    return _hull([np.where(flags, *pair) for flags in condition.ends for pair in pairs])


def _compare(predicate: str, left: Interval, right: Interval) -> Interval:
    result = Interval.exactly(compute("cmpf", predicate, [left.low, right.low], NUMPY_TYPES["i1"]), "i1")
    if left.is_exact and right.is_exact:
        return result
    overlap = (left.low <= right.high) & (right.low <= left.high)
    is_tie = (left.low == left.high) & (right.low == right.high)
    return result.or_anything((overlap & ~is_tie) | any_unknown([left, right]))


def _middle_and_radius(values: Interval) -> tuple[np.ndarray, np.ndarray]:
    if values.is_exact:
        return values.low, np.zeros(())
    middle = values.low / 2 + values.high / 2
    return middle, values.high - middle


def bound_sum(factors: Sequence[Interval], window: tuple[int, ...], dtype: str) -> Interval:
    """A sum of products in any order, which is good to `c * eps * sum|terms|`."""
    relative, absolute, largest = _limits(dtype)
    middles, radii = zip(*map(_middle_and_radius, factors))
    sizes = [np.abs(middle) for middle in middles]
    total, size = sum_of_products(middles, window), sum_of_products(sizes, window)
    are_exact = all(factor.is_exact for factor in factors)
    most = size if are_exact else sum_of_products([each + radius for each, radius in zip(sizes, radii)], window)
    # Roundings mostly cancel, as in a random walk. In a very long sum, small terms are also lost outright.
    count = math.prod(window)
    radius = most - size + (4 + math.sqrt(count) + count / 64) * relative * most + count * absolute
    radius = np.where(np.isfinite(total), radius, 0)
    result = Interval(np.asarray(total - radius), np.asarray(total + radius))
    may_overflow = ~(most <= largest)
    if not may_overflow.any():
        return result
    is_certain = are_exact & ~np.isfinite(total)
    for factor in factors:
        is_certain = is_certain | (sum_of_products([np.isnan(factor.low)], window) > 0)
    return result.or_anything(may_overflow & ~is_certain)


def bound_fold(combiner: str, terms: Interval, window: tuple[int, ...], dtype: str) -> Interval:
    """Any reduction but a sum of floats."""
    if combiner == "mulf":
        return _bound_product(terms, window, dtype)
    result = terms.map(lambda end: fold(combiner, end, window))
    if terms.is_exact or combiner in _MONOTONIC_ON_INTEGERS:
        return result
    return result.or_anything(fold("ori", terms.is_unknown(), window))


def _bound_product(terms: Interval, window: tuple[int, ...], dtype: str) -> Interval:
    relative, smallest, largest = _limits(dtype)
    middle, radius = _middle_and_radius(terms)
    size = np.abs(middle) + radius
    total, most = fold("mulf", middle, window), fold("mulf", size, window)
    error = most * (1 + relative) ** math.prod(window) - np.abs(total)
    # In some order of the factors, a partial product may overflow or vanish.
    peak = fold("mulf", np.maximum(size, 1), window)
    error = error + smallest * peak
    return Interval(np.asarray(total - error), np.asarray(total + error)).or_anything(~(peak <= largest))
