"""The GPU's primary context, which IREE shares with PyTorch and CuPy."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from korch.dialects.errors import KorchError


def _check(status: int) -> None:
    if status:
        raise KorchError(f"the CUDA driver failed (error {status})")


@cache
def _primary_context() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    _check(driver.cuDeviceGet(ctypes.byref(device), 0))
    _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return driver, context


@contextmanager
def idle_gpu() -> Iterator[None]:
    """Make the context this thread's, and wait for all its streams: IREE's own waits for no other."""
    driver, context = _primary_context()
    _check(driver.cuCtxPushCurrent_v2(context))
    try:
        _check(driver.cuCtxSynchronize())
        yield
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
