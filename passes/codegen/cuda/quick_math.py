"""Quicker arithmetic for values that are about to be rounded to a narrow type, which hides its error of 2 or 3 ulp.

An exact division branches for each element, and a tile's elements then wait for each other. After a matmul, that and
`erf` can take as long as the products.
"""

import math
from functools import lru_cache

from korch.dialects.expr import Expr, node
from korch.dialects.scalar import apply, const, is_const, polynomial, rebuild, select
from korch.dialects.tensor import NARROW_FLOATS

QUICK = "quick"  # As the data of an op, it picks the hardware's approximation.
_APPROXIMATE = ("divf", "sqrt", "rsqrt", "exp")
# Any other op, such as `floor`, a comparison or a difference, could make much of a small error in its operand.
_SMOOTH = (*_APPROXIMATE, "addf", "mulf", "negf", "absf", "fma", "erf", "tanh", "maximumf", "minimumf")
# A minimax fit of log2(erfc(x)) / x, which gives erfc within 2e-8 for every x >= 0.
_LOG_ERFC = (-1.6279086, -0.9184164, -0.1484816, 0.028253641, -7.745734e-4, -1.4894827e-3, 4.4552263e-4, -4.536073e-5)
_MAX_EXPONENT = 126  # Beyond it, a number or its reciprocal is subnormal.


@lru_cache(maxsize=1 << 16)
def quickened(expr: Expr, precision: str = "exact") -> Expr:
    """What to compute for one node. Its operands are asked about in their turn."""
    if precision != "exact" and (expr.op == "rsqrt" or (expr.op == "divf" and expr.args[1].op == "sqrt")):
        return _approximated(expr)  # A norm's scale. No one expects it to be a round number.
    if expr.op == "truncf" and expr.dtype in NARROW_FLOATS:
        return node(expr.op, expr.dtype, (_approximated(expr.args[0]),), expr.data)
    if _divides_by_number(expr) and abs(math.frexp(expr.args[1].data)[0]) == 0.5:
        return _times_reciprocal(*expr.args)  # For a power of two this is exact.
    return expr


@lru_cache(maxsize=1 << 16)
def _approximated(expr: Expr) -> Expr:
    if expr.dtype == "f32" and expr.op == "select":
        return select(expr.args[0], *map(_approximated, expr.args[1:]))
    if expr.dtype != "f32" or expr.op not in _SMOOTH or expr.data == QUICK:
        return expr
    if expr.op == "exp":  # A softmax's scores must keep the very bits that their maximum was taken of.
        return _quick("exp", *expr.args)
    args = [_approximated(arg) for arg in expr.args]
    if _divides_by_number(expr):
        return _times_reciprocal(*args)
    if expr.op in _APPROXIMATE:
        return _quick(expr.op, *args)
    if expr.op == "addf":
        for function, one in (args, args[::-1]):
            if function.op in _PLUS_ONE and is_const(one, 1):
                return _PLUS_ONE[function.op](function.args[0])
    return rebuild(expr, args)


def _quick(op: str, *args: Expr) -> Expr:
    return node(op, "f32", args, QUICK)


def _divides_by_number(expr: Expr) -> bool:
    if expr.op != "divf" or expr.dtype != "f32" or expr.args[1].op != "const":
        return False
    return 2.0**-_MAX_EXPONENT < abs(expr.args[1].data) < 2.0**_MAX_EXPONENT


def _times_reciprocal(value: Expr, number: Expr) -> Expr:
    return apply("mulf", value, const(1 / number.data, "f32"))


def _erf_plus_one(x: Expr) -> Expr:
    size = apply("absf", x)
    tail = _quick("exp2", apply("mulf", size, polynomial(size, _LOG_ERFC)))
    return select(apply("cmpf", x, const(0, "f32"), data="ogt"), apply("subf", const(2, "f32"), tail), tail)


def _tanh_plus_one(x: Expr) -> Expr:
    power = _quick("exp2", apply("mulf", x, const(-2 / math.log(2), "f32")))
    return _quick("divf", const(2, "f32"), apply("addf", power, const(1, "f32")))


# As in GELU. The functions alone are left exact, since these forms lose their digits near zero.
_PLUS_ONE = {"erf": _erf_plus_one, "tanh": _tanh_plus_one}
