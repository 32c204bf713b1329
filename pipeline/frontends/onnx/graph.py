"""A static ONNX graph under construction: every value has a known shape and type, and maybe known contents."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from korch.passes.rule_table import RuleTable

# Older models are converted to this opset, so rules need to know only one form of each op.
OLDEST_OPSET = 20
MAX_NODES = 200_000


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    array: np.ndarray | None = None  # The contents of a constant.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


@dataclass
class Node:
    op_type: str
    # A value; None for an optional input that is left out; or a list of values for an ONNX sequence.
    inputs: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    output_count: int = 1

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def constant(self, index: int, default: Any = None) -> Any:
        """The contents of an input that has to be known at compile time."""
        value = self.input(index)
        if value is None:
            return default
        if value.array is None:
            raise NotImplementedError(f"its input {index} must be a constant")
        return value.array

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def proto(self, outputs: Sequence[str], schema: onnx.defs.OpSchema) -> onnx.NodeProto:
        names = [value.name if value else "" for value in self.inputs]
        while names and not names[-1]:
            names.pop()
        node = helper.make_node(self.op_type, names, outputs)
        for name, content in self.attributes.items():
            if name not in schema.attributes:
                raise ValueError(f"it has no attribute {name!r}")
            if isinstance(content, np.ndarray):
                content = numpy_helper.from_array(content)
            kind: Any = schema.attributes[name].type
            node.attribute.append(helper.make_attribute(name, content, attr_type=kind.value))
        return node


@dataclass(frozen=True)
class Step:
    """A node of the finished graph."""

    node: Node
    proto: onnx.NodeProto
    outputs: list[Value]
    origin: onnx.NodeProto  # The user's node that it came from.


class Builder:
    """What a rule builds with. `build.Add(x, 1)` adds an ONNX op, which is itself folded and mended."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self._value_count = 0

    def apply(self, node: Node) -> list[Any]:
        raise NotImplementedError

    def emit(self, node: Node) -> list[Value]:
        """Add `node` as it is, for IREE to import."""
        raise NotImplementedError

    def inline(self, graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
        """Add the body of the control-flow node that is being mended."""
        raise NotImplementedError

    def new_name(self) -> str:
        self._value_count += 1
        return f"v{self._value_count}"

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(contents, dtype)
        return Value(self.new_name(), array.shape, array.dtype, array)

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        """Lists are int64 constants. Numbers take the type of the first operand that has one, conditions aside."""

        def build(*operands: Any, **attributes: Any) -> Value:
            typed = operands[1:] if op_type == "Where" else operands
            dtype = next((value.dtype for value in typed if isinstance(value, Value | np.ndarray)), None)
            inputs = [self._operand(operand, dtype) for operand in operands]
            return self.apply(Node(op_type, inputs, attributes))[0]

        return build

    def _operand(self, operand: Any, dtype: np.dtype | None) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, list | tuple):
            return self.constant(operand, np.int64)
        return self.constant(operand, None if isinstance(operand, np.ndarray) else dtype)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def widen(self, x: Value) -> Value:
        """`x` in a float type of at least 32 bits."""
        return x if x.dtype == np.float64 else self.cast(x, np.float32)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.Reshape(x, list(shape), allowzero=1)

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        return self.Slice(x, [start], [stop], [axis])

    def flip(self, x: Value, axis: int) -> Value:
        return self.Gather(x, np.arange(x.shape[axis])[::-1], axis=axis)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.Concat(*(self.Unsqueeze(part, [axis]) for part in parts), axis=axis)

    def unstack(self, x: Value, axis: int) -> list[Value]:
        return [self.Gather(x, np.array(index), axis=axis) for index in range(x.shape[axis])]


# A rule replaces an ONNX op by others. It gives the node's results, or None to leave the node as it is.
# It refuses a node by raising NotImplementedError.
Rule = Callable[[Builder, Node], Value | Sequence[Any] | None]
RULES: RuleTable[str, Rule] = RuleTable()
rule = RULES.register


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """`vector` shaped to broadcast along one axis of a tensor."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis))
