"""Walks an ONNX graph once, with pinned inputs: infers shapes, folds constants, applies rules, expands functions."""

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.arrays import check_size
from korch.pipeline.frontends.elements import ELEMENT_TYPES
from korch.pipeline.frontends.messages import brief
from korch.pipeline.frontends.onnx.graph import MAX_NODES, RULES, Builder, Node, Step, Value
from korch.pipeline.frontends.onnx.rules.unsigned import remove_unsigned  # The package also fills RULES.

# Enough for shape arithmetic, masks and position tables. Work on weights is folded later, by fission.
MAX_FOLDED_ELEMENTS = 1 << 16
# Shape inference reads the contents of shapes, axes and split sizes, which are never longer than this.
MAX_SHAPE_ELEMENTS = 1024

# ONNX defines these as functions too, but IREE's own forms are simpler or more accurate.
KEPT_WHOLE = frozenset({"Gelu", "Relu", "Softmax"})

NODE_FAULTS = (
    NotImplementedError,
    ValueError,
    TypeError,
    IndexError,
    KeyError,
    AttributeError,
    ZeroDivisionError,
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)

Scope = MutableMapping[str, Any]


def describe(node: onnx.NodeProto) -> str:
    domain = f"{node.domain}." if node.domain else ""
    return f"{domain}{node.op_type} (node {label(node)!r})"


def label(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), node.op_type)


class Specializer(Builder):
    """Turns ONNX nodes into `steps`: static nodes, without control flow or sequences, that IREE imports rightly."""

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self.steps: list[Step] = []
        self._scope: Scope = {}
        self._origin = onnx.NodeProto()
        self._applied_count = 0

    def run(self, graph: onnx.GraphProto, arguments: Sequence[Value]) -> list[Any]:
        self._scope = self._bind(graph, arguments)
        for node in graph.node:
            self._origin = node
            try:
                self._visit([node], self._scope, {})
            except NODE_FAULTS as error:
                raise KorchError(f"cannot import {describe(node)}: {brief(error)}") from error
        for output in graph.output:
            if output.name not in self._scope:
                raise KorchError(f"no node computes output {output.name!r}")
        return [self._scope[output.name] for output in graph.output]

    def inline(self, graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
        scope = ChainMap(self._bind(graph, arguments), self._scope)
        self._visit(graph.node, scope, {})
        return [scope[output.name] for output in graph.output]

    def _bind(self, graph: onnx.GraphProto, arguments: Sequence[Any]) -> dict[str, Any]:
        constants = {tensor.name: self.constant(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        return constants | {value.name: argument for value, argument in zip(graph.input, arguments)}

    def _visit(self, protos: Iterable[onnx.NodeProto], scope: Scope, caller_attributes: dict[str, Any]) -> None:
        outer, self._scope = self._scope, scope
        for proto in protos:
            for name in proto.input:
                if name and name not in scope:
                    raise ValueError(f"no earlier node computes its input {name!r}")
            inputs = [scope[name] if name else None for name in proto.input]
            used = max((index + 1 for index, name in enumerate(proto.output) if name), default=1)
            node = Node(proto.op_type, inputs, _attributes(proto, caller_attributes), used)
            scope.update(zip(proto.output, self._apply_in_domain(node, proto.domain)))
        self._scope = outer

    def _apply_in_domain(self, node: Node, domain: str) -> list[Any]:
        if domain in ("", "ai.onnx"):
            if onnx.defs.has(node.op_type, self.opset):
                return self.apply(node)
        elif onnx.defs.has(node.op_type, domain):
            schema = onnx.defs.get_schema(node.op_type, domain)
            if _is_function(schema):
                return self._expand(node, schema)
        raise NotImplementedError(f"{node.op_type} is not in ONNX's standard opset {self.opset}")

    def apply(self, node: Node) -> list[Any]:
        self._applied_count += 1
        if self._applied_count > 5 * MAX_NODES or len(self.steps) > MAX_NODES:
            raise NotImplementedError(f"the graph grows past the limit of {MAX_NODES:,} nodes")
        # Rules come before folding, so that a constant gets the same answer as a run-time value.
        results = RULES[node.op_type](self, node) if node.op_type in RULES else None
        if results is not None:
            return [results] if isinstance(results, Value) else list(results)
        schema = self._schema(node)
        if _is_function(schema) and node.op_type not in KEPT_WHOLE:
            return self._expand(node, schema)
        return self.emit(node)

    def emit(self, node: Node) -> list[Value]:
        if any(isinstance(value, list) for value in node.inputs):
            raise NotImplementedError(f"{node.op_type} of a sequence is not supported")
        schema = self._schema(node)
        proto = node.proto([self.new_name() for _ in range(node.output_count)], schema)
        inputs = [value for value in node.inputs if value]
        outputs = self._infer(proto, schema, inputs)
        if outputs and all(value.size == 0 for value in outputs):
            return [self.constant(np.empty(value.shape, value.dtype)) for value in outputs]
        known = all(value.array is not None for value in inputs)
        small = all(value.size <= MAX_FOLDED_ELEMENTS for value in (*inputs, *outputs))
        # Weights in 4-bit and 8-bit float types get no further than here.
        if known and (small or any(value.dtype not in ELEMENT_TYPES for value in inputs)):
            return self._fold(proto, inputs)
        if not outputs:
            raise NotImplementedError(f"the shape of {node.op_type}'s result depends on run-time values")
        signed = remove_unsigned(self, node, outputs[0])
        if signed is not None:
            return signed
        self.steps.append(Step(node, proto, outputs, self._origin))
        return outputs

    def _schema(self, node: Node) -> onnx.defs.OpSchema:
        # Rules shift signed integers, which only the newest opsets allow.
        return (
            onnx.defs.get_schema("BitShift")
            if node.op_type == "BitShift"
            else onnx.defs.get_schema(node.op_type, self.opset)
        )

    def _infer(self, proto: onnx.NodeProto, schema: onnx.defs.OpSchema, inputs: list[Value]) -> list[Value]:
        """The results of a node, or none if some shape is not static."""
        types = {value.name: value.info().type for value in inputs}
        contents = {
            value.name: numpy_helper.from_array(value.array)
            for value in inputs
            if value.array is not None and value.size <= MAX_SHAPE_ELEMENTS
        }
        opsets = [helper.make_opsetid("", self.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, contents, opset_imports=opsets)
        outputs = []
        for name in proto.output:
            tensor = inferred.get(name, onnx.TypeProto()).tensor_type
            if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                return []
            shape = tuple(dim.dim_value for dim in tensor.shape.dim)
            if min(shape, default=0) < 0:
                raise ValueError(f"its result would have the shape {shape}")
            check_size(f"the result of {describe(self._origin)}", shape)
            outputs.append(Value(name, shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type)))
        return outputs

    def _fold(self, proto: onnx.NodeProto, inputs: list[Value]) -> list[Value]:
        graph = helper.make_graph([proto], "fold", [], [onnx.ValueInfoProto(name=name) for name in proto.output])
        with np.errstate(all="ignore"):
            arrays = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, {x.name: x.array for x in inputs})
        return [self.constant(array) for array in arrays]

    def _expand(self, node: Node, schema: Any) -> list[Any]:
        """Replace an op by the function that ONNX defines it as."""
        if schema.has_context_dependent_function:
            version = max(v for v in schema.context_dependent_function_opset_versions if v <= self.opset)
            call = node.proto([f"result{index}" for index in range(node.output_count)], schema)
            types = [_type_of(value).SerializeToString() for value in node.inputs[: len(call.input)]]
            body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        else:
            body = schema.get_function_with_opset_version(self.opset)
        if not body:
            raise NotImplementedError(f"ONNX does not define {node.op_type} for these operands")
        function = onnx.FunctionProto.FromString(body)
        defaults = {
            name: _attribute(attribute.default_value)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        scope = {name: node.input(index) for index, name in enumerate(function.input)}
        self._visit(function.node, scope, defaults | node.attributes)
        return [scope.get(name) for name in function.output]


def _is_function(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def _type_of(value: Value | list[Value] | None) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    return value.info().type if value else onnx.TypeProto()


def _attributes(proto: onnx.NodeProto, caller: dict[str, Any]) -> dict[str, Any]:
    return {
        attribute.name: caller[attribute.ref_attr_name] if attribute.ref_attr_name else _attribute(attribute)
        for attribute in proto.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in caller
    }


def _attribute(attribute: onnx.AttributeProto) -> Any:
    content = helper.get_attribute_value(attribute)
    if isinstance(content, onnx.TensorProto):
        return numpy_helper.to_array(content)
    return content.decode() if isinstance(content, bytes) else content
