"""Runs IREE's input pipeline, in a process of its own because it aborts on some inputs."""

import io
import re
import subprocess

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
    return message.removeprefix("<unknown>:0: ").replace("error: ", "", 1)[:MAX_MESSAGE_LENGTH]
