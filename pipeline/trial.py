"""What a worker does with one implementation of a kernel: compile it, check it and time it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import iree.runtime as rt
import numpy as np

from korch.dialects.errors import Unsupported
from korch.dialects.expr import axes_of
from korch.dialects.kernel import Kernel
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import load
from korch.dialects.tensor import NUMPY_TYPES, Tensor, is_float
from korch.dialects.writer import value_name
from korch.passes.candidates.forming import place
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.codegen.workload import workload
from korch.passes.lower import symbol_for
from korch.passes.selection.oracle import Outcome
from korch.pipeline import hal
from korch.pipeline.check.kernel import find_fault, make_inputs, poison
from korch.pipeline.compiler import CompileError, iree_compile
from korch.pipeline.devices import Device

Function = Callable[[list[object]], object]

_CALL_US = 1000  # A short kernel is repeated within a call for about this long, to drown the call's own cost.
_MAX_REPEATS = 64
_COLD_BYTES = 1 << 18  # Weights of this size are taken from a pool that no cache holds, as in a whole model.
_POOL_BYTES = 192 << 20
_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.03, 5, 25
_GUARD_BYTES = 4096  # Poison on both sides of an output shows a store out of bounds.


@dataclass(frozen=True)
class Build:
    kernel: Kernel
    implementation: Implementation
    device: Device
    repeats: int


@dataclass(frozen=True)
class Run:
    kernel: Kernel
    device: Device
    repeats: int
    code: bytes
    rival: tuple[bytes, float] | None = None  # Other code for the kernel, and its known latency.


def repeats_for(kernel: Kernel, device: Device) -> int:
    """Repeats find the weights in the cache, so a kernel with large ones gets as few as will do."""
    try:
        expected_us = next(iter(generators(device.target).values())).estimate_us(kernel)
    except Unsupported:
        return 1
    wanted_us = _CALL_US / 5 if workload(kernel).weight_bytes >= _COLD_BYTES else _CALL_US
    return min(_MAX_REPEATS, 1 << max(0, int(wanted_us / expected_us).bit_length() - 1))


def build(job: Build) -> bytes | str:
    """A module that runs the kernel into buffers that it is given, or why there is none."""
    kernel, symbol = job.kernel, symbol_for(job.kernel, job.implementation)
    generator = generators(job.device.target)[job.implementation.generator]
    arguments = [f"{value_name(tensor)}: {tensor.type}" for tensor in kernel.inputs]
    arguments += [f"%out{n}: !hal.buffer {{iree.abi.output = {n} : index}}" for n in range(len(kernel.outputs))]
    types = ", ".join(tensor.type for tensor in kernel.outputs)
    try:
        text = f"""{generator.executable(kernel, job.implementation.config, symbol)}
util.func public @trial({", ".join(arguments)}) -> ({types}) {{
{generator.call(kernel, symbol)}
util.return {", ".join(map(value_name, kernel.outputs))} : {types}
}}"""
        return iree_compile(text, [*job.device.flags, f"--iree-hal-benchmark-dispatch-repeat-count={job.repeats}"])
    except (Unsupported, CompileError) as error:
        return str(error)


def run(job: Run) -> Outcome:
    kernel, device = job.kernel, _open(job.device)
    inputs = make_inputs(kernel, np.random.default_rng(0))
    views = [hal.upload(device, array) for array in inputs]
    guarded = [hal.upload(device, _guarded_poison(tensor)) for tensor in kernel.outputs]
    storage = [view.get_buffer().create_view(_GUARD_BYTES, out.nbytes) for view, out in zip(guarded, kernel.outputs)]
    functions = [_load(job.code, job.device)]
    functions[0]([*views, *storage])
    found = [hal.download(device, view, NUMPY_TYPES[out.dtype]) for view, out in zip(guarded, kernel.outputs)]
    if fault := _fault(job, inputs, found):
        return Outcome(None, f"wrong result: {fault}")

    if job.rival:
        functions.append(_load(job.rival[0], job.device))
    pool = _weight_pool(job.device)
    samples = _take_turns(functions, lambda: [*map(pool.cold, kernel.inputs, views), *storage])
    call_us, launch_us = _overheads_us(job.device)
    latencies = np.maximum((samples - call_us) / job.repeats, launch_us)
    if job.rival:
        ratios = latencies[0] / latencies[1]
        return Outcome(job.rival[1] * float(np.median(ratios)), noise=_noise(ratios))
    return Outcome(float(np.quantile(latencies[0], 0.2)), noise=_noise(latencies[0]))  # Outside load only adds time.


def _open(device: Device) -> rt.HalDevice:
    return hal.get_device(device.driver, device.target.processors)


def _load(code: bytes, device: Device) -> Function:
    return hal.Program(hal.open_module(code), _open(device)).function("trial")


def _guarded_poison(tensor: Tensor) -> np.ndarray:
    return poison(replace(tensor, shape=(tensor.size * (tensor.nbytes + 2 * _GUARD_BYTES) // tensor.nbytes,)))


def _fault(job: Run, inputs: Sequence[np.ndarray], guarded: Sequence[np.ndarray]) -> str | None:
    outputs = []
    for tensor, array in zip(job.kernel.outputs, guarded):
        margin = _GUARD_BYTES // array.itemsize
        untouched = poison(replace(tensor, shape=(margin,))).tobytes()
        if array[:margin].tobytes() != untouched or array[-margin:].tobytes() != untouched:
            return "it stores outside its output"
        outputs.append(array[margin:-margin].reshape(tensor.shape))
    return find_fault(job.kernel, inputs, outputs, job.device.target.precision)


def _take_turns(functions: Sequence[Function], arguments: Callable[[], list[object]]) -> np.ndarray:
    """Microseconds, by function and call."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + _SECONDS * len(functions)
    while len(rounds) < _MIN_CALLS or (len(rounds) < _MAX_CALLS and time.perf_counter() < end):
        rounds.append([])
        for function in functions:
            given, start = arguments(), time.perf_counter()
            function(given)
            rounds[-1].append((time.perf_counter() - start) * 1e6)
    return np.transpose(rounds)


def _noise(samples: np.ndarray) -> float:
    low, middle, high = np.quantile(samples, [0.25, 0.5, 0.75])
    return max(0.003, float((high - low) / middle / np.sqrt(len(samples))))


@cache
def _overheads_us(device: Device) -> tuple[float, float]:
    """What a call costs beside its dispatches, and what the smallest dispatch costs."""
    source, copy = Tensor(0, (8,), "f32"), Tensor(1, (8,), "f32")
    kernel = place([Primitive(copy, load(source, axes_of(copy.shape)))], [copy]).kernel
    generator = next(iter(generators(device.target).values()))
    implementation = Implementation.of(generator.name, generator.seeds(kernel)[0])
    codes = [build(Build(kernel, implementation, device, repeats)) for repeats in (1, _MAX_REPEATS + 1)]
    functions = [_load(code, device) for code in codes if isinstance(code, bytes)]
    data = [hal.upload(_open(device), np.zeros(8, np.float32)) for _ in range(2)]
    samples = np.hstack([_take_turns(functions, lambda: [data[0], data[1].get_buffer()]) for _ in range(4)])
    once_us, many_us = np.quantile(samples, 0.2, axis=1)
    launch_us = max(float(many_us - once_us) / _MAX_REPEATS, 0.1)
    return float(once_us) - launch_us, launch_us


class _WeightPool:
    def __init__(self, device: Device) -> None:
        # Finite and normal as any float type.
        pattern = np.resize(np.random.default_rng(0).integers(0x2C00, 0x3800, 4099, np.uint16), _POOL_BYTES // 2)
        self._buffer = hal.upload(_open(device), pattern).get_buffer()
        self._next = 0

    def cold(self, tensor: Tensor, view: rt.HalBufferView) -> rt.HalBufferView:
        """For large weights, memory of the same size that has not been touched for long."""
        if not tensor.constant or not is_float(tensor.dtype) or not _COLD_BYTES <= tensor.nbytes <= _POOL_BYTES // 4:
            return view
        start = self._next if self._next + tensor.nbytes <= _POOL_BYTES else 0
        self._next = start + -(-tensor.nbytes // _GUARD_BYTES) * _GUARD_BYTES
        kind = hal.element_type(NUMPY_TYPES[tensor.dtype])
        return rt.HalBufferView(self._buffer.create_view(start, tensor.nbytes), tensor.shape, kind)


_weight_pool = cache(_WeightPool)
