"""The scalar operations that a primitive may hold: their MLIR names, their NumPy meaning and their rough cost."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from korch.dialects.tensor import NUMPY_TYPES, is_float

Function = Callable[..., np.ndarray]


@dataclass(frozen=True)
class ScalarOp:
    dialect: str
    function: Function  # A cast's result is converted afterwards, so its function only reads the operand.
    cost: int = 1  # In vector instructions.


def _unsigned(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(f"u{x.dtype.itemsize}") for x in xs))


def _special(name: str) -> Function:
    """SciPy is imported on use, because that takes longer than most passes."""
    return lambda x: getattr(import_module("scipy.special"), name)(x)


def _signed(x: np.ndarray) -> np.ndarray:
    return -x.astype(np.int8) if x.dtype == np.bool_ else x


def _divide_toward_zero(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ARITH: dict[str, Function] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "negf": np.negative,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": _unsigned(np.maximum),
    "minui": _unsigned(np.minimum),
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _unsigned(np.right_shift),
    "select": np.where,
}
CASTS: dict[str, Function] = {
    "extf": np.asarray,
    "truncf": np.asarray,
    "sitofp": _signed,
    "uitofp": _unsigned(np.asarray),
    "fptosi": np.trunc,
    "fptoui": lambda x: np.trunc(x).astype(np.uint64),
    "extsi": _signed,
    "extui": _unsigned(np.asarray),
    "trunci": np.asarray,
    "index_cast": _signed,
    "bitcast": np.asarray,
}
_CHEAP_MATH: dict[str, Function] = {
    "absf": np.abs,
    "absi": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": _round_half_away,
    "roundeven": np.rint,
    "copysign": np.copysign,
}
_COSTLY_MATH: dict[str, Function] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "atan": np.arctan,
    "powf": np.power,
}
_DIVISIONS: dict[str, Function] = {
    "divsi": _divide_toward_zero,
    "remsi": np.fmod,
    "floordivsi": np.floor_divide,
    "divui": _unsigned(np.floor_divide),
    "remui": _unsigned(np.remainder),
}
SCALAR_OPS: dict[str, ScalarOp] = {
    **{name: ScalarOp("arith", function) for name, function in (_ARITH | CASTS).items()},
    **{name: ScalarOp("arith", function, 30) for name, function in _DIVISIONS.items()},
    **{name: ScalarOp("math", function) for name, function in _CHEAP_MATH.items()},
    **{name: ScalarOp("math", function, 18) for name, function in _COSTLY_MATH.items()},
    "fma": ScalarOp("math", lambda x, y, z: x.astype(np.float64) * y + z),
    "divf": ScalarOp("arith", np.divide, 6),
    "remf": ScalarOp("arith", np.fmod, 150),
    "sqrt": ScalarOp("math", np.sqrt, 8),
    "rsqrt": ScalarOp("math", lambda x: 1 / np.sqrt(x), 14),
}

_ORDERINGS: dict[str, Function] = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS: dict[str, Function] = {"eq": np.equal, **_ORDERINGS, "ne": lambda x, y: (x < y) | (x > y)}


def _or_unordered(relation: Function) -> Function:
    return lambda x, y: relation(x, y) | np.isnan(x) | np.isnan(y)


# In the order of MLIR's predicate numbers.
PREDICATES: dict[str, dict[str, Function]] = {
    "cmpf": {
        "false": lambda x, y: (x < y) & False,
        **{f"o{name}": relation for name, relation in _RELATIONS.items()},
        "ord": lambda x, y: ~(np.isnan(x) | np.isnan(y)),
        **{f"u{name}": _or_unordered(relation) for name, relation in _RELATIONS.items()},
        "uno": lambda x, y: np.isnan(x) | np.isnan(y),
        "true": lambda x, y: (x < y) | True,
    },
    "cmpi": {
        "eq": operator.eq,
        "ne": operator.ne,
        **{f"s{name}": _ORDERINGS[name] for name in ("lt", "le", "gt", "ge")},
        **{f"u{name}": _unsigned(_ORDERINGS[name]) for name in ("lt", "le", "gt", "ge")},
    },
}

# The ops that a reduction may combine with, and what each starts from.
_IDENTITIES: dict[str, float] = {
    **dict.fromkeys(("addf", "addi", "ori", "xori", "maxui"), 0),
    **dict.fromkeys(("mulf", "muli"), 1),
    **dict.fromkeys(("andi", "minui"), -1),
    **dict.fromkeys(("maximumf", "maxsi"), -np.inf),
    **dict.fromkeys(("minimumf", "minsi"), np.inf),
    **dict.fromkeys(("maxnumf", "minnumf"), np.nan),
}
COMBINERS = frozenset(_IDENTITIES)


def identity(combiner: str, dtype: str) -> float:
    value = _IDENTITIES[combiner]
    if is_float(dtype) or np.isfinite(value):
        return value
    limits = np.iinfo(NUMPY_TYPES[dtype])
    return limits.max if value > 0 else limits.min


def compute(op: str, predicate: str | None, operands: list[np.ndarray], result_type: np.dtype) -> np.ndarray:
    """What a scalar op gives for arrays of operands."""
    function = PREDICATES[op][predicate] if predicate else SCALAR_OPS[op].function
    with np.errstate(all="ignore"):
        result = np.asarray(function(*operands))
        if op == "bitcast":
            result = result.view(result_type)
        if op == "trunci" and result_type == np.bool_:
            result = result & 1
        return result.astype(result_type, copy=False)
