"""The `math` ops that IREE's CPU target lacks, or gets wrong for a part of their range."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from numpy.polynomial import chebyshev

from korch.dialects.expr import Expr
from korch.dialects.scalar import apply, calc, const, convert, holds, polynomial, select

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
_LARGEST_F64_ANGLE = 2.0**48  # Beyond it, too few bits of pi are at hand, and the result is NaN.
_ERFC_CENTRE, _ERFC_DEGREE, _ERFC_END = 3.75, 23, 28.0
# Terms of the Taylor series that reach each type's precision on the reduced range.
_SINE_TERMS = {"f32": 6, "f64": 10}
_ARCTANGENT_TERMS = {"f32": 10, "f64": 22}
_TERMS_BELOW_A_HALF = 15


def _odd_series(x: Expr, denominators: Sequence[float]) -> Expr:
    """`x / d0 - x**3 / d1 + x**5 / d2` and so on."""
    return calc("mulf", x, polynomial(calc("mulf", x, x), [(-1) ** n / each for n, each in enumerate(denominators)]))


def _is_odd(whole: Expr) -> Expr:
    half = calc("mulf", whole, 0.5)
    return holds(calc("floor", half), "one", half)


def _power(base: Expr, exponent: Expr) -> Expr:
    """IREE's is `exp(exponent * log(base))`, which is NaN for a negative base and for 0 ** 0."""
    size, is_whole = calc("absf", base), holds(calc("floor", exponent), "oeq", exponent)
    is_one = apply("ori", holds(size, "oeq", 1), holds(exponent, "oeq", 0))
    result = select(is_one, const(1, base.dtype), calc("powf", size, exponent))
    is_negative = apply("andi", holds(base, "olt", 0), holds(size, "one", math.inf))
    for_whole = select(_is_odd(exponent), calc("copysign", result, base), result)
    return select(is_whole, for_whole, select(is_negative, const(math.nan, base.dtype), result))


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats of `bits` bits each that add up to a number near 1."""
    cuts = [Fraction(0), *(Fraction(int(number * 2 ** (bits * n)), 2 ** (bits * n)) for n in range(1, count + 1))]
    return [float(cuts[n + 1] - cuts[n]) for n in range(count)]


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """A whole `n` and an `r` within pi / 4, so that `x` is `n * pi / 2 + r` but for full turns."""
    if x.dtype == "f64":
        x = select(holds(calc("absf", x), "ole", _LARGEST_F64_ANGLE), x, const(math.nan, "f64"))
        whole = calc("roundeven", calc("mulf", x, 2 / math.pi))
        for piece in _pieces(_PI / 2, 52, 3):
            x = calc("fma", whole, -piece, x)
        return whole, x
    # An f32 times 29 bits is exact in f64, so each product can lose its full turns with no error, whatever its size.
    turns = const(0, "f64")
    for piece in _pieces(1 / (2 * _PI), 29, 6):
        product = calc("mulf", convert(x, "f64"), piece)
        turns = calc("addf", turns, calc("subf", product, calc("roundeven", product)))
    whole = calc("roundeven", calc("mulf", turns, 4))
    return convert(whole, "f32"), convert(calc("mulf", calc("fma", whole, -0.25, turns), 2 * math.pi), "f32")


def _sine(x: Expr, quarters_ahead: int = 0) -> Expr:
    whole, rest = _quarter_turns(x)
    whole, terms = calc("addf", whole, quarters_ahead), range(_SINE_TERMS[x.dtype])
    sine = _odd_series(rest, [math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(calc("mulf", rest, rest), [(-1) ** n / math.factorial(2 * n) for n in terms])
    value = select(_is_odd(whole), cosine, sine)
    return select(_is_odd(calc("floor", calc("mulf", whole, 0.5))), calc("negf", value), value)


def _arctangent(x: Expr) -> Expr:
    size = calc("absf", x)
    is_steep, is_flat = holds(size, "ogt", math.sqrt(2) + 1), holds(size, "olt", math.sqrt(2) - 1)
    middle = calc("divf", calc("subf", size, 1), calc("addf", size, 1))
    rest = select(is_steep, calc("divf", -1, size), select(is_flat, size, middle))
    start = select(is_steep, const(math.pi / 2, x.dtype), const(math.pi / 4, x.dtype))
    angle = _odd_series(rest, [2 * n + 1 for n in range(_ARCTANGENT_TERMS[x.dtype])])
    return calc("copysign", select(is_flat, angle, calc("addf", start, angle)), x)


def _expm1(x: Expr) -> Expr:
    series = calc("mulf", x, polynomial(x, [1 / math.factorial(n + 1) for n in range(_TERMS_BELOW_A_HALF)]))
    return select(holds(calc("absf", x), "olt", 0.5), series, calc("subf", calc("exp", x), 1))


def _tanh(x: Expr) -> Expr:
    shrunk = _expm1(calc("mulf", calc("absf", x), -2))
    return calc("copysign", calc("divf", shrunk, calc("addf", shrunk, 2)), x)


def _log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, scaled by how much the rounding changed `x`."""
    total = calc("addf", x, 1)
    scaled = calc("mulf", calc("log", total), calc("divf", x, calc("subf", total, 1)))
    return select(apply("ori", holds(total, "oeq", 1), holds(x, "oeq", math.inf)), x, scaled)


@cache
def _erfc_coefficients() -> list[float]:
    """`(1 + 2 * x) * exp(x * x) * erfc(x)` is nearly flat in `t = (x - centre) / (x + centre)`."""
    from scipy.special import erfcx  # Importing it takes longer than most passes.

    t = chebyshev.chebpts1(16 * _ERFC_DEGREE)
    x = _ERFC_CENTRE * (1 + t) / (1 - t)
    return chebyshev.cheb2poly(chebyshev.chebfit(t, (1 + 2 * x) * erfcx(x), _ERFC_DEGREE)).tolist()


def _erfc(narrow: Expr) -> Expr:
    x = convert(narrow, "f64")
    size = calc("minimumf", calc("absf", x), _ERFC_END)
    flat = polynomial(
        calc("divf", calc("subf", size, _ERFC_CENTRE), calc("addf", size, _ERFC_CENTRE)), _erfc_coefficients()
    )
    tail = calc(
        "divf", calc("mulf", flat, calc("exp", calc("mulf", size, calc("negf", size)))), calc("fma", size, 2, 1)
    )
    return convert(select(holds(x, "olt", 0), calc("subf", 2, tail), tail), narrow.dtype)


def _erf(x: Expr) -> Expr:
    scale, size = math.sqrt(math.pi) / 2, calc("absf", x)
    series = _odd_series(x, [scale * math.factorial(n) * (2 * n + 1) for n in range(_TERMS_BELOW_A_HALF)])
    return select(holds(size, "olt", 0.5), series, calc("copysign", calc("subf", 1, _erfc(size)), x))


_FOR_BOTH_TYPES: dict[str, Callable[..., Expr]] = {
    "powf": _power,
    "sin": _sine,
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: calc("divf", _sine(x), _sine(x, 1)),
    "atan": _arctangent,
    "erfc": _erfc,
}
_FOR_F64: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "tanh": _tanh,
    "log1p": _log1p,
    "log2": lambda x: calc("mulf", calc("log", x), 1 / math.log(2)),
    "erf": _erf,
}


def mended(expr: Expr) -> Expr | None:
    form = _FOR_BOTH_TYPES.get(expr.op) or (_FOR_F64.get(expr.op) if expr.dtype == "f64" else None)
    return form(*expr.args) if form else None
