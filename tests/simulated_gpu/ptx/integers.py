"""Instructions on integers, bits and predicates."""

import numpy as np

from simulated_gpu.ptx.decoding import FLOAT, INTEGER, computing, instruction
from simulated_gpu.ptx.machine import PRED, TYPES, U32, U64, pack, unpack
from simulated_gpu.ptx.memory import WORDS

_CARRY = "carry"


def _bits(value):
    return 8 * value.itemsize


def _doubled(value):
    return value.astype(f"{value.dtype.kind}{2 * value.itemsize}")


def _high_product(a, b):
    if a.itemsize < 8:
        return (_doubled(a) * _doubled(b) >> _bits(a)).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((each >> 32, each & 0xFFFFFFFF) for each in (a, b))
    middle = a_high * b_low + ((a_low * b_low).view(U64) >> 32).view(a.dtype)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)


def _shift_left(value, amount):
    return value << np.minimum(amount, _bits(value)).astype(value.dtype)


def _shift_right(value, amount):
    return value >> np.minimum(amount, _bits(value)).astype(value.dtype)


def _extract_field(value, start, length):
    start, length = start & 0xFF, length & 0xFF
    spare = _bits(value) - np.minimum(length, _bits(value))
    return _shift_right(_shift_left(_shift_right(value, start), spare), spare)


def _insert_field(field, value, start, length):
    place = _shift_left(_shift_left(np.ones((1, 1), value.dtype), length & 0xFF) - 1, start & 0xFF)
    return value & ~place | _shift_left(field, start & 0xFF) & place


def _leading_zeros(value):
    for shift in 1, 2, 4, 8, 16, 32:
        value = value | value >> shift
    return np.bitwise_count(~value).astype(U32)


def _permute(low, high, selector):
    source, result = pack([low, high]), 0
    for position in range(4):
        choice = selector >> 4 * position
        byte = (source >> (choice & 7) * 8).astype(U32) & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


# Each has the types of its operands: `t` is the instruction's, `w` is twice as wide, and `u` is u32.
_OPERATIONS = {
    "add": ("tt", np.add),
    "sub": ("tt", np.subtract),
    "mul.lo": ("tt", np.multiply),
    "mul.hi": ("tt", _high_product),
    "mul.wide": ("tt", lambda a, b: _doubled(a) * _doubled(b)),
    "mad.lo": ("ttt", lambda a, b, c: a * b + c),
    "mad.hi": ("ttt", lambda a, b, c: _high_product(a, b) + c),
    "mad.wide": ("ttw", lambda a, b, c: _doubled(a) * _doubled(b) + c),
    "div": ("tt", lambda a, b: (a - np.fmod(a, b)) // b),
    "rem": ("tt", np.fmod),
    "abs": ("t", np.abs),
    "neg": ("t", np.negative),
    "min": ("tt", np.minimum),
    "max": ("tt", np.maximum),
    "min.relu": ("tt", lambda a, b: np.maximum(np.minimum(a, b), 0)),
    "max.relu": ("tt", lambda a, b: np.maximum(np.maximum(a, b), 0)),
    "and": ("tt", np.bitwise_and),
    "or": ("tt", np.bitwise_or),
    "xor": ("tt", np.bitwise_xor),
    "not": ("t", np.invert),
    "shl": ("tu", _shift_left),
    "shr": ("tu", _shift_right),
    "shf.l.wrap": ("ttu", lambda low, high, amount: (pack([low, high]) << (amount & 31) >> 32).astype(U32)),
    "shf.r.wrap": ("ttu", lambda low, high, amount: (pack([low, high]) >> (amount & 31)).astype(U32)),
    "bfe": ("tuu", _extract_field),
    "bfi": ("ttuu", _insert_field),
    "prmt": ("ttt", _permute),
    "popc": ("t", lambda a: np.bitwise_count(a).astype(U32)),
    "clz": ("t", _leading_zeros),
}


@instruction(rf"({'|'.join(_OPERATIONS)})\.({INTEGER}|pred)")
def arithmetic(operands, name, type_name):
    (kinds, function), dtype = _OPERATIONS[name], TYPES[type_name]
    dtypes = [{"t": dtype, "u": U32}.get(kind, f"{dtype.kind}{2 * dtype.itemsize}") for kind in kinds]
    return computing(function, operands, *map(np.dtype, dtypes))


@instruction(r"(add|sub|min|max)\.([us]16)x2")
def paired_arithmetic(operands, name, type_name):
    def function(*pairs):
        return _OPERATIONS[name][1](*(unpack(pair, TYPES[type_name]) for pair in pairs)).view(U32)[..., 0]

    return computing(function, operands, U32, U32)


@instruction(r"(add|sub|mad)(c?)(\.lo|\.hi)?(\.cc)?\.([us](?:32|64))")
def with_carry(operands, name, takes_carry, half, gives_carry, type_name):
    dtype = TYPES[type_name]

    def step(machine, mask):
        *factors, b = (machine.get(each, dtype) for each in operands[1:])
        a = _OPERATIONS[f"mul{half}"][1](*factors) if name == "mad" else factors[0]
        a, b = a.view(WORDS[a.itemsize]), b.view(WORDS[b.itemsize])
        carry = machine.registers[_CARRY] if takes_carry else False
        result = a - b - carry if name == "sub" else a + b + carry
        machine.set(operands[0], result, mask)
        if gives_carry:  # No branch comes between it and its use, so it needs no mask.
            machine.registers[_CARRY] = np.where(result == a, carry, result > a if name == "sub" else result < a)

    return step


@instruction(rf"selp\.({INTEGER}|{FLOAT})")
def select(operands, type_name):
    dtype = WORDS[TYPES[type_name].itemsize]
    return computing(lambda a, b, condition: np.where(condition, a, b), operands, dtype, dtype, PRED)


@instruction(rf"cvt\.({INTEGER})\.({INTEGER})")
def resize(operands, result, source):
    return computing(lambda value: value.astype(TYPES[result]), operands, TYPES[source])
