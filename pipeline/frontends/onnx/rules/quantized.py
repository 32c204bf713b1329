"""Quantization to and from 8- and 16-bit integers, and the products of quantized tensors."""

import numpy as np
from onnx import TensorProto, helper

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule
from korch.pipeline.frontends.onnx.rules.windows import conv_as_matmul


def _spread(build: Builder, parameter: Value, like: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, of a tensor, of an axis or of blocks along one, shaped to broadcast."""
    if parameter.size == 1:
        return build.reshape(parameter, [])
    if block_size:
        return build.Gather(parameter, np.arange(like.shape[axis]) // block_size, axis=axis)
    return build.reshape(parameter, [-1] + [1] * (like.rank - 1 - axis % like.rank))


def _parameters(build: Builder, node: Node) -> list[Value]:
    x, scale, zero = node.inputs[0], node.inputs[1], node.input(2) or build.constant(0, np.int32)
    return [_spread(build, value, x, node.get("axis", 1), node.get("block_size", 0)) for value in (scale, zero)]


def _saturate(build: Builder, x: Value, zero: Value, dtype: np.dtype) -> Value:
    if dtype.kind not in "iu":
        raise NotImplementedError(f"{dtype.name} is not supported")
    shifted = build.Add(build.Round(build.widen(x)), build.widen(zero))
    return build.cast(build.Clip(shifted, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@rule("QuantizeLinear")
def quantize(build: Builder, node: Node) -> Value:
    scale, zero = _parameters(build, node)
    dtype = (
        zero.dtype if node.input(2) else helper.tensor_dtype_to_np_dtype(node.get("output_dtype") or TensorProto.UINT8)
    )
    scale = build.Cast(scale, to=node.get("precision")) if node.get("precision") else scale
    return _saturate(build, build.Div(build.CastLike(node.inputs[0], scale), scale), zero, dtype)


@rule("DequantizeLinear")
def dequantize(build: Builder, node: Node) -> Value:
    scale, zero = _parameters(build, node)
    y = build.Mul(build.Sub(build.widen(node.inputs[0]), build.widen(zero)), build.widen(scale))
    return build.Cast(y, to=node.get("output_dtype")) if node.get("output_dtype") else build.cast(y, scale.dtype)


def _centered(build: Builder, x: Value, zero: Value | None, axis: int) -> Value:
    x = build.cast(x, np.int32)
    if zero is None:
        return x
    return build.Sub(x, build.cast(zero if zero.rank > 1 else _spread(build, zero, x, axis), np.int32))


@rule("MatMulInteger")
def integer_matmul(build: Builder, node: Node) -> Value:
    a, b = node.inputs[:2]
    return build.MatMul(_centered(build, a, node.input(2), -2), _centered(build, b, node.input(3), -1))


@rule("ConvInteger")
def integer_conv(build: Builder, node: Node) -> Value:
    x, weights = _centered(build, node.inputs[0], node.input(2), 1), _centered(build, node.inputs[1], node.input(3), 0)
    return conv_as_matmul(build, node, x, weights)


@rule("QLinearMatMul")
def quantized_matmul(build: Builder, node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    product = build.widen(build.MatMulInteger(a, b, a_zero, b_zero))
    a_scale = a_scale if a_scale.rank > 1 else _spread(build, a_scale, a, -2)
    factor = build.Div(build.Mul(build.widen(a_scale), build.widen(b_scale)), build.widen(scale))
    return _saturate(build, build.Mul(product, factor), zero, zero.dtype)


@rule("QLinearConv")
def quantized_conv(build: Builder, node: Node) -> Value:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero = node.inputs[:8]
    y = build.ConvInteger(x, weights, x_zero, weight_zero, **node.attributes)
    if node.input(8):
        y = build.Add(y, _spread(build, node.inputs[8], y, 1))
    factor = _spread(build, build.Div(build.Mul(x_scale, weight_scale), scale), y, 1)
    return _saturate(build, build.Mul(build.widen(y), factor), zero, zero.dtype)
