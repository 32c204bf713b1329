"""Hands a specialized graph to IREE's importer, and gives back linalg with the weights attached."""

import bisect
from collections.abc import Sequence

import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import helper, numpy_helper

from korch.dialects.errors import KorchError
from korch.pipeline.compiler import CompileError
from korch.pipeline.frontends.elements import ELEMENT_TYPES
from korch.pipeline.frontends.lowering import attach_constants, is_weight, lower_to_linalg
from korch.pipeline.frontends.messages import brief
from korch.pipeline.frontends.onnx.graph import Step, Value
from korch.pipeline.frontends.onnx.rules.unsigned import as_signed
from korch.pipeline.frontends.onnx.specialize import describe, label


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
    # Weights bypass the importer as extra arguments, so it never copies them.
    weights = {value: array for value, array in constants.items() if is_weight(array)}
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
        raise CompileError(brief(error)) from error
    module = lower_to_linalg(module)
    attach_constants(module, list(weights.values()))
    return module


class _SignedAndDense(onnx_importer.ContextCache):
    """Gives every integer a signed type, and makes constants dense attributes, which IREE can read and fold."""

    def tensor_element_type(self, elem_type: int) -> ir.Type:
        signed = as_signed(helper.tensor_dtype_to_np_dtype(elem_type))
        return super().tensor_element_type(helper.np_dtype_to_tensor_dtype(signed))

    def tensor_proto_to_attr(self, tp: onnx.TensorProto) -> ir.Attribute:
        array = numpy_helper.to_array(tp)
        bits = array if array.dtype == np.bool_ else array.view(f"u{array.itemsize}")
        return ir.DenseElementsAttr.get(bits, type=self.tensor_element_type(tp.data_type), shape=array.shape)
