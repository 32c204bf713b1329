"""Elementwise ops: stable forms of the functions that overflow or cancel, and exact integer arithmetic."""

import functools

import numpy as np
from onnx import helper

from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule

MAX_UNROLLED_POWER = 16


@rule("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(build: Builder, node: Node) -> None:
    raise NotImplementedError("its result is random")


@rule("Cast")
def cast(build: Builder, node: Node) -> Value:
    x, dtype = node.inputs[0], helper.tensor_dtype_to_np_dtype(node.get("to"))
    if dtype == x.dtype:
        return x
    if dtype == np.bool_:
        return build.Not(build.Equal(x, 0))
    # IREE's CastLike takes every type, and its Cast does not.
    options = {name: value for name, value in node.attributes.items() if name != "to"}
    return build.emit(Node("CastLike", [x, build.constant(np.zeros((), dtype))], options))[0]


@rule("CastLike")
def cast_like(build: Builder, node: Node) -> Value:
    x, like = node.inputs
    return build.Cast(x, to=helper.np_dtype_to_tensor_dtype(like.dtype), **node.attributes)


def log1p(build: Builder, x: Value) -> Value:
    # Kahan's way: the quotient undoes the rounding of 1 + x.
    rounded = build.Add(x, 1)
    corrected = build.Mul(build.Log(rounded), build.Div(x, build.Sub(rounded, 1)))
    return build.Where(build.Or(build.Equal(rounded, 1), build.Equal(x, np.inf)), x, corrected)


def expm1(build: Builder, x: Value) -> Value:
    rounded = build.Exp(x)
    plain = build.Sub(rounded, 1)
    near_zero = build.Where(build.Equal(rounded, 1), x, build.Mul(plain, build.Div(x, build.Log(rounded))))
    return build.Where(build.Less(build.Abs(x), 1), near_zero, plain)


def softplus(build: Builder, x: Value) -> Value:
    return build.Add(build.Relu(x), log1p(build, build.Exp(build.Neg(build.Abs(x)))))


STABLE_FORMS = {"Expm1": expm1, "Log1p": log1p, "Softplus": softplus}


@rule(*STABLE_FORMS)
def stable_form(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    return build.cast(STABLE_FORMS[node.op_type](build, build.widen(x)), x.dtype)


@rule("Tanh")
def tanh(build: Builder, node: Node) -> Value | None:
    x = node.inputs[0]
    if x.dtype != np.float64:  # IREE's CPU target lacks only this one.
        return None
    grown = expm1(build, build.Mul(build.Clip(x, -40, 40), 2))
    return build.Div(grown, build.Add(grown, 2))


@rule("Pow")
def power(build: Builder, node: Node) -> Value | None:
    x, y = node.inputs
    if y.array is not None and y.size == 1 and y.rank <= x.rank:
        exponent = float(y.array.item())
        if exponent.is_integer() and 1 <= exponent <= MAX_UNROLLED_POWER:
            return _multiply_out(build, x, int(exponent))
    if not is_float(x.dtype) and not is_float(y.dtype):
        return _integer_power(build, x, build.cast(y, x.dtype))
    if x.dtype != y.dtype:
        base = build.widen(x) if is_float(x.dtype) else build.cast(x, np.float64)
        return build.cast(build.Pow(base, build.cast(y, base.dtype)), x.dtype)
    return None


def _multiply_out(build: Builder, x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _multiply_out(build, x, exponent // 2)
    square = build.Mul(root, root)
    return build.Mul(square, x) if exponent % 2 else square


def _integer_power(build: Builder, x: Value, exponent: Value) -> Value:
    """By squaring. Past an exponent of 63, only the bases -1, 0 and 1 do not overflow."""
    small = build.Where(build.Greater(exponent, 63), build.Add(build.BitwiseAnd(exponent, 1), 62), build.Abs(exponent))
    result, square = build.constant(1, x.dtype), x
    for bit in range(6):
        result = build.Where(build.Equal(build.BitwiseAnd(small, 1 << bit), 0), result, build.Mul(result, square))
        square = build.Mul(square, square)
    return build.Where(build.And(build.Less(exponent, 0), build.Greater(build.Abs(x), 1)), 0, result)


@rule("Mod")
def mod(build: Builder, node: Node) -> Value | None:
    x, y = node.inputs
    if x.dtype == np.float64 and (x.array is None or y.array is None):
        raise NotImplementedError("IREE has no remainder of float64")
    if is_float(x.dtype):  # IREE's form for fmod=1 goes through a rounded quotient. This one is exact.
        size = build.emit(Node("Mod", [build.Abs(x), build.Abs(y)], {"fmod": 0}))[0]
        remainder = build.Where(build.Less(x, 0), build.Neg(size), size)
    else:
        remainder = build.Sub(x, build.Mul(build.Div(x, y), y))
    if node.get("fmod") or x.dtype.kind == "u":
        return remainder
    other_sign = build.Xor(build.Less(remainder, 0), build.Less(y, 0))
    return build.Where(build.And(other_sign, build.Not(build.Equal(remainder, 0))), build.Add(remainder, y), remainder)


@rule("Sum", "Mean")
def sum_or_mean(build: Builder, node: Node) -> Value:
    total = functools.reduce(build.Add, node.inputs)
    return total if node.op_type == "Sum" else build.Div(total, len(node.inputs))


@rule("Equal")
def equal(build: Builder, node: Node) -> Value | None:
    """IREE takes a value to equal itself, which a NaN does not."""
    x, y = node.inputs
    if not is_float(x.dtype) or x.array is not None or y.array is not None:
        return None
    return build.And(build.emit(node)[0], build.Not(build.IsNaN(x)))


@rule("IsInf")
def is_inf(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    positive = build.And(build.Equal(x, np.inf), bool(node.get("detect_positive", 1)))
    negative = build.And(build.Equal(x, -np.inf), bool(node.get("detect_negative", 1)))
    return build.Or(positive, negative)


@rule("Reciprocal")
def reciprocal(build: Builder, node: Node) -> Value:
    return build.Div(1, node.inputs[0])  # IREE's own form aborts the run on a zero.


@rule("BitShift")
def bit_shift(build: Builder, node: Node) -> Value | None:
    x, distance = node.inputs
    if x.dtype.kind == "u":
        return None
    bits = 8 * x.dtype.itemsize
    in_range = build.Equal(build.Clip(distance, 0, bits - 1), distance)
    shifted = build.emit(Node("BitShift", [x, build.Where(in_range, distance, bits - 1)], node.attributes))[0]
    return build.Where(in_range, shifted, 0) if node.get("direction") == "LEFT" else shifted


@rule("BitCast")
def bit_cast(build: Builder, node: Node) -> Value:
    x, dtype = node.inputs[0], helper.tensor_dtype_to_np_dtype(node.get("to"))
    if x.array is not None:
        return build.constant(x.array.view(dtype))
    if x.dtype != dtype and (is_float(x.dtype) or is_float(dtype)):
        raise NotImplementedError("only integers can be reinterpreted")
    return build.cast(x, dtype)


@rule("Max", "Min")
def extreme(build: Builder, node: Node) -> Value:
    """IREE's form keeps a NaN only from its second operand."""

    def pair(a: Value, b: Value) -> Value:
        a, b = (b, a) if b.array is not None else (a, b)
        y = build.emit(Node(node.op_type, [a, b]))[0]
        may_be_nan = is_float(a.dtype) and (a.array is None or np.isnan(a.array).any())
        return build.Where(build.IsNaN(a), a, y) if may_be_nan else y

    return functools.reduce(pair, node.inputs)


@rule("HardSigmoid")
def hard_sigmoid(build: Builder, node: Node) -> Value:
    return build.Clip(build.Add(build.Mul(node.inputs[0], node.get("alpha", 0.2)), node.get("beta", 0.5)), 0, 1)


@rule("Clip")
def clip(build: Builder, node: Node) -> Value:
    y = build.Max(node.inputs[0], node.input(1)) if node.input(1) else node.inputs[0]
    return build.Min(y, node.input(2)) if node.input(2) else y


@rule("LeakyRelu")
def leaky_relu(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    return build.Where(build.Less(x, 0), build.Mul(x, node.get("alpha", 0.01)), x)


@rule("Sign")
def sign(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    y = build.Where(build.Greater(x, 0), 1, x)  # Zero and NaN stay as they are.
    return y if x.dtype.kind == "u" else build.Where(build.Less(x, 0), -1, y)
