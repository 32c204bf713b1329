"""Reads a `.pt2` file as data.

`torch.export.load` unpickles parts of a file, evaluates its shape expressions and runs its guards as Python.
This reads only the graph's JSON and the raw bytes of the weights, and calls only ATen's tensor ops.
"""

import json
import math
import operator
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import serialize

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.model import DYNAMIC, TensorSpec
from korch.pipeline.frontends.pytorch.tensors import numpy_type

_SCHEMA_MAJOR = 8
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "floordiv",
    "truediv",
    "mod",
    "neg",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "and_",
    "or_",
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _OPERATORS},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("not", "int", "float", "max", "min", "ite")},
    "math.trunc": math.trunc,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda enabled, graph, *args: graph(*args),
    "torch.ops.higher_order.wrap_with_autocast": (
        lambda device, dtype, enabled, cached, graph, *args: torch.autocast(device, dtype, enabled, cached)(graph)(
            *args
        )
    ),
}
_REACH_OUTSIDE = ("from_file", "save", "_print")
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_KEYWORD = 2

Json = Mapping[str, Any]


class ArchivedProgram(torch.nn.Module):
    """Runs the file's graph on the CPU. It takes the tensors of `inputs` as keyword arguments."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            with zipfile.ZipFile(path) as archive:
                self._read(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, RuntimeError) as error:
            raise KorchError(f"{path} is not a whole .pt2 file from torch.export.save: {error}") from error

    def _read(self, archive: zipfile.ZipFile) -> None:
        root = archive.namelist()[0].partition("/")[0]
        program = json.loads(archive.read(f"{root}/models/model.json"))
        if (major := program["schema_version"]["major"]) != _SCHEMA_MAJOR:
            raise KorchError(f"the .pt2 file has format {major}, and korch reads format {_SCHEMA_MAJOR}")
        self._graph = program["graph_module"]["graph"]
        signature = program["graph_module"]["signature"]
        if any("user_output" not in spec for spec in signature["output_specs"]):
            raise KorchError("the model changes its inputs or its state in place, which is not supported")
        stored = {
            name: (f"{root}/data/{folder}/{entry['path_name']}", entry)
            for folder in ("weights", "constants")
            for name, entry in json.loads(archive.read(f"{root}/data/{folder}/model_{folder}_config.json"))[
                "config"
            ].items()
        }
        self.inputs: list[TensorSpec] = []
        self._buffer_names: dict[str, str] = {}
        for spec in signature["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind == "user_input" and "as_tensor" in fields["arg"]:
                self.inputs.append(self._input(fields["arg"]["as_tensor"]["name"]))
            elif kind in ("parameter", "buffer", "tensor_constant"):
                # Our own names, because tracing writes them into Python code.
                own_name = self._buffer_names[fields["arg"]["name"]] = f"weight{len(self._buffer_names)}"
                self.register_buffer(own_name, _read_tensor(archive, *stored[fields[f"{kind}_name"]]))
            elif kind != "constant_input":
                raise KorchError(f"the .pt2 file has an input that is no tensor ({kind}), which is not supported")

    def _input(self, name: str) -> TensorSpec:
        meta = self._graph["tensor_values"][name]
        shape = tuple(int(size.get("as_int", DYNAMIC)) for size in meta["sizes"])
        return TensorSpec(name, shape, numpy_type(_ENUMS["as_scalar_type"][meta["dtype"]]))

    def forward(self, **inputs: torch.Tensor) -> Any:
        weights = {name: getattr(self, own_name) for name, own_name in self._buffer_names.items()}
        outputs = _run(self._graph, weights | inputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _read_tensor(archive: zipfile.ZipFile, member: str, entry: Json) -> torch.Tensor:
    if entry["use_pickle"]:
        raise KorchError("the .pt2 file holds a pickled weight, which korch does not load: export plain tensors")
    meta = entry["tensor_meta"]
    dtype = _ENUMS["as_scalar_type"][meta["dtype"]]
    sizes, strides = ([each["as_int"] for each in meta[field]] for field in ("sizes", "strides"))
    data = bytearray(archive.read(member))
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _run(graph: Json, values: dict[str, Any]) -> tuple[Any, ...]:
    for node in graph["nodes"]:
        function = _function(node["target"])
        is_named = [each.get("kind") == _KEYWORD or _is_aten(node["target"]) for each in node["inputs"]]
        arguments = [(each["name"], _value(each["arg"], values)) for each in node["inputs"]]
        args = [value for (_, value), named in zip(arguments, is_named) if not named]
        result = function(*args, **{name: value for (name, value), named in zip(arguments, is_named) if named})
        outputs = node["outputs"]
        is_unpacked = len(outputs) > 1 or (isinstance(result, tuple) and not _is_aten(node["target"]))
        for output, value in zip(outputs, result if is_unpacked else [result]):
            _bind(output, value, values)
    return tuple(_value(output, values) for output in graph["outputs"])


def _is_aten(target: str) -> bool:
    return target.startswith("torch.ops.aten.")


def _function(target: str) -> Callable[..., Any]:
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    op = getattr(getattr(torch.ops.aten, name, None), overload, None) if _is_aten(target) else None
    if not isinstance(op, torch._ops.OpOverload) or name in _REACH_OUTSIDE:
        raise KorchError(f"the .pt2 file calls {target!r}, which is not supported")
    return partial(_call_in_order, op)


def _call_in_order(op: torch._ops.OpOverload, /, **named: Any) -> Any:
    """Tracing expects by position whatever the schema allows there."""
    args = []
    for argument in op._schema.arguments:
        if argument.kwarg_only or argument.name not in named:
            break
        args.append(named.pop(argument.name))
    return op(*args, **named)


def _bind(target: Json, value: Any, values: dict[str, Any]) -> None:
    ((kind, content),) = target.items()
    if kind == "as_tensors":
        values.update(zip([each["name"] for each in content], value))
    elif kind == "as_tensor":
        values[content["name"]] = value
    elif kind in ("as_sym_int", "as_sym_bool", "as_sym_float") and "as_name" in content:
        values[content["as_name"]] = value


def _call_graph(graph: Json, *args: Sequence[Any]) -> tuple[Any, ...]:
    values: dict[str, Any] = {}
    for target, value in zip(graph["inputs"], args):
        _bind(target, value, values)
    return _run(graph, values)


def _value(argument: Json, values: Mapping[str, Any]) -> Any:
    ((kind, content),) = argument.items()
    match kind:
        case "as_none":
            return None
        case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings" | "as_int_lists":
            return content
        case "as_float":
            return float(content)  # Infinities are written as words.
        case "as_floats":
            return list(map(float, content))
        case "as_name":
            return values[content]
        case "as_tensor":
            return values[content["name"]]
        case "as_tensors":
            return [values[each["name"]] for each in content]
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _value(content, values)
        case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
            return [_value(each, values) for each in content]
        case "as_scalar_type" | "as_layout" | "as_memory_format":
            return _ENUMS[kind][content]
        case "as_device":
            return torch.device("cpu")
        case "as_graph":
            return partial(_call_graph, content["graph"])
    raise KorchError(f"the .pt2 file has an argument of kind {kind!r}, which is not supported")
