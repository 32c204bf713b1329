"""Running the stock `iree-compile`."""

import io
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir, version
from iree.compiler.tools.binaries import find_tool

from korch.dialects.errors import KorchError

IREE_VERSION: str = version.VERSION
_ERROR_CHARACTERS = 300
_DISK_FULL = re.compile(rb"No space left on device|Disk quota exceeded|File too large")


class CompileError(KorchError):
    """IREE refused a module, or crashed on it."""


class CompilerStarved(KorchError, OSError):
    """The machine failed the compiler. Nothing is to be held against the module, or kept in the cache."""


def bytecode(module: ir.Operation) -> bytes:
    buffer = io.BytesIO()
    module.write_bytecode(buffer)
    return buffer.getvalue()


def iree_compile(
    source: str | bytes | Path, flags: Sequence[str], limit_s: float | None = None, output: Path | None = None
) -> bytes:
    """Compile MLIR text or bytecode in a process of its own, so that a crash is an error like any other.

    The result is returned, unless it goes to `output`.
    """
    name, data = (str(source), b"") if isinstance(source, Path) else ("-", source)
    data = data.encode() if isinstance(data, str) else data
    command = [find_tool("iree-compile"), name, "-o", str(output or "-"), "--mlir-print-op-on-diagnostic=false", *flags]
    try:
        done = subprocess.run(command, input=data, capture_output=True, check=False, timeout=limit_s)
    except subprocess.TimeoutExpired:
        raise CompileError(f"iree-compile did not finish in {limit_s:g} s") from None
    if done.returncode == -signal.SIGKILL:
        raise CompilerStarved("iree-compile was killed, probably out of memory")
    if done.returncode and (done.returncode == -signal.SIGXFSZ or _DISK_FULL.search(done.stderr)):
        raise CompilerStarved("iree-compile cannot write its temporary files: the disk is full")
    if done.returncode:
        errors = [line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line.lower()]
        reason = errors[0][:_ERROR_CHARACTERS] if errors else f"it ended with status {done.returncode}"
        raise CompileError(f"iree-compile failed: {reason}")
    return done.stdout
