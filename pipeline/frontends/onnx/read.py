"""Reads an ONNX model into a small graph and a table of weights, with pinned inputs and a recent opset."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from korch.dialects.errors import KorchError
from korch.dialects.tensor import Keep
from korch.pipeline.frontends.arrays import check_size, given_shapes, pin
from korch.pipeline.frontends.files import check_readable
from korch.pipeline.frontends.messages import brief
from korch.pipeline.frontends.model import DYNAMIC, Arrays, Shapes, TensorSpec
from korch.pipeline.frontends.onnx.graph import MAX_NODES, OLDEST_OPSET

# Smaller initializers stay in the graph, where ONNX's opset converter reads shapes and axes from them.
MIN_WEIGHT_ELEMENTS = 1024


def parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise KorchError(f"{path} is cut off, or is not an ONNX model") from error


def split_weights(
    model: onnx.ModelProto, path: Path | None, keep: Keep | None
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of `model` whose large initializers are inputs, and their values.

    ONNX's tools copy a model several times, and cannot take one over 2 GB.
    """
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise KorchError(f"{path or 'the model'} has no outputs or no opset: it is cut off, or is not an ONNX model")
    if len(graph.node) > MAX_NODES:
        raise KorchError(f"the model has {len(graph.node):,} nodes, over the limit of {MAX_NODES:,}")
    if graph.sparse_initializer:
        raise KorchError(f"sparse initializer {graph.sparse_initializer[0].values.name!r} is not supported")
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) >= MIN_WEIGHT_ELEMENTS]
    weights = {}
    for tensor in large:
        array = _read_tensor(tensor, path)
        weights[tensor.name] = keep(array) if keep and tensor.HasField("raw_data") and array.dtype != object else array
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    inputs += [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    # Declared shapes are dropped: exporters leave stale ones, and pinning gives better ones.
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.output]
    small = [tensor for tensor in graph.initializer if tensor.name not in weights]
    skeleton = helper.make_model(
        helper.make_graph(graph.node, "main", inputs, outputs, small),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    for tensor in _tensors(skeleton):
        tensor.CopyFrom(numpy_helper.from_array(_read_tensor(tensor, path), tensor.name))
    return skeleton, weights


def _tensors(owner: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    if isinstance(owner, onnx.ModelProto):
        for part in (owner.graph, *owner.functions):
            yield from _tensors(part)
        return
    yield from getattr(owner, "initializer", ())
    for node in owner.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


def _read_tensor(tensor: onnx.TensorProto, path: Path | None) -> np.ndarray:
    check_size(f"tensor {tensor.name!r}", tensor.dims)
    try:
        if not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        data = _map_external_data(tensor, path)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if data.size == math.prod(tensor.dims) * dtype.itemsize:
            return data.view(dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)
    except (ValueError, TypeError, KeyError) as error:
        raise KorchError(f"the data of tensor {tensor.name!r} is cut off or damaged: {brief(error)}") from error


def _map_external_data(tensor: onnx.TensorProto, path: Path | None) -> np.ndarray:
    if path is None:
        raise KorchError(f"tensor {tensor.name!r} is stored in another file: pass the model's path instead")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries["location"]
    file = (path.parent / location).resolve()
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not (file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent):
        raise KorchError(f"tensor {tensor.name!r} is stored in {location!r}, outside the model's folder")
    check_readable(file)
    length = int(entries["length"]) if "length" in entries else None
    return np.asarray(np.memmap(file, np.uint8, "r", int(entries.get("offset", 0)), length))


def pin_inputs(skeleton: onnx.ModelProto, weights: Arrays, shapes: Shapes, arrays: Arrays) -> tuple[TensorSpec, ...]:
    """Give every input of `skeleton` a static shape. Pinning a named size once pins it for all inputs."""
    values = [value for value in skeleton.graph.input if value.name not in weights]
    given = given_shapes([value.name for value in values], shapes, arrays)
    named_sizes: dict[str, int] = {}
    for value in values:
        for dim, size in zip(value.type.tensor_type.shape.dim, given.get(value.name, ())):
            if dim.dim_param.isidentifier():
                named_sizes.setdefault(dim.dim_param, size)
    specs = tuple(_input_spec(value, given.get(value.name), named_sizes) for value in values)
    unpinned = [(value, spec) for value, spec in zip(values, specs) if DYNAMIC in spec.shape]
    if unpinned:
        raise KorchError(_describe_unpinned(unpinned))
    for value, spec in zip(values, specs):
        check_size(f"input {spec.name!r}", spec.shape)
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, spec.shape))
    return specs


def _input_spec(value: onnx.ValueInfoProto, given: tuple[int, ...] | None, named_sizes: dict[str, int]) -> TensorSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise KorchError(f"input {value.name!r} is not a tensor: sequences, maps and optionals are not supported")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if not tensor.HasField("shape"):
        return TensorSpec(value.name, (DYNAMIC,) if given is None else given, dtype)
    dims = tensor.shape.dim
    declared = tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else DYNAMIC for dim in dims)
    if given is None:
        given = tuple(named_sizes.get(dim.dim_param, size) for dim, size in zip(dims, declared))
    return pin(TensorSpec(value.name, declared, dtype), given)


def _describe_unpinned(unpinned: list[tuple[onnx.ValueInfoProto, TensorSpec]]) -> str:
    lines, flags = ["the model has dimensions that are not pinned:"], []
    for value, spec in unpinned:
        labels = [dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim] or ["any shape"]
        sizes = [label if size == DYNAMIC else str(size) for label, size in zip(labels, spec.shape)]
        lines.append(f"  {spec.name}: {' x '.join(sizes)}")
        example = [size if size != DYNAMIC else 128 if axis else 1 for axis, size in enumerate(spec.shape)]
        flags.append("--shape " + shlex.quote(f"{spec.name}={'x'.join(map(str, example))}"))
    return "\n".join([*lines, f"Pin them with your sizes, as in: {' '.join(flags)}"])


def default_opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OLDEST_OPSET)


def upgrade(skeleton: onnx.ModelProto) -> onnx.ModelProto:
    """`skeleton` with its own functions inlined, at an opset that the rules are written for."""
    opset = default_opset(skeleton)
    if opset < 9 and any(node.op_type == "Scan" for node in skeleton.graph.node):
        raise KorchError("cannot import Scan of opset 8: ONNX's converter loses its batch axis")
    try:
        if skeleton.functions:
            skeleton = onnx.inliner.inline_local_functions(skeleton)
        if opset < OLDEST_OPSET:
            # The converter refuses the first of these modes of Resize, and rounds the wrong way in the second.
            _rename_resize_mode(skeleton, "tf_half_pixel_for_nn", "tf_half_pixel_for_nn (opset 11)")
            skeleton = onnx.version_converter.convert_version(skeleton, OLDEST_OPSET)
            if opset <= 10:
                _rename_resize_mode(skeleton, "floor", "opset 10")
    except Exception as error:  # ONNX's C++ tools raise half a dozen unrelated types.
        raise KorchError(f"cannot upgrade the model from opset {opset}: {brief(error)}") from error
    return skeleton


def _rename_resize_mode(model: onnx.ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Resize" and attribute.s == old.encode():
                attribute.s = new.encode()
