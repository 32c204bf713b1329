"""Forms of scalar ops that are faster or safer on a CPU than what LLVM makes of the plain ones."""

import math

from korch.dialects.expr import Expr
from korch.dialects.scalar import apply, const, select, transform
from korch.dialects.scalar_ops import identity


def for_cpu(root: Expr) -> Expr:
    return transform(root, _replacement)


def _replacement(expr: Expr) -> Expr | None:
    if expr.op in ("maximumf", "minimumf"):
        for value, limit in (expr.args, expr.args[::-1]):
            if limit.op == "const" and not math.isnan(limit.data):  # One instruction, and NaN still comes through.
                return select(apply("cmpf", value, limit, data="ugt" if expr.op == "maximumf" else "ult"), value, limit)
    if expr.op in ("divsi", "remsi", "floordivsi", "divui", "remui"):
        return apply(expr.op, expr.args[0], _safe_divisor(*expr.args, is_signed=expr.op.endswith("si")))
    return None


def _safe_divisor(dividend: Expr, divisor: Expr, *, is_signed: bool) -> Expr:
    """Integer division traps, even in a spare lane or on the side of a `select` that is not taken."""

    def equals(value: Expr, number: float) -> Expr:
        return apply("cmpi", value, const(number, value.dtype), data="eq")

    traps = equals(divisor, 0)
    if is_signed:
        overflows = apply("andi", equals(divisor, -1), equals(dividend, identity("maxsi", divisor.dtype)))
        traps = apply("ori", traps, overflows)
    return select(traps, const(1, divisor.dtype), divisor)
