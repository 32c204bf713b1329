"""The `math` ops that IREE's CPU target lacks, or gets wrong for a part of their range."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from numpy.polynomial import chebyshev

from korch.dialects.expr import Expr
from korch.dialects.scalar import apply, const, convert, polynomial, select

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
_LARGEST_F64_ANGLE = 2.0**48  # Beyond it, too few bits of pi are at hand, and the result is NaN.
_ERFC_CENTRE, _ERFC_DEGREE, _ERFC_END = 3.75, 23, 28.0
# Terms of the Taylor series that reach each type's precision on the reduced range.
_SINE_TERMS = {"f32": 6, "f64": 10}
_ARCTANGENT_TERMS = {"f32": 10, "f64": 22}
_TERMS_BELOW_A_HALF = 15


def _op(name: str, *operands: Expr | float, data: str | None = None) -> Expr:
    """A scalar op whose plain numbers take the type of the other operands."""
    dtype = next(each.dtype for each in operands if isinstance(each, Expr))
    return apply(name, *(each if isinstance(each, Expr) else const(each, dtype) for each in operands), data=data)


def _is(left: Expr, predicate: str, right: Expr | float) -> Expr:
    return _op("cmpf", left, right, data=predicate)


def _odd_series(x: Expr, denominators: Sequence[float]) -> Expr:
    """`x / d0 - x**3 / d1 + x**5 / d2` and so on."""
    return _op("mulf", x, polynomial(_op("mulf", x, x), [(-1) ** n / each for n, each in enumerate(denominators)]))


def _is_odd(whole: Expr) -> Expr:
    half = _op("mulf", whole, 0.5)
    return _is(_op("floor", half), "one", half)


def _power(base: Expr, exponent: Expr) -> Expr:
    """IREE's is `exp(exponent * log(base))`, which is NaN for a negative base and for 0 ** 0."""
    size, is_whole = _op("absf", base), _is(_op("floor", exponent), "oeq", exponent)
    is_one = apply("ori", _is(size, "oeq", 1), _is(exponent, "oeq", 0))
    result = select(is_one, const(1, base.dtype), _op("powf", size, exponent))
    is_negative = apply("andi", _is(base, "olt", 0), _is(size, "one", math.inf))
    for_whole = select(_is_odd(exponent), _op("copysign", result, base), result)
    return select(is_whole, for_whole, select(is_negative, const(math.nan, base.dtype), result))


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats of `bits` bits each that add up to a number near 1."""
    cuts = [Fraction(0), *(Fraction(int(number * 2 ** (bits * n)), 2 ** (bits * n)) for n in range(1, count + 1))]
    return [float(cuts[n + 1] - cuts[n]) for n in range(count)]


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """A whole `n` and an `r` within pi / 4, so that `x` is `n * pi / 2 + r` but for full turns."""
    if x.dtype == "f64":
        x = select(_is(_op("absf", x), "ole", _LARGEST_F64_ANGLE), x, const(math.nan, "f64"))
        whole = _op("roundeven", _op("mulf", x, 2 / math.pi))
        for piece in _pieces(_PI / 2, 52, 3):
            x = _op("fma", whole, -piece, x)
        return whole, x
    # An f32 times 29 bits is exact in f64, so each product can lose its full turns with no error, whatever its size.
    turns = const(0, "f64")
    for piece in _pieces(1 / (2 * _PI), 29, 6):
        product = _op("mulf", convert(x, "f64"), piece)
        turns = _op("addf", turns, _op("subf", product, _op("roundeven", product)))
    whole = _op("roundeven", _op("mulf", turns, 4))
    return convert(whole, "f32"), convert(_op("mulf", _op("fma", whole, -0.25, turns), 2 * math.pi), "f32")


def _sine(x: Expr, quarters_ahead: int = 0) -> Expr:
    whole, rest = _quarter_turns(x)
    whole, terms = _op("addf", whole, quarters_ahead), range(_SINE_TERMS[x.dtype])
    sine = _odd_series(rest, [math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(_op("mulf", rest, rest), [(-1) ** n / math.factorial(2 * n) for n in terms])
    value = select(_is_odd(whole), cosine, sine)
    return select(_is_odd(_op("floor", _op("mulf", whole, 0.5))), _op("negf", value), value)


def _arctangent(x: Expr) -> Expr:
    size = _op("absf", x)
    is_steep, is_flat = _is(size, "ogt", math.sqrt(2) + 1), _is(size, "olt", math.sqrt(2) - 1)
    middle = _op("divf", _op("subf", size, 1), _op("addf", size, 1))
    rest = select(is_steep, _op("divf", -1, size), select(is_flat, size, middle))
    start = select(is_steep, const(math.pi / 2, x.dtype), const(math.pi / 4, x.dtype))
    angle = _odd_series(rest, [2 * n + 1 for n in range(_ARCTANGENT_TERMS[x.dtype])])
    return _op("copysign", select(is_flat, angle, _op("addf", start, angle)), x)


def _expm1(x: Expr) -> Expr:
    series = _op("mulf", x, polynomial(x, [1 / math.factorial(n + 1) for n in range(_TERMS_BELOW_A_HALF)]))
    return select(_is(_op("absf", x), "olt", 0.5), series, _op("subf", _op("exp", x), 1))


def _tanh(x: Expr) -> Expr:
    shrunk = _expm1(_op("mulf", _op("absf", x), -2))
    return _op("copysign", _op("divf", shrunk, _op("addf", shrunk, 2)), x)


def _log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, scaled by how much the rounding changed `x`."""
    total = _op("addf", x, 1)
    scaled = _op("mulf", _op("log", total), _op("divf", x, _op("subf", total, 1)))
    return select(apply("ori", _is(total, "oeq", 1), _is(x, "oeq", math.inf)), x, scaled)


@cache
def _erfc_coefficients() -> list[float]:
    """`(1 + 2 * x) * exp(x * x) * erfc(x)` is nearly flat in `t = (x - centre) / (x + centre)`."""
    from scipy.special import erfcx  # Importing it takes longer than most passes.

    t = chebyshev.chebpts1(16 * _ERFC_DEGREE)
    x = _ERFC_CENTRE * (1 + t) / (1 - t)
    return chebyshev.cheb2poly(chebyshev.chebfit(t, (1 + 2 * x) * erfcx(x), _ERFC_DEGREE)).tolist()


def _erfc(narrow: Expr) -> Expr:
    x = convert(narrow, "f64")
    size = _op("minimumf", _op("absf", x), _ERFC_END)
    flat = polynomial(
        _op("divf", _op("subf", size, _ERFC_CENTRE), _op("addf", size, _ERFC_CENTRE)), _erfc_coefficients()
    )
    tail = _op("divf", _op("mulf", flat, _op("exp", _op("mulf", size, _op("negf", size)))), _op("fma", size, 2, 1))
    return convert(select(_is(x, "olt", 0), _op("subf", 2, tail), tail), narrow.dtype)


def _erf(x: Expr) -> Expr:
    scale, size = math.sqrt(math.pi) / 2, _op("absf", x)
    series = _odd_series(x, [scale * math.factorial(n) * (2 * n + 1) for n in range(_TERMS_BELOW_A_HALF)])
    return select(_is(size, "olt", 0.5), series, _op("copysign", _op("subf", 1, _erfc(size)), x))


_FOR_BOTH_TYPES: dict[str, Callable[..., Expr]] = {
    "powf": _power,
    "sin": _sine,
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _op("divf", _sine(x), _sine(x, 1)),
    "atan": _arctangent,
    "erfc": _erfc,
}
_FOR_F64: dict[str, Callable[..., Expr]] = {
    "expm1": _expm1,
    "tanh": _tanh,
    "log1p": _log1p,
    "log2": lambda x: _op("mulf", _op("log", x), 1 / math.log(2)),
    "erf": _erf,
}


def mended(expr: Expr) -> Expr | None:
    form = _FOR_BOTH_TYPES.get(expr.op) or (_FOR_F64.get(expr.op) if expr.dtype == "f64" else None)
    return form(*expr.args) if form else None
