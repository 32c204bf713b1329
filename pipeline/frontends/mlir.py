"""Imports MLIR in any dialect that IREE takes: linalg, torch, StableHLO or TOSA, as text or bytecode."""

import codecs
import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.arrays import check_size, given_shapes, pin
from korch.pipeline.frontends.elements import ELEMENT_TYPES
from korch.pipeline.frontends.lowering import lower_to_linalg, new_context, update_signature
from korch.pipeline.frontends.messages import MAX_MESSAGE_LENGTH
from korch.pipeline.frontends.model import DYNAMIC, Arrays, Model, Shapes, TensorSpec
from korch.pipeline.frontends.samples import make_samples
from korch.pipeline.modules import all_operations
from korch.pipeline.signature import entry_function

NAME_ATTRIBUTES = ("iree.abi.name", "ml_program.identifier", "jax.arg_info", "jax.result_info")
INTEGER_DIVISIONS = re.compile(r"arith\.(ceil|floor)?(div|rem)[su]i")
DTYPES = {name.replace("si", "i"): dtype for dtype, name in ELEMENT_TYPES.items()}
PROPAGATE_SHAPES = "builtin.module(canonicalize,resolve-shaped-type-result-dims,canonicalize,cse)"


def _parse_file(path: Path) -> ir.Module:
    with path.open("rb") as file:
        has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    with tempfile.TemporaryDirectory() as folder:
        parsed = Path(folder, path.name) if has_mark else path
        if has_mark:
            parsed.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        try:
            return ir.Module.parseFile(str(parsed), new_context())
        except ir.MLIRError as error:
            raise KorchError(f"{path} is not valid MLIR: {_first_diagnostic(error)}") from error


def _first_diagnostic(error: ir.MLIRError) -> str:
    diagnostic = error.error_diagnostics[0]
    place = re.search(r":([1-9]\d*):(\d+)", str(diagnostic.location))
    return (f"line {place[1]}, column {place[2]}: " if place else "") + diagnostic.message[:MAX_MESSAGE_LENGTH]


def load_jax(exported: Any, shapes: Shapes, arrays: Arrays) -> Model:
    """Import the result of `jax.export.export`, with JAX itself as the reference."""
    import jax

    def answer(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        positional, keywords = exported.in_tree.unflatten(inputs)
        return [np.asarray(leaf) for leaf in jax.tree.leaves(exported.call(*positional, **keywords))]

    model = load_mlir(ir.Module.parse(exported.mlir_module_serialized, new_context()), shapes, arrays)
    unused = len(exported.in_avals) - len(model.inputs)
    if unused:
        raise KorchError(f"JAX dropped {unused} unused arguments: export jax.jit(function, keep_unused=True)")
    return dataclasses.replace(model, reference=answer, reference_name="jax")


def load_mlir(source: Path | ir.Module, shapes: Shapes, arrays: Arrays) -> Model:
    source = _parse_file(source) if isinstance(source, Path) else source
    if not len(source.body.operations):
        raise KorchError("the module has no public function")
    if source.body.operations[0].operation.name.startswith("vhlo."):
        # IREE turns serialized StableHLO into `func` ops, and fails unless the file made it load that dialect.
        source.body.append(ir.Operation.parse("func.func private @korch.unused()", context=source.context))
    module = lower_to_linalg(source)
    function = entry_function(module.operation)
    original = _original(source, function)
    inputs = _specs(function, original, "input")
    given = given_shapes([spec.name for spec in inputs], shapes, arrays)
    pinned = tuple(pin(spec, given.get(spec.name, spec.shape)) for spec in inputs)
    for spec in pinned:
        check_size(f"input {spec.name!r}", [abs(size) for size in spec.shape])
    if pinned != inputs:
        _pin_function(module, pinned)
    divides = any(INTEGER_DIVISIONS.fullmatch(op.name) for op in all_operations(module))
    ranges = {spec.name: (1, 3) for spec in pinned if divides and spec.dtype.kind in "iu"}
    outputs = _specs(entry_function(module.operation), original, "output")
    return Model(module, pinned, outputs, make_samples(pinned, arrays, ranges))


def _original(source: ir.Module, function: ir.OpView) -> ir.OpView:
    """`function` as it was before lowering dropped its names and signs."""
    name = function.attributes["sym_name"].value
    for op in source.body.operations:
        if op.operation.name == "func.func" and op.attributes["sym_name"].value == name:
            return op
    return function


def _specs(function: ir.OpView, original: ir.OpView, side: str) -> tuple[TensorSpec, ...]:
    types, original_types = _types(function, side), _types(original, side)
    if len(types) != len(original_types):  # Tuples were flattened.
        original, original_types = function, types
    attributes = _attributes(original, side, len(types))
    names = [next((entry[key].value for key in NAME_ATTRIBUTES if key in entry), "") for entry in attributes]
    if side == "input":
        locations = [argument.location for argument in original.regions[0].blocks[0].arguments]
        names = [name or getattr(location, "name_str", "") for name, location in zip(names, locations)]
    if not all(names) or len(set(names)) < len(names):
        names = [f"{side}{index}" for index in range(len(types))]
    specs = []
    for name, type_, original_type, entry in zip(names, types, original_types, attributes):
        if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in DTYPES:
            raise KorchError(f"{side} {name!r} has type {type_}, but must be a ranked tensor of integers or floats")
        unsigned = re.search(r"ui\d+", f"{original_type} {entry.get('iree.abi.encoding')}")
        shape = tuple(size if size >= 0 else DYNAMIC for size in type_.shape)
        specs.append(TensorSpec(name, shape, DTYPES[unsigned.group() if unsigned else str(type_.element_type)]))
    return tuple(specs)


def _types(function: ir.OpView, side: str) -> list[ir.Type]:
    signature = function.attributes["function_type"].value
    return list(signature.inputs if side == "input" else signature.results)


def _attributes(function: ir.OpView, side: str, count: int) -> list[dict[str, ir.Attribute]]:
    key = "arg_attrs" if side == "input" else "res_attrs"
    entries = function.attributes[key] if key in function.attributes else [()] * count
    return [{named.name: named.attr for named in entry} for entry in entries]


def _pin_function(module: ir.Module, specs: Sequence[TensorSpec]) -> None:
    """Give the model's arguments the shapes in `specs`, and carry the sizes through its body."""
    function = entry_function(module.operation)
    name = function.attributes["sym_name"].value
    if any(op.name == "util.call" and op.attributes["callee"].value == name for op in all_operations(module)):
        raise KorchError(f"cannot pin the shapes of @{name}, because another function calls it")
    block = function.regions[0].blocks[0]
    with module.context, function.location, ir.InsertionPoint.at_block_begin(block):
        for argument, spec in zip(block.arguments, specs):
            sizes = [ir.ShapedType.get_dynamic_size() if size == DYNAMIC else size for size in spec.shape]
            cast = ir.Operation.create("tensor.cast", [argument.type], [argument])
            argument.replace_all_uses_except(cast.result, cast)
            argument.set_type(ir.RankedTensorType.get(sizes, argument.type.element_type))
        update_signature(function, _types(function, "output"))
        try:
            PassManager.parse(PROPAGATE_SHAPES).run(module.operation)
        except ir.MLIRError as error:
            raise KorchError(f"the given shapes do not fit the model: {_first_diagnostic(error)}") from error
        _pin_results(entry_function(module.operation))


def _pin_results(function: ir.OpView) -> None:
    if len(function.regions[0].blocks) > 1:
        return
    terminator = list(function.regions[0].blocks[0].operations)[-1]
    for index, result in enumerate(terminator.operands):
        cast = result.owner
        if isinstance(result, ir.OpResult) and cast.name == "tensor.cast" and cast.operands[0].type.has_static_shape:
            terminator.operands[index] = cast.operands[0]
            if not list(result.uses):
                cast.erase()
    update_signature(function, [result.type for result in terminator.operands])
