"""Hands a specialized graph to IREE's importer, and gives back linalg with the weights attached."""

import bisect
from collections.abc import Sequence

import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import helper, numpy_helper

from korch.dialects.constants import resource_attribute
from korch.dialects.errors import KorchError
from korch.pipeline.compiler import CompileError
from korch.pipeline.frontends.elements import ELEMENT_TYPES
from korch.pipeline.frontends.lowering import entry_function, lower_to_linalg, update_signature
from korch.pipeline.frontends.onnx.graph import Step, Value
from korch.pipeline.frontends.onnx.rules.unsigned import as_signed
from korch.pipeline.frontends.onnx.specialize import describe, label

# Larger constants bypass the importer as extra arguments, so it never copies them.
MAX_INLINE_ELEMENTS = 1024


def live_steps(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    needed, live = set(outputs), []
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            needed.update(step.node.inputs)
            live.append(step)
    return live[::-1]


def to_linalg(steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value], opset: int) -> ir.Module:
    for step in steps:
        for value in filter(None, (*step.node.inputs, *step.outputs)):
            if value.dtype not in ELEMENT_TYPES:
                raise KorchError(f"cannot import {describe(step.origin)}: {_type_name(value)} is not supported")
    for value in (*inputs, *outputs):
        if value.dtype not in ELEMENT_TYPES:
            raise KorchError(f"inputs and outputs of type {_type_name(value)} are not supported")
    try:
        return _import(steps, inputs, outputs, opset)
    except CompileError as error:
        culprit = _first_failing(steps, opset)
        if culprit is None:
            raise
        reason = f"IREE cannot lower this {culprit.node.op_type}" if "failed to legalize" in str(error) else error
        raise KorchError(f"cannot import {describe(culprit.origin)}: {reason}") from error


def _type_name(value: Value) -> str:
    return onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(value.dtype)).lower()


def _first_failing(steps: Sequence[Step], opset: int) -> Step | None:
    """Find the step that IREE fails on by bisection, because a crash names none."""

    def fails(count: int) -> bool:
        made = [value for step in steps[:count] for value in step.outputs]
        read = {value for step in steps[:count] for value in step.node.inputs if value and value.array is None}
        try:
            _import(steps[:count], list(read.difference(made)), made, opset)
        except CompileError:
            return True
        return False

    return steps[bisect.bisect_left(range(1, len(steps)), True, key=fails)] if steps else None


def _import(steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value], opset: int) -> ir.Module:
    read = dict.fromkeys([*(value for step in steps for value in step.node.inputs if value), *outputs])
    constants = {value: value.array for value in read if value.array is not None}
    weights = {value: array for value, array in constants.items() if _is_weight(value)}
    for step in steps:
        step.proto.name = label(step.origin)
    graph = helper.make_graph(
        [step.proto for step in steps],
        "main",
        [value.info() for value in (*inputs, *weights)],
        [value.info() for value in outputs],
        [numpy_helper.from_array(array, value.name) for value, array in constants.items() if value not in weights],
        value_info=[value.info() for step in steps for value in step.outputs],
    )
    model = onnx_importer.ModelInfo(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))
    module = model.create_module(ir.Context())
    cache = _SignedAndDense(module.context)
    try:
        onnx_importer.NodeImporter.define_function(model.main_graph, module.operation, cache).import_all()
    except onnx_importer.OnnxImportError as error:
        raise CompileError(str(error).splitlines()[0]) from error
    module = lower_to_linalg(module)
    _attach_weights(module, weights)
    return module


def _is_weight(value: Value) -> bool:
    # Indices and masks stay visible, so that later passes can find their closed forms.
    return value.size > MAX_INLINE_ELEMENTS and value.dtype not in (np.int64, np.bool_)


class _SignedAndDense(onnx_importer.ContextCache):
    """Gives every integer a signed type, and makes constants dense attributes, which IREE can read and fold."""

    def tensor_element_type(self, elem_type: int) -> ir.Type:
        signed = as_signed(helper.tensor_dtype_to_np_dtype(elem_type))
        return super().tensor_element_type(helper.np_dtype_to_tensor_dtype(signed))

    def tensor_proto_to_attr(self, tp: onnx.TensorProto) -> ir.Attribute:
        array = numpy_helper.to_array(tp)
        bits = array if array.dtype == np.bool_ else array.view(f"u{array.itemsize}")
        return ir.DenseElementsAttr.get(bits, type=self.tensor_element_type(tp.data_type), shape=array.shape)


def _attach_weights(module: ir.Module, weights: dict[Value, np.ndarray]) -> None:
    """Turn the last arguments of the function into constants that share the arrays' memory."""
    function = entry_function(module)
    block = function.regions[0].blocks[0]
    first = len(block.arguments) - len(weights)
    with module.context, ir.InsertionPoint.at_block_begin(block), function.location:
        for argument, (value, array) in zip(list(block.arguments)[first:], weights.items()):
            content = resource_attribute(array, argument.type, value.name)
            constant = ir.Operation.create("arith.constant", [argument.type], attributes={"value": content})
            argument.replace_all_uses_with(constant.result)
        for index in reversed(range(first, len(block.arguments))):
            block.erase_argument(index)
        update_signature(function, function.attributes["function_type"].value.results)
