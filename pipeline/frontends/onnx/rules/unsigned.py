"""Unsigned arithmetic in terms of signed ops, because IREE's importer loses the sign on many paths.

An unsigned tensor reaches IREE as the signed tensor with the same bits.
"""

import numpy as np

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value

# These give the same bits whether their operands are signed or not.
SIGN_BLIND = frozenset(
    {"Add", "Sub", "Mul", "MatMul", "ReduceSum", "ReduceProd", "Equal", "Where"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"}
    | {"Concat", "Expand", "Gather", "Pad", "Reshape", "ScatterElements", "Slice", "Transpose"}
)
# These depend only on the order of their operands.
ORDERING = frozenset({"Greater", "Less", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"})
ARITHMETIC = frozenset({"Abs", "BitShift", "Div"})
TOP_BIT = np.iinfo(np.int64).min


def as_signed(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


def remove_unsigned(build: Builder, node: Node, result: Value) -> list[Value] | None:
    """`node` in ops that do not look at signs, or None if it is one already."""
    x = next((value for value in node.inputs if value and value.dtype.kind == "u"), None)
    if node.op_type == "CastLike":
        y = _cast(build, node.inputs[0], result.dtype)
        return [y] if y else None
    if x is None or node.op_type in SIGN_BLIND:
        return None
    if node.op_type not in ORDERING | ARITHMETIC:
        raise NotImplementedError(f"{node.op_type} of {x.dtype.name} is not supported")
    if x.dtype == np.uint64 and node.op_type in ARITHMETIC:
        return [_full_width(build, node)]
    # Narrow types fit in a wider signed one. Flipping the top bit of the widest keeps its order.
    wide = np.int32 if x.dtype.itemsize < 4 else np.int64

    def flip(value: Value) -> Value:
        return build.BitwiseXor(value, TOP_BIT) if x.dtype == np.uint64 else value

    inputs = [flip(build.cast(value, wide)) if value and value.dtype == x.dtype else value for value in node.inputs]
    first, *rest = build.apply(Node(node.op_type, inputs, node.attributes, node.output_count))
    return [build.cast(flip(first), x.dtype) if result.dtype == x.dtype else first, *rest]


def _cast(build: Builder, x: Value, dtype: np.dtype) -> Value | None:
    if x.dtype.kind == "u" and dtype.kind in "iu":
        if dtype.itemsize <= x.dtype.itemsize:
            return None
        return build.BitwiseAnd(build.cast(build.cast(x, as_signed(x.dtype)), dtype), np.iinfo(x.dtype).max)
    if x.dtype == np.uint64:
        # Halving with a sticky low bit rounds as the whole number does.
        half = build.cast(build.BitwiseOr(_halve(build, x), build.BitwiseAnd(x, 1)), np.int64)
        signed = build.cast(x, np.int64)
        return build.Where(build.Less(signed, 0), build.Mul(build.cast(half, dtype), 2), build.cast(signed, dtype))
    if x.dtype.kind == "u":
        return build.cast(build.cast(x, np.int32 if x.dtype.itemsize < 4 else np.int64), dtype)
    if dtype.kind != "u" or x.dtype.kind in "ib":
        return None
    if dtype == np.uint64:
        x = build.widen(x)
        x = build.Where(build.Less(x, 2.0**63), x, build.Sub(x, 2.0**64))
    return build.cast(build.cast(x, np.int32 if dtype.itemsize < 4 else np.int64), dtype)


def _halve(build: Builder, x: Value) -> Value:
    shifted = build.BitShift(build.cast(x, np.int64), 1, direction="RIGHT")
    return build.cast(build.BitwiseAnd(shifted, ~TOP_BIT), np.uint64)


def _full_width(build: Builder, node: Node) -> Value:
    x, y = node.inputs[0], node.input(1)
    match node.op_type:
        case "Abs":
            return x
        case "BitShift" if node.get("direction") == "LEFT":
            return build.cast(
                build.BitShift(build.cast(x, np.int64), build.cast(y, np.int64), direction="LEFT"), x.dtype
            )
        case "BitShift":
            half, rest = build.cast(_halve(build, x), np.int64), build.cast(build.Sub(y, 1), np.int64)
            return build.Where(build.Equal(y, 0), x, build.cast(build.BitShift(half, rest, direction="RIGHT"), x.dtype))
        case _:  # Dividing half of x gives the quotient to within one.
            divisor = build.cast(y, np.int64)
            half = build.Where(build.Less(divisor, 0), 0, build.Div(build.cast(_halve(build, x), np.int64), divisor))
            estimate = build.Mul(build.cast(half, x.dtype), 2)
            return build.Add(
                estimate, build.cast(build.GreaterOrEqual(build.Sub(x, build.Mul(estimate, y)), y), x.dtype)
            )
