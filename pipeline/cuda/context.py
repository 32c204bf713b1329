"""The GPU's primary context, which IREE shares with PyTorch and CuPy, and the little that we ask of it directly."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import numpy as np

from korch.dialects.errors import KorchError

_DEFAULT_STREAM = c_void_p()
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise KorchError(f"the CUDA driver failed in {name} (error {status})")


@cache
def _primary_context() -> c_void_p:
    device, context = c_int(), c_void_p()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), 0)
    except (OSError, KorchError) as error:
        raise KorchError(f"there is no CUDA device to run the module on: {error}") from error
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def gpu_context() -> Iterator[None]:
    """Make the context this thread's. A thread that had none keeps it, since freeing a buffer needs one too."""
    ours, previous = _primary_context(), c_void_p()
    _call("cuCtxGetCurrent", byref(previous))
    _call("cuCtxSetCurrent", ours)
    try:
        yield
    finally:
        if previous.value not in (None, ours.value):
            _call("cuCtxSetCurrent", previous)


def wait_for_gpu() -> None:
    """For all of its streams: IREE's own waits for no other."""
    with gpu_context():
        _call("cuCtxSynchronize")


def address_in(capsule: object) -> int:
    """Where the data of a DLPack capsule lies. That is the first field of its tensor."""
    return c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value


def copy_to_gpu(address: int, array: np.ndarray) -> None:
    """IREE would pin new memory and make a graph for each copy, which takes longer than a model."""
    with gpu_context():
        _call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        _call("cuStreamSynchronize", _DEFAULT_STREAM)  # The data has only been staged.


def copy_from_gpu(array: np.ndarray, address: int) -> None:
    with gpu_context():
        _call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_uint64(address), c_size_t(array.nbytes))
