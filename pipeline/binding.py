"""Inputs and outputs that stay on the device from call to call, and that PyTorch or CuPy can see through DLPack."""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import ArrayLike

from korch.dialects.errors import KorchError
from korch.pipeline import hal
from korch.pipeline.cuda.context import address_in, copy_from_gpu, copy_to_gpu, wait_for_gpu
from korch.pipeline.frontends.arrays import conform, format_shape
from korch.pipeline.frontends.model import TensorSpec
from korch.pipeline.signature import Signature, Sizes

# What a replayed module exports. `BIND` gives recorded commands with their inputs and outputs, and `RUN` submits them.
BIND, RUN = "korch_bind", "korch_run"
LOADED = "korch_loaded"  # As `BIND`, but it gives those of the entry function, which were made at load.
# The steps of a recording. Between the first and the last, `APPEND` adds one call on the buffers that it is given.
BEGIN, APPEND, END = "korch_begin", "korch_append", "korch_end"

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_LIBRARIES = ("torch", "cupy")


def name_for(function: str, number: int) -> str:
    """A module with several shapes has `BIND`, `LOADED` and `APPEND` for each."""
    return f"{function}_{number}" if number else function


class ResidentArray:
    """A buffer on the module's device. `torch.from_dlpack` and `cupy.from_dlpack` give a view of it."""

    def __init__(self, spec: TensorSpec, view: rt.HalBufferView, device: rt.HalDevice, driver: str) -> None:
        self.spec, self._device, self._driver = spec, device, driver
        self.view = rt.HalBufferView(view.get_buffer(), spec.shape, hal.element_type(spec.dtype))
        self.is_shared = False  # With another library on a GPU, whose work on it has to be waited for.

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA if self._driver == "cuda" else _DLPACK_CPU, 0

    def __dlpack__(self, stream: object = None) -> object:
        """No stream needs to wait: a run has ended when it returns."""
        self.is_shared = self._driver == "cuda"
        return self._capsule()

    def _capsule(self) -> object:
        return self._device.create_dlpack_capsule(self.view, *self.__dlpack_device__())

    @cached_property
    def _address(self) -> int:
        return address_in(self._capsule())

    def write(self, array: ArrayLike) -> None:
        """Copy an array from the host."""
        conformed = conform(self.spec, array)
        if self.is_shared:
            wait_for_gpu()
        if self._driver == "cuda":
            copy_to_gpu(self._address, conformed)
        else:
            hal.copy(self._device, hal.upload(self._device, conformed), self.view)

    def read(self) -> np.ndarray:
        """A copy on the host."""
        if self._driver != "cuda":
            return hal.download(self._device, self.view, self.spec.dtype)
        if self.is_shared:
            wait_for_gpu()
        array = np.empty(self.spec.shape, self.spec.dtype)
        copy_from_gpu(array, self._address)
        return array


class Binding:
    """Write the `inputs`, call `run`, and read the `outputs` before the next run. One thread at a time may."""

    def __init__(self, program: hal.Program, entry: str, signature: Signature, maker: str = BIND) -> None:
        specs, driver, count = (*signature.inputs, *signature.outputs), signature.driver, len(signature.inputs)
        if not can_bind(signature):
            raise KorchError("a module with a dynamic shape or an empty tensor has no resident buffers")
        with hal.using(driver):
            views, self._run = (
                _recorded(program, maker) if maker in program.exports else _copying(program, entry, signature)
            )
        self._arrays = tuple(ResidentArray(spec, view, program.device, driver) for spec, view in zip(specs, views))
        self.inputs, self.outputs = self._arrays[:count], self._arrays[count:]

    def run(self) -> None:
        """Returns when the outputs are ready."""
        self._wait_for_libraries()
        try:
            self._run()
        except (RuntimeError, ValueError, IndexError) as error:
            raise KorchError(f"the module failed: {hal.status_message(error)}") from error

    def _wait_for_libraries(self) -> None:
        if any(array.is_shared for array in self._arrays):
            wait_for_gpu()

    def run_on_host_arrays(self, arrays: Sequence[ArrayLike]) -> list[np.ndarray]:
        for resident, array in zip(self.inputs, arrays, strict=True):
            resident.write(array)
        self.run()
        return [resident.read() for resident in self.outputs]

    def run_on(self, arrays: Sequence[Any], library: Any) -> list[Any]:
        """New arrays of `library` for the outputs. It makes the copies itself, so any strides and stream will do."""
        for resident, array in zip(self.inputs, arrays, strict=True):
            _assign(resident, array, library)
        self.run()
        views = [library.from_dlpack(resident) for resident in self.outputs]
        outputs = [library.empty_like(view) for view in views]
        for output, view in zip(outputs, views):
            output[...] = view
        self._wait_for_libraries()  # The next call may come on another stream.
        return outputs


class PlainCalls:
    """Calls on a GPU, each through the binding for its inputs' shapes, which is made when it is first needed."""

    def __init__(self, program: hal.Program, entry: str, variants: Sequence[Signature]) -> None:
        @cache
        def binding(number: int) -> Binding:
            return Binding(program, entry, variants[number], name_for(LOADED, number))

        self._binding, self._turn = binding, threading.Lock()
        self._numbers = {shapes_of(each.inputs): number for number, each in enumerate(variants)}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        library = gpu_library(arrays)
        with self._turn:
            # A binding refuses shapes that are not its own.
            bound = self._binding(self._numbers.get(shapes_of(arrays), 0))
            return bound.run_on(arrays, library) if library else bound.run_on_host_arrays(arrays)


def shapes_of(arrays: Sequence[Any]) -> Sizes:
    return tuple(tuple(np.shape(array)) for array in arrays)


def _assign(resident: ResidentArray, array: Any, library: Any) -> None:
    if library_of(array) != library:
        resident.write(array)
        return
    spec, target = resident.spec, library.from_dlpack(resident)
    if (tuple(array.shape), array.dtype) != (spec.shape, target.dtype):
        given, wanted = (f"{each.dtype} {format_shape(tuple(each.shape))}" for each in (array, target))
        raise KorchError(f"input {spec.name!r} is {given}, but the model takes {wanted}")
    target[...] = array


def can_bind(signature: Signature) -> bool:
    return all(size > 0 for spec in (*signature.inputs, *signature.outputs) for size in spec.shape)


def library_of(array: object) -> ModuleType | None:
    """PyTorch or CuPy, if the array is one of theirs."""
    packages = (kind.__module__.partition(".")[0] for kind in type(array).__mro__)
    return next((sys.modules[name] for name in packages if name in _LIBRARIES), None)


def gpu_library(arrays: Sequence[Any]) -> ModuleType | None:
    """The library of the first array that lies on a GPU."""
    known = (array for array in arrays if library_of(array))
    return next((library_of(array) for array in known if array.__dlpack_device__()[0] == _DLPACK_CUDA), None)


def _recorded(program: hal.Program, maker: str) -> tuple[list[rt.HalBufferView], Callable[[], object]]:
    commands, *views = program.function(maker)([])
    return views, hal.Recording(program, commands)


def _copying(
    program: hal.Program, entry: str, signature: Signature
) -> tuple[list[rt.HalBufferView], Callable[[], object]]:
    """For a module that was not replayed: a plain call, and a copy of each result."""
    device, invoke = program.device, program.function(entry)
    inputs, outputs = (
        [hal.upload(device, np.zeros(spec.shape, spec.dtype)) for spec in specs]
        for specs in (signature.inputs, signature.outputs)
    )

    def run() -> None:
        with hal.using(signature.driver):
            for result, output in zip(invoke(inputs), outputs):
                hal.copy(device, result, output)

    return [*inputs, *outputs], run
