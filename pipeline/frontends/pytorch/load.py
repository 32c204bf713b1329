"""The steps of importing a PyTorch model, in order."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.arrays import check_size, conform, format_shape, given_shapes, pin
from korch.pipeline.frontends.messages import brief
from korch.pipeline.frontends.model import DYNAMIC, Arrays, Model, Shapes, TensorSpec
from korch.pipeline.frontends.pytorch.archive import ArchivedProgram
from korch.pipeline.frontends.pytorch.call import Call
from korch.pipeline.frontends.pytorch.decompositions import decomposed
from korch.pipeline.frontends.pytorch.emit import to_linalg
from korch.pipeline.frontends.pytorch.tensors import numpy_type, to_numpy, to_torch
from korch.pipeline.frontends.samples import make_samples


def load_pytorch(source: Any, shapes: Shapes, arrays: Arrays) -> Model:
    """Import a `.pt2` file, an `ExportedProgram`, a `Call`, or a module whose keyword arguments are `arrays`."""
    call = as_call(source, shapes, arrays)
    inputs = tuple(map(_spec, call.arguments.names, call.examples))
    with torch.no_grad():
        program = _export(call)
        module = to_linalg(program)
    outputs = tuple(map(_spec, call.results.names, [node.meta["val"] for node in program.graph.output_node().args[0]]))
    if not outputs:
        raise KorchError("the model returns no tensor")
    samples = tuple(conform(spec, to_numpy(tensor)) for spec, tensor in zip(inputs, call.examples))
    peers = {"pytorch": functools.partial(_peer, call)}
    return Model(module, inputs, outputs, samples, functools.partial(_answer, call), "pytorch", peers)


def as_call(source: Any, shapes: Shapes, arrays: Any) -> Call:
    """For a module, `arrays` are its example inputs in any form that `Call` takes."""
    if isinstance(source, Call):
        return source
    if isinstance(source, Path):
        archived = ArchivedProgram(source)
        tensors = _pinned_examples(archived.inputs, {}, shapes, arrays)
        return Call(archived, tensors)
    is_program = isinstance(source, torch.export.ExportedProgram)
    if is_program and (arrays is None or isinstance(arrays, Mapping)):
        return _call_of_program(source, shapes, arrays or {})
    if arrays is None or shapes:
        raise KorchError("a torch.nn.Module takes its shapes from example inputs: korch.optimize(model, (x,))")
    examples = dict(arrays) if isinstance(arrays, Mapping) else arrays
    return Call(source.module() if is_program else source, pytree.tree_map_only(np.ndarray, to_torch, examples))


def _spec(name: str, tensor: torch.Tensor) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else DYNAMIC for size in tensor.shape)
    return TensorSpec(name, shape, numpy_type(tensor.dtype))


def _call_of_program(program: torch.export.ExportedProgram, shapes: Shapes, arrays: Arrays) -> Call:
    user_inputs = [
        (node.name, node.meta.get("val"))
        for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
    ]
    specs = [_spec(name, value) for name, value in user_inputs if isinstance(value, torch.Tensor)]
    saved = dict(zip(dict(user_inputs), pytree.tree_leaves(program.example_inputs or ())))
    tensors = _pinned_examples(specs, saved, shapes, arrays)
    args, kwargs = program.call_spec.in_spec.unflatten([tensors.get(name, value) for name, value in user_inputs])
    return Call(program.module(), args, kwargs)


def _pinned_examples(
    specs: Sequence[TensorSpec], saved: dict[str, Any], shapes: Shapes, arrays: Arrays
) -> dict[str, torch.Tensor]:
    """For each input the user's array, else the program's own example if its shape is wanted, else a made-up one."""
    given = given_shapes([spec.name for spec in specs], shapes, arrays)
    pinned = [pin(spec, given.get(spec.name, spec.shape)) for spec in specs]
    for spec in pinned:
        if DYNAMIC in spec.shape:
            example = format_shape(abs(size) for size in spec.shape)
            raise KorchError(
                f"input {spec.name!r} has shape {format_shape(spec.shape)}: pin it, as in --shape {spec.name}={example}"
            )
        check_size(f"input {spec.name!r}", spec.shape)
    own = {
        spec.name: to_numpy(saved[spec.name])
        for spec in pinned
        if spec.name in saved and tuple(saved[spec.name].shape) == spec.shape
    }
    samples = make_samples(pinned, own | dict(arrays), {})
    return {spec.name: to_torch(sample) for spec, sample in zip(pinned, samples)}


def _export(call: Call) -> torch.export.ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of pytrees.
            return decomposed(torch.export.export(call, call.examples, strict=False))
    except KorchError:
        raise
    except Exception as error:  # Tracing runs the user's code.
        raise KorchError(f"torch.export cannot trace the model: {brief(error)}") from error


@torch.no_grad()
def _answer(call: Call, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    tensors = [to_torch(array).to(example.device, copy=True) for array, example in zip(arrays, call.examples)]
    # Export takes the plain path through PyTorch's transformer layers. The fast one gives padded tokens zeros.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return [np.array(to_numpy(tensor)) for tensor in call(*tensors)]
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _peer(call: Call, threads: int) -> Callable[[], object]:
    torch.set_num_threads(threads)
    args, kwargs = call.arguments.rebuild(call.examples)

    @torch.no_grad()
    def run() -> list[np.ndarray]:
        leaves = pytree.tree_leaves(call.module(*args, **kwargs))
        return [to_numpy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    return run
