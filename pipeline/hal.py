"""IREE's runtime, in small steps: devices, buffers and calls."""

import ctypes
import itertools
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

import iree.runtime as rt
import numpy as np
from iree.runtime import _binding

from korch.dialects.errors import KorchError
from korch.pipeline.cuda.context import gpu_context

# Compiled code assumes that every buffer starts at such an address.
ALIGNMENT = 64

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL)
_HOST_MEMORY = _MEMORY | int(rt.MemoryType.HOST_VISIBLE)
_READ_BACK_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT)
_HOST_USAGE = _USAGE | int(rt.BufferUsage.MAPPING)
_KINDS = {"b": "BOOL", "i": "SINT", "u": "UINT", "f": "FLOAT", "c": "COMPLEX"}
_BYTE = np.dtype(np.uint8)

_INSTANCE = rt.VmInstance()
_DEVICES: dict[tuple[str, int, bool], rt.HalDevice] = {}
_FLAGS_LOCK = threading.Lock()
_THREADS = Path("/proc/self/task")
_NAMING_WAITS = 100
_POLLING_S = 0.02
_yield_core = ctypes.CDLL(None).sched_yield  # Unlike that of `os`, it lets go of the GIL too.


def using(driver: str) -> AbstractContextManager[object]:
    """Surrounds work on a device, from any thread."""
    return gpu_context() if driver == "cuda" else nullcontext()


def get_device(driver: str, threads: int, replays: bool = False) -> rt.HalDevice:
    """The process's one device for a driver and, on a CPU, for a number of worker threads.

    A GPU that `replays` makes a CUDA graph of each command buffer, which pays only if that is submitted many times.
    """
    key = (driver, threads if driver == "local-task" else 0, replays and driver == "cuda")
    with _FLAGS_LOCK, using(driver):
        if key not in _DEVICES:
            _DEVICES[key] = _create_device(*key)
        return _DEVICES[key]


def _create_device(driver_name: str, threads: int, uses_graphs: bool) -> rt.HalDevice:
    # Flags are process-wide, and a driver reads them when it is made. So each device has a driver of its own, and
    # the default is put back for the process's other users of IREE. Workers already spin between the dispatches of
    # a call: `--task_worker_spin_us` only keeps the caller off the cores after it.
    rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    if driver_name == "cuda":  # Under MPI, IREE would open another GPU than the first.
        rt.flags.parse_flags(
            f"--cuda_use_streams={str(not uses_graphs).lower()}", "--cuda_default_index_from_mpi=false"
        )
    older = set(_THREADS.iterdir())
    try:
        driver = _binding.create_hal_driver(driver_name)
        device = driver.create_default_device()
    except (RuntimeError, ValueError) as error:
        raise KorchError(f"IREE cannot open a {driver_name} device: {status_message(error)}") from error
    finally:
        rt.flags.parse_flags("--task_topology_group_count=0")
        if driver_name == "cuda":
            rt.flags.parse_flags("--cuda_use_streams=true", "--cuda_default_index_from_mpi=true")
    # Freeing a buffer after its device crashes, and Python frees in any order at exit. So devices are never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((driver, device, _INSTANCE)))
    _binding.disable_leak_checker()
    if threads == len(os.sched_getaffinity(0)):
        _pin_workers(set(_THREADS.iterdir()) - older)
    return device


def _pin_workers(new_threads: set[Path]) -> None:
    """With no core to spare, Linux may wake two workers on one core and leave them there, at half the speed."""
    cores = sorted(os.sched_getaffinity(0))
    for _ in range(_NAMING_WAITS):  # A worker names itself once it runs.
        with suppress(OSError):  # Another new thread has ended already.
            workers = [each for each in new_threads if (each / "comm").read_text().startswith("iree-worker")]
            if len(workers) == len(cores):
                for worker, core in zip(sorted(workers), cores):
                    os.sched_setaffinity(int(worker.name), {core})
                return
        time.sleep(0.001)


def status_message(error: Exception) -> str:
    """What an error of the runtime says, without its source location and its stack."""
    parts = str(error).partition("\n")[0].split("; ")
    return parts[1] if len(parts) > 1 else parts[0]


def aligned_copy(vmfb: bytes) -> mmap.mmap:
    memory = mmap.mmap(-1, len(vmfb))
    memory.write(vmfb)
    return memory


def open_module(vmfb: bytes | mmap.mmap) -> rt.VmModule:
    """Mapped memory is used where it lies, weights included. This needs no device."""
    return rt.VmModule.wrap_buffer(_INSTANCE, aligned_copy(vmfb) if isinstance(vmfb, bytes) else vmfb)


class Program:
    """A module that is loaded on a device. Its calls take turns."""

    def __init__(self, module: rt.VmModule, device: rt.HalDevice, weights: rt.ParameterIndex | None = None) -> None:
        self._module, self.device, self.exports = module, device, module.function_names
        parameters = [] if weights is None else [rt.create_io_parameters_module(_INSTANCE, weights.create_provider())]
        self._context = rt.VmContext(_INSTANCE, [rt.create_hal_module(_INSTANCE, device), *parameters, module])
        self._lock = threading.Lock()

    def function(self, name: str) -> Callable[[Sequence[rt.HalBufferView]], list[rt.HalBufferView]]:
        """A callable from buffer views to buffer views, which returns when the device has finished."""
        function = self._module.lookup_function(name)

        def invoke(views: Sequence[rt.HalBufferView]) -> list[rt.HalBufferView]:
            arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(1)
            for view in views:
                arguments.push_ref(view)
            with self._lock:
                self._context.invoke(function, arguments, results)
            # A replayed module also gives command buffers, which are only ever handed back to it.
            found = [results.get_as_ref(index) for index in range(len(results))]
            return [each.deref(rt.HalBufferView, True) or each for each in found]

        return invoke


class Recording:
    """Commands that a program has recorded. A call submits them and waits, for one thread at a time."""

    def __init__(self, program: Program, commands: rt.VmRef) -> None:
        self._program, self._commands = program, commands.deref(rt.HalCommandBuffer)
        self._done, self._numbers = program.device.create_semaphore(0), itertools.count(1)

    def __call__(self) -> None:
        done, number, patience = self._done, next(self._numbers), time.perf_counter() + _POLLING_S
        self._program.device.queue_execute(self._commands, (), ((done, number),))
        try:
            # Being woken takes tens of microseconds. CUDA's own waits poll too.
            while done.query() < number and time.perf_counter() < patience:
                _yield_core()
        finally:
            done.wait(number)


@cache
def element_type(dtype: np.dtype) -> int:
    kind = "BFLOAT" if dtype.name == "bfloat16" else _KINDS[dtype.kind]
    return int(getattr(rt.HalElementType, f"{kind}_{8 * dtype.itemsize}"))


def upload(device: rt.HalDevice, array: np.ndarray) -> rt.HalBufferView:
    """A copy of a contiguous array in the device's memory."""
    buffer = device.allocator.allocate_buffer_copy(_MEMORY, _USAGE, device, array.reshape(-1).view(_BYTE))
    return rt.HalBufferView(buffer, array.shape, element_type(array.dtype))


def download(device: rt.HalDevice, view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
    """A copy of a buffer of any device."""
    if not view.byte_length:
        return np.empty(view.shape, dtype)
    # IREE's `to_host` pins an array, and unpins it on another thread. By then its memory may be the next one's.
    staged = device.allocator.allocate_buffer(_READ_BACK_MEMORY, _HOST_USAGE, view.get_buffer().byte_length())
    on_host = rt.HalBufferView(staged, view.shape, view.element_type)
    copy(device, view, on_host)
    return mapped(on_host, dtype).copy()


def clone(device: rt.HalDevice, view: rt.HalBufferView) -> rt.HalBufferView:
    buffer = device.allocator.allocate_buffer(_MEMORY, _USAGE, view.byte_length)
    cloned = rt.HalBufferView(buffer, view.shape, view.element_type)
    copy(device, view, cloned)
    return cloned


def copy(device: rt.HalDevice, source: rt.HalBufferView, target: rt.HalBufferView) -> None:
    done = device.create_semaphore(0)
    device.queue_copy(source.get_buffer(), target.get_buffer(), [], [(done, 1)])
    rt.HalFence.create_at(done, 1).wait()


def share(device: rt.HalDevice, array: np.ndarray) -> rt.HalBufferView:
    """A contiguous array as a buffer of a CPU device: its own memory where that is aligned, or else a copy."""
    return _in_place(device, array) if _can_be_shared(array) else upload(device, array)


def _in_place(device: rt.HalDevice, array: np.ndarray) -> rt.HalBufferView:
    buffer = device.allocator.import_host_allocation(array.reshape(-1).view(_BYTE), _HOST_MEMORY, _HOST_USAGE)
    return rt.HalBufferView(buffer, array.shape, element_type(array.dtype))


def _can_be_shared(array: np.ndarray) -> bool:
    return array.flags.writeable and not address_of(array) % ALIGNMENT


class Staging:
    """Memory for inputs that cannot be shared, kept from call to call. New pages would cost more than the copy."""

    def __init__(self, device: rt.HalDevice) -> None:
        self._device = device
        self._kept: dict[int, tuple[np.ndarray, rt.HalBufferView]] = {}

    def share(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[rt.HalBufferView]]:
        """The arrays that the device will read, and their buffers. Both hold until the next call."""
        pairs = [
            (array, _in_place(self._device, array)) if _can_be_shared(array) else self._copied(place, array)
            for place, array in enumerate(arrays)
        ]
        return [array for array, _ in pairs], [view for _, view in pairs]

    def _copied(self, place: int, array: np.ndarray) -> tuple[np.ndarray, rt.HalBufferView]:
        if place not in self._kept or self._kept[place][0].shape != array.shape:
            memory = aligned_empty(array.shape, array.dtype)
            self._kept[place] = memory, _in_place(self._device, memory)
        np.copyto(self._kept[place][0], array)
        return self._kept[place]


def mapped(view: rt.HalBufferView, dtype: np.dtype) -> np.ndarray:
    """The memory of a CPU device's buffer, which the array keeps alive."""
    return view.map().asarray([view.byte_length], _BYTE).view(dtype).reshape(view.shape)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array that `share` does not copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, _BYTE)
    start = -address_of(memory) % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
