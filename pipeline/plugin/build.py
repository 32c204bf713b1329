"""Building the shim on first use, and proving that IREE loads it."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, resources
from pathlib import Path

import platformdirs
from iree.compiler.tools.binaries import find_tool

from korch.dialects.errors import KorchError
from korch.pipeline.compiler import IREE_VERSION
from korch.pipeline.files import atomic_write

# IREE refuses a plugin whose hash is not its own. Releases go by the name of the build that became them.
ABI_HASHES = {"3.14.0rc20261115": 0x7D741BBCEF443127}
_OTHER_ROUTE = "korch-opt needs no plugin: see docs/plugin.md"
_OUTPUT_CHARACTERS = 600
_LOAD_LIMIT_S = 60


def find_shim(cache: Path | None = None) -> Path:
    """The shim for this Python and this IREE, built unless the cache has one that loads."""
    if sys.platform != "linux":
        raise KorchError(f"the plugin works only on Linux; {_OTHER_ROUTE}")
    if IREE_VERSION not in ABI_HASHES:
        tested = ", ".join(ABI_HASHES)
        raise KorchError(f"the plugin is untested with IREE {IREE_VERSION} (tested: {tested}); {_OTHER_ROUTE}")
    source = _source()
    directory = (cache or platformdirs.user_cache_path("korch")).absolute() / "plugin"
    shim = directory / f"korch-{hashlib.sha256(source).hexdigest()[:16]}.so"
    if shim.exists() and not _load_failure(shim):
        return shim
    library = _compile(source)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KorchError(f"cannot write {directory}: {error.strerror}") from error
    with atomic_write(shim) as file:
        file.write(library)
    if failure := _load_failure(shim):
        raise KorchError(f"IREE does not load the plugin {shim}: {failure}")
    return shim


def _source() -> bytes:
    settings = {
        "KORCH_PYTHON": _c_string(sys.executable),
        "KORCH_VERSION": _c_string(metadata.version("korch")),
        "KORCH_ABI_HASH": f"{ABI_HASHES[IREE_VERSION]:#x}u",
    }
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    return defines.encode() + resources.files(__package__).joinpath("shim.cpp").read_bytes()


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _compile(source: bytes) -> bytes:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise KorchError(f"the plugin needs a C++ compiler, and there is no '{compiler[0]}': install g++, or set CXX")
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "korch.so")
        # The shim's handler for the compiler's exit must outlive any `dlclose`.
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-z,nodelete", "-x", "c++", "-", "-o", str(library)]
        done = subprocess.run([*compiler, *flags], input=source, capture_output=True, check=False)
        if done.returncode or not library.exists():
            raise KorchError(f"the C++ compiler '{compiler[0]}' cannot build the plugin: {_summary(done)}")
        return library.read_bytes()


def _load_failure(shim: Path) -> str | None:
    """Why IREE does not know the pass with the shim loaded. The module has no inner one, so the pass does not run."""
    pipeline = "--pass-pipeline=builtin.module(builtin.module(korch))"
    command = [find_tool("iree-opt"), f"--iree-load-plugin={shim}", pipeline]
    try:
        done = subprocess.run(command, input=b"module {}", capture_output=True, check=False, timeout=_LOAD_LIMIT_S)
    except subprocess.TimeoutExpired:
        return "it hangs"
    return _summary(done) if done.returncode else None


def _summary(done: subprocess.CompletedProcess[bytes]) -> str:
    return (
        done.stderr.decode(errors="replace").strip()[:_OUTPUT_CHARACTERS] or f"it ended with status {done.returncode}"
    )
