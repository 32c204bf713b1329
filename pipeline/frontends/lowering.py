"""Runs IREE's input pipeline, in a process of its own because it aborts on some inputs."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from korch.dialects.constants import make_constant
from korch.pipeline.compiler import CompileError, bytecode, iree_compile
from korch.pipeline.frontends.scatters import mask_scatters
from korch.pipeline.signature import entry_function

FLAGS = (
    "--compile-to=input",
    "--emit-mlir-bytecode",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
)
_MAX_INLINE_ELEMENTS = 1024


def new_context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    return context


def lower_to_linalg(module: ir.Module) -> ir.Module:
    """`module`, in any dialect that IREE takes, as linalg on tensors in a new context."""
    try:
        lowered = iree_compile(bytecode(module.operation), FLAGS)
    except CompileError as error:
        reason = str(error).replace("<unknown>:0: ", "").replace("error: ", "", 1)
        raise CompileError(reason.partition(": %")[0]) from error  # What follows is the op's whole text.
    result = ir.Module.parse(lowered, new_context())
    mask_scatters(result)
    return result


def update_signature(function: ir.OpView, results: Sequence[ir.Type]) -> None:
    """Make the type of `function` agree with the arguments of its body."""
    inputs = [argument.type for argument in function.regions[0].blocks[0].arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results, function.context))


def is_weight(array: np.ndarray) -> bool:
    """Small constants, indices and masks are none: they stay visible, so that passes can find their closed forms."""
    return array.size > _MAX_INLINE_ELEMENTS and array.dtype not in (np.int64, np.bool_)


def attach_constants(module: ir.Module, arrays: Sequence[np.ndarray]) -> None:
    """Turn the last arguments of the function into constants. The weights share the arrays' memory."""
    function = entry_function(module.operation)
    block = function.regions[0].blocks[0]
    first = len(block.arguments) - len(arrays)
    with module.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(block):
        for array in arrays:
            argument = block.arguments[first]
            constant = make_constant(array, str(argument.type.element_type), foldable=not is_weight(array))
            argument.replace_all_uses_with(constant)
            block.erase_argument(first)
        update_signature(function, function.attributes["function_type"].value.results)
