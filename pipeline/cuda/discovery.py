"""Finding the GPU, and the target for it or for one that is not here."""

import ctypes
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from korch.dialects.errors import KorchError
from korch.passes.target import Target

# The driver's numbers for attributes of a device.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


@dataclass(frozen=True)
class PresentGpu:
    name: str
    arch: str
    processors: int
    memory_bytes: int


@cache
def present_gpu() -> PresentGpu | None:
    """The first device that the driver shows, which is the one that IREE's runtime opens."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        if status := driver.cuDeviceGetAttribute(ctypes.byref(value), number, device):
            raise KorchError(f"the CUDA driver cannot describe its device (error {status})")
        return value.value

    arch = f"sm_{attribute(_CAPABILITY_MAJOR)}{attribute(_CAPABILITY_MINOR)}"
    name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
    return PresentGpu(name.value.decode(), arch, attribute(_MULTIPROCESSOR_COUNT), memory_bytes.value)


def cuda_target(arch: str | None, precision: str) -> tuple[Target, bool]:
    """The target for an architecture, or for the GPU that is here, and whether such a GPU is here."""
    if not find_spec("triton"):
        raise KorchError("a CUDA target needs Triton: pip install 'triton==3.6.*', or use --target cpu")
    from korch.passes.codegen.cuda.hardware import GPUS  # Its package imports Triton.

    here = present_gpu()
    if arch is None:
        if here is None:
            raise KorchError("there is no CUDA device: to compile for one, use --target cuda:sm_90 --estimate")
        arch = here.arch
    if arch not in GPUS:
        raise KorchError(f"the CUDA architecture '{arch}' is not supported: choose from {', '.join(GPUS)}")
    match = here if here and here.arch == arch else None
    return Target("cuda", arch, (match or GPUS[arch]).processors, precision), match is not None
