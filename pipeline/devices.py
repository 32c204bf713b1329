"""The device that a model is optimized for: what the passes, the compiler and the runtime each need to know of it."""

import os
import re
from dataclasses import dataclass
from functools import cache

import loky
from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.dialects.ops import attribute_data
from korch.passes.target import Target
from korch.pipeline.compiler import iree_compile
from korch.pipeline.cuda.discovery import cuda_target, present_gpu

PRECISIONS = ("exact", "tf32", "f16", "bf16")
_BF16_FEATURES = {"avx512bf16", "amx-bf16", "bf16"}
# Left to its defaults, IREE computes f64 as f32 and changes the signature to match.
_KEEP_TYPES = ("--iree-input-demote-f64-to-f32=false",)
_CPU_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-debug-symbols=false",
)
# IREE has no newer target. Our kernels arrive as PTX for the real one, and the driver compiles IREE's own forward.
_CUDA_FLAGS = ("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80")
_GPU_BYTES_PER_WORKER = 2 << 30  # Its CUDA context takes about a quarter of this.


@dataclass(frozen=True)
class Device:
    target: Target
    flags: tuple[str, ...]  # For `iree-compile`.
    driver: str  # For IREE's runtime.
    features: tuple[str, ...] = ()  # The instruction sets that code for a CPU may use.
    is_present: bool = True
    replays: bool = False  # Whether commands are recorded once, which pays where a launch is dear.

    @property
    def name(self) -> str:
        """Measurements are shared between devices of one name."""
        target = self.target
        return f"{target.backend}:{target.arch}:{target.vector_bytes}x{target.processors}:{target.precision}"

    @property
    def worker_count(self) -> int:
        """One for each core, unless they would crowd the GPU on which they check kernels."""
        gpu = present_gpu() if self.driver == "cuda" else None
        return min(loky.cpu_count(), gpu.memory_bytes // _GPU_BYTES_PER_WORKER + 1) if gpu else loky.cpu_count()


def cpu_target(configuration: dict, threads: int | None, precision: str = "exact") -> Target:
    """The target for the configuration of an `llvm-cpu` executable target."""
    if precision == "bf16" and _BF16_FEATURES.isdisjoint(cpu_features(configuration)):
        raise KorchError("this CPU has no bf16 instructions: use --precision f16 or exact")
    features = configuration.get("cpu_features", "")
    has_32_registers = "+avx512f" in features or not configuration["target_triple"].startswith("x86")
    return Target(
        backend="cpu",
        arch=configuration.get("cpu") or "generic",
        processors=threads or len(os.sched_getaffinity(0)),
        precision="exact" if precision == "tf32" else precision,  # No CPU has TF32.
        vector_bytes=configuration["native_vector_size"],
        registers=32 if has_32_registers else 16,
    )


@cache
def host_configuration() -> dict:
    """What IREE finds this CPU to be."""
    return cpu_configuration(iree_compile("module {}", [*_CPU_FLAGS, "--compile-to=preprocessing"]).decode())


def cpu_configuration(text: str) -> dict:
    """The plain fields of the first `llvm-cpu` executable target in MLIR text."""
    found = re.search(r'"llvm-cpu", "[^"]*", (\{[^}]*\})', text)
    assert found, text
    fields = re.findall(r'\w+ = (?:"[^"]*"|\d+)', found[1])
    with ir.Context():
        return attribute_data(ir.Attribute.parse(f"{{{', '.join(fields)}}}"))


def cpu_features(configuration: dict) -> tuple[str, ...]:
    return tuple(name[1:] for name in configuration.get("cpu_features", "").split(",") if name.startswith("+"))


def host_features() -> tuple[str, ...]:
    return cpu_features(host_configuration())


def find_device(name: str | None = None, precision: str = "exact", threads: int | None = None) -> Device:
    """The device for a `--target`."""
    if precision not in PRECISIONS:
        raise KorchError(f"unknown precision '{precision}': choose from {', '.join(PRECISIONS)}")
    if threads is not None and threads < 1:
        raise KorchError("the number of threads must be at least 1")
    if name == "cuda" or (name is None and present_gpu()):
        return _cuda_device(None, precision)
    if name and name.startswith("cuda:"):
        return _cuda_device(name.removeprefix("cuda:"), precision)
    if name not in (None, "cpu"):
        raise KorchError(f"unknown target '{name}': choose cpu, cuda, or an architecture such as cuda:sm_90")
    target = cpu_target(host_configuration(), threads, precision)
    return Device(target, (*_CPU_FLAGS, *_KEEP_TYPES), "local-task", host_features())


def _cuda_device(arch: str | None, precision: str) -> Device:
    target, is_present = cuda_target(arch, precision)
    return Device(target, (*_CUDA_FLAGS, *_KEEP_TYPES), "cuda", is_present=is_present, replays=True)
