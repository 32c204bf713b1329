"""Instructions on floats, and comparisons. An approximate function is computed as well as NumPy can."""

import ml_dtypes
import numpy as np

from simulated_gpu.ptx.decoding import FLOAT, INTEGER, computing, instruction, listed
from simulated_gpu.ptx.machine import F32, TYPES, U32, U64, pack, unpack

TF32_BITS = 0xFFFFE000
_WIDER = {2: np.float64, 4: np.float64, 8: np.longdouble}


def _fused_multiply_add(a, b, c):
    if a.dtype != np.longdouble:
        return a * b + c
    # Products of halves of 32 bits are exact in a long double.
    a_high, b_high = ((each.astype("f8").view(U64) >> 21 << 21).view("f8").astype(a.dtype) for each in (a, b))
    a_low, b_low = a - a_high, b - b_high
    exact = a_high * b_high + c + (a_high * b_low + a_low * b_high) + a_low * b_low
    return np.where(np.isfinite(exact) & (a * b != 0), exact, a * b + c)


_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fused_multiply_add,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "copysign": lambda sign, value: np.copysign(value, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_DIRECTED = ("rz", "rm", "rp")
_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def _rounded(exact, dtype, rounding):
    nearest = exact.astype(dtype, copy=False)
    if rounding not in _DIRECTED:
        return nearest
    back = nearest.astype(exact.dtype)
    goal = {"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding]
    is_past = abs(back) > abs(exact) if rounding == "rz" else back > exact if rounding == "rm" else back < exact
    return np.where(is_past, np.nextafter(nearest, dtype.type(goal)), nearest)


def _flushed(value):
    return np.where(abs(value) < ml_dtypes.finfo(value.dtype).tiny, np.copysign(value.dtype.type(0), value), value)


def _clamped(value, clamp):
    if clamp == "sat":
        return np.fmin(np.fmax(value, 0), 1).astype(value.dtype)
    return np.maximum(value, 0).astype(value.dtype) if clamp == "relu" else value


@instruction(rf"({'|'.join(_OPERATIONS)})(?:\.(r[nzmp]|approx|full))?(\.ftz)?(?:\.(sat|relu))?\.({FLOAT})(x2)?")
def arithmetic(operands, name, rounding, flushes, clamp, type_name, is_pair):
    dtype = TYPES[type_name]
    working = _WIDER[dtype.itemsize] if name == "fma" or rounding in _DIRECTED else np.promote_types(dtype, F32)

    def function(*values):
        values = [unpack(each, dtype) for each in values] if is_pair else values
        values = [(_flushed(each) if flushes else each).astype(working, copy=False) for each in values]
        result = _clamped(_rounded(_OPERATIONS[name](*values), dtype, rounding), clamp)
        result = _flushed(result) if flushes else result
        return np.ascontiguousarray(result).view(U32)[..., 0] if is_pair else result

    return computing(function, operands, *[U32 if is_pair else dtype] * 3)


@instruction(rf"setp\.({'|'.join([*_ORDERED, *_OPPOSITES])})\.({INTEGER}|{FLOAT})(x2)?")
def compare(operands, name, type_name, is_pair):
    (results, *sources), dtype, test = operands, TYPES[type_name], _ORDERED[_OPPOSITES.get(name, name)]

    def step(machine, mask):
        values = [unpack(machine.get(each, U32), dtype) if is_pair else machine.get(each, dtype) for each in sources]
        found = ~test(*values) if name in _OPPOSITES else test(*values)
        for result, value in zip(listed(results), np.moveaxis(found, -1, 0) if is_pair else [found], strict=True):
            machine.set(result, value, mask)

    return step


@instruction(rf"cvt(?:\.(r[nzmp]i?))?(\.ftz)?(?:\.(sat|relu))?\.({FLOAT})(?:x2)?\.({INTEGER}|{FLOAT})")
def to_float(operands, rounding, flushes, clamp, result, source):
    def convert(value):
        value = _flushed(value) if flushes else value
        if rounding in _TO_WHOLE:
            value = _TO_WHOLE[rounding](value)
        elif rounding in _DIRECTED:
            value = value.astype(np.longdouble)
        return _clamped(_rounded(value, TYPES[result], rounding), clamp)

    return computing(lambda *values: pack([convert(each) for each in values[::-1]]), operands, *[TYPES[source]] * 2)


@instruction(rf"cvt\.(r[nzmp]i)(\.ftz)?(?:\.sat)?\.({INTEGER})\.({FLOAT})")
def to_integer(operands, rounding, flushes, result, source):
    dtype, limits = TYPES[result], np.iinfo(TYPES[result])

    def function(value):
        whole = _TO_WHOLE[rounding]((_flushed(value) if flushes else value).astype(np.float64))
        inside = np.where(np.isnan(whole), 0, np.maximum(whole, limits.min)).astype(dtype)
        return np.where(whole >= limits.max, dtype.type(limits.max), inside)

    return computing(function, operands, TYPES[source])


@instruction(r"cvt\.rna\.tf32\.f32")
def to_tf32(operands):
    return computing(lambda x: np.where(np.isfinite(x), x.view(U32) + 0x1000 & TF32_BITS, x.view(U32)), operands, F32)
