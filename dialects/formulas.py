"""The `math` ops that are read as formulas of the others, in forms that neither cancel nor overflow early."""

import math
from collections.abc import Callable

from korch.dialects.expr import Expr
from korch.dialects.scalar import calc, const, holds, select

_HUGE = 2.0**28  # Its square still fits an f32, and hides a 1 even in f64.


def _cosh(x: Expr) -> Expr:
    root = calc("exp", calc("mulf", calc("absf", x), 0.5))
    return calc("addf", calc("mulf", calc("mulf", root, 0.5), root), calc("divf", 0.5, calc("mulf", root, root)))


def _area(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, where `1 + excess` approaches `2 * x`."""
    return select(holds(x, "ogt", _HUGE), calc("addf", calc("log", x), math.log(2)), calc("log1p", excess))


def _asinh(x: Expr) -> Expr:
    size, square = calc("absf", x), calc("mulf", x, x)
    beyond = calc("divf", square, calc("addf", calc("sqrt", calc("addf", square, 1)), 1))
    return calc("copysign", _area(size, calc("addf", size, beyond)), x)


def _acosh(x: Expr) -> Expr:
    below = calc("subf", x, 1)
    return _area(x, calc("addf", below, calc("mulf", calc("sqrt", below), calc("sqrt", calc("addf", x, 1)))))


def _atanh(x: Expr) -> Expr:
    return calc("mulf", calc("subf", calc("log1p", x), calc("log1p", calc("negf", x))), 0.5)


def _asin(x: Expr) -> Expr:
    return calc("atan", calc("divf", x, calc("sqrt", calc("mulf", calc("subf", 1, x), calc("addf", 1, x)))))


def _acos(x: Expr) -> Expr:
    return calc("mulf", calc("atan", calc("sqrt", calc("divf", calc("subf", 1, x), calc("addf", 1, x)))), 2)


def _atan2(y: Expr, x: Expr) -> Expr:
    rise, run = calc("absf", y), calc("absf", x)
    diagonal = select(holds(rise, "oeq", 0), rise, const(1, x.dtype))  # For 0 / 0 and inf / inf.
    angle = calc("atan", select(holds(rise, "oeq", run), diagonal, calc("divf", rise, run)))
    is_behind = holds(calc("copysign", 1, x), "olt", 0)
    return calc("copysign", select(is_behind, calc("subf", math.pi, angle), angle), y)


FORMULAS: dict[str, Callable[..., Expr]] = {
    "sinh": lambda x: calc("mulf", calc("tanh", x), _cosh(x)),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "asin": _asin,
    "acos": _acos,
    "atan2": _atan2,
    "cbrt": lambda x: calc("copysign", calc("powf", calc("absf", x), 1 / 3), x),
    "log10": lambda x: calc("divf", calc("log", x), math.log(10)),
}
