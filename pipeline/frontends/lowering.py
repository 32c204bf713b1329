"""Runs IREE's input pipeline, in a process of its own because it aborts on some inputs."""

import io
import re
import subprocess
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from korch.dialects.errors import KorchError

FLAGS = (
    "--compile-to=input",
    "--emit-mlir-bytecode",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-print-op-on-diagnostic=false",
    "--mlir-disable-threading",
)
TIME_LIMIT_S = 600
MAX_MESSAGE_LENGTH = 300


class LoweringError(KorchError):
    """IREE refused the module, or crashed on it."""


def new_context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    return context


def lower_to_linalg(module: ir.Module) -> ir.Module:
    """`module`, in any dialect that IREE takes, as linalg on tensors in a new context."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    command = [find_tool("iree-compile"), "-", *FLAGS]
    try:
        done = subprocess.run(command, input=bytecode.getbuffer(), capture_output=True, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired as error:
        raise LoweringError(f"IREE's importer did not finish in {TIME_LIMIT_S} seconds") from error
    if done.returncode < 0:
        raise LoweringError(f"IREE's importer crashed (signal {-done.returncode})")
    if done.returncode:
        raise LoweringError(first_error(done.stderr.decode(errors="replace")))
    return ir.Module.parse(done.stdout, new_context())


def first_error(diagnostics: str) -> str:
    found = re.search(r"^.*error: .*", diagnostics, re.MULTILINE)
    message = found.group() if found else diagnostics.strip()
    message = message.removeprefix("<unknown>:0: ").replace("error: ", "", 1)
    return message.partition(": %")[0][:MAX_MESSAGE_LENGTH]  # What follows is the op's whole text.


def entry_function(module: ir.Module) -> ir.OpView:
    """The first public function of a lowered module."""
    for op in module.body.operations:
        if op.operation.name != "util.func" or not len(op.regions[0].blocks):
            continue
        if "sym_visibility" not in op.attributes or op.attributes["sym_visibility"].value == "public":
            return op
    raise KorchError("the module has no public function")


def update_signature(function: ir.OpView, results: Sequence[ir.Type]) -> None:
    """Make the type of `function` agree with the arguments of its body."""
    inputs = [argument.type for argument in function.regions[0].blocks[0].arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results, function.context))
