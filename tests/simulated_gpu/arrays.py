"""The little of CuPy that korch uses, on the driver alone. Its copies wait on a stream of its own, as CuPy's may."""

import ctypes
import math
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

import numpy as np

from korch.pipeline.cuda.context import address_in, copy_from_gpu, copy_to_gpu, gpu_context

_NON_BLOCKING, _DLPACK_CUDA = 1, 2


def _call(name, *arguments):
    with gpu_context():
        assert not getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments), name


@cache
def _stream():
    _call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream


class ndarray:
    __module__ = "cupy"

    def __init__(self, address, shape, dtype, owner=None):
        self.address, self.shape, self.dtype, self._owner = address, shape, dtype, owner

    def __dlpack_device__(self):
        return _DLPACK_CUDA, 0

    def __setitem__(self, everything, source):
        size = c_size_t(math.prod(self.shape) * self.dtype.itemsize)
        _call("cuMemcpyAsync", c_uint64(self.address), c_uint64(source.address), size, _stream())

    def get(self):
        _call("cuStreamSynchronize", _stream())
        copy_from_gpu(array := np.empty(self.shape, self.dtype), self.address)
        return array


def empty_like(array):
    _call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(math.prod(array.shape) * array.dtype.itemsize))
    return ndarray(address.value, array.shape, array.dtype)


def asarray(array):
    copied = empty_like(array)
    copy_to_gpu(copied.address, array)
    return copied


def from_dlpack(resident):
    assert resident.__dlpack_device__() == (_DLPACK_CUDA, 0)
    capsule = resident.__dlpack__(stream=_stream().value)
    return ndarray(address_in(capsule), resident.spec.shape, resident.spec.dtype, capsule)
