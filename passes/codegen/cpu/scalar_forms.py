"""Forms of scalar ops that are faster or safer on a CPU than what LLVM makes of the plain ones."""

import math

from korch.dialects.expr import Expr
from korch.dialects.scalar import apply, calc, const, is_const, polynomial, select, transform
from korch.dialects.scalar_ops import identity
from korch.passes.codegen.cpu.mended_math import mended

# Minimax fits, lowest power first. exp(r) for |r| <= ln(2) / 2, to 1e-7; erf(x) / x as a ratio in x * x, to 2e-8.
_EXP = (1, 0.999999702, 0.499991506, 0.166676357, 0.0418979637, 0.00829030946)
_ERF_ABOVE = (1.12837914, 0.191551901, 0.0528756222, 0.00380822168, 0.000284687636, 2.02587571e-06)
_ERF_BELOW = (1, 0.503091127, 0.11456025, 0.0150552095, 0.00117073776, 3.78314642e-05)
_ERF_END = 4.3  # The ratio has safely passed 1 here.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float's nearest integer in the low bits.


def for_cpu(root: Expr) -> Expr:
    return transform(root, _replacement)


def _replacement(expr: Expr) -> Expr | None:
    if expr.op in ("maximumf", "minimumf"):
        for value, limit in (expr.args, expr.args[::-1]):
            if limit.op == "const" and not math.isnan(limit.data):
                return _limited(value, "ugt" if expr.op == "maximumf" else "ult", limit.data)
    if expr.op in ("divsi", "remsi", "floordivsi", "divui", "remui"):
        return apply(expr.op, expr.args[0], _safe_divisor(*expr.args, is_signed=expr.op.endswith("si")))
    if expr.op in ("exp", "erf") and expr.dtype == "f32":
        return _exp(*expr.args) if expr.op == "exp" else _erf(*expr.args)
    if expr.op == "addf":
        for product, other in (expr.args, expr.args[::-1]):
            if product.op == "mulf" and _is_power_of_two(product.args[1]):  # The product is exact either way.
                return calc("fma", *product.args, other)
    return mended(expr)


def _is_power_of_two(scale: Expr) -> bool:
    return scale.op == "bitcast" and scale.args[0].op == "shli" and is_const(scale.args[0].args[1], 23)


def _limited(value: Expr, keeps: str, limit: float) -> Expr:
    """One instruction, and NaN still comes through."""
    bound = const(limit, value.dtype)
    return select(apply("cmpf", value, bound, data=keeps), value, bound)


def _clamped(value: Expr, low: float, high: float) -> Expr:
    return _limited(_limited(value, "ugt", low), "ult", high)


def _exp(x: Expr) -> Expr:
    """`2 * exp(r) * 2 ** (n - 1)`. So scaled, the ends of the exponent's range give 0 and infinity by themselves."""
    sign, x = (-1, x.args[0]) if x.op == "negf" else (1, x)
    x = _clamped(x, *sorted((-87.5 * sign, 89.0 * sign)))
    biased = calc("fma", x, sign / math.log(2), _ROUNDER + 126)
    n = apply("subf", biased, const(_ROUNDER + 126, "f32"))
    r = calc("fma", n, -sign * math.log(2), x)  # One step will do, since ln(2) happens to be within 2e-9 of an f32.
    scale = apply("bitcast", apply("shli", apply("bitcast", biased, dtype="i32"), const(23, "i32")), dtype="f32")
    return apply("mulf", polynomial(r, [2 * each * sign**power for power, each in enumerate(_EXP)]), scale)


def _erf(x: Expr) -> Expr:
    x = _clamped(x, -_ERF_END, _ERF_END)
    square = apply("mulf", x, x)
    ratio = apply("divf", apply("mulf", x, polynomial(square, _ERF_ABOVE)), polynomial(square, _ERF_BELOW))
    return _clamped(ratio, -1, 1)


def _safe_divisor(dividend: Expr, divisor: Expr, *, is_signed: bool) -> Expr:
    """Integer division traps, even in a spare lane or on the side of a `select` that is not taken."""

    def equals(value: Expr, number: float) -> Expr:
        return apply("cmpi", value, const(number, value.dtype), data="eq")

    traps = equals(divisor, 0)
    if is_signed:
        overflows = apply("andi", equals(divisor, -1), equals(dividend, identity("maxsi", divisor.dtype)))
        traps = apply("ori", traps, overflows)
    return select(traps, const(1, divisor.dtype), divisor)
