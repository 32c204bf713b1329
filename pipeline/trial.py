"""What a worker does with one implementation of a kernel: compile it, check it and time it."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import iree.runtime as rt
import numpy as np

from korch.dialects.errors import Unsupported
from korch.dialects.expr import axes_of
from korch.dialects.kernel import Kernel
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import load
from korch.dialects.tensor import NUMPY_TYPES, Tensor
from korch.dialects.writer import value_name
from korch.passes.candidates.forming import place
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators, own_generator
from korch.passes.codegen.workload import workload
from korch.passes.lower import symbol_for
from korch.passes.selection.oracle import Outcome
from korch.pipeline import hal
from korch.pipeline.binding import APPEND, BEGIN, END
from korch.pipeline.check.kernel import find_fault, make_inputs, poison
from korch.pipeline.compiler import CompileError, iree_compile
from korch.pipeline.devices import Device
from korch.pipeline.replay import compile_replayed

Function = Callable[[list[object]], object]

_CALL_US = 1000  # A short kernel is repeated within a call for about this long, to drown the call's own cost.
_MAX_REPEATS = 64
_COLD_BYTES = 1 << 18  # Weights of this size are timed where no cache holds them, as in a whole model.
_CACHE_BYTES = 96 << 20  # More than any cache that a core or a GPU can use.
_TIMING_US, _MIN_CALLS, _MAX_CALLS = 20_000, 7, 15
# Outside load only adds time. So a low quantile counts, and a median this far above the minimum means measuring again.
_QUANTILE, _DISTURBED, _ATTEMPTS = 0.15, 1.15, 3
_QUICK = ("--verify=false", "--mlir-disable-threading")  # A third less compile time, for the same code.
_ENTRY = "trial"
_GUARD = 1024  # Elements of poison after an output, which show a store out of bounds.


@dataclass(frozen=True)
class Build:
    kernel: Kernel
    implementation: Implementation
    device: Device
    repeats: int

    @property
    def entry(self) -> str:
        return f"{_ENTRY}_{symbol_for(self.kernel, self.implementation)}"


@dataclass(frozen=True)
class Run:
    kernel: Kernel
    device: Device
    repeats: int
    code: bytes
    rival: tuple[bytes, float] | None = None  # Other code for the kernel, and its known latency.
    entries: tuple[str, ...] = (_ENTRY, _ENTRY)  # How the names of the function and of its rival's begin.
    is_checked: bool = False  # By a rehearsal.


def repeats_for(kernel: Kernel, device: Device) -> int:
    """Repeats find the weights in the cache, so a kernel with large ones gets as few as will do."""
    try:
        expected_us = own_generator(device.target, kernel).estimate_us(kernel)
    except Unsupported:
        return 1
    shares_weights = not device.replays and workload(kernel).weight_bytes >= _COLD_BYTES
    wanted_us = _CALL_US / 5 if shares_weights else _CALL_US
    # Few counts are in use, since only trials with the same one are compiled together.
    return min(_MAX_REPEATS, 4 ** (int(wanted_us / expected_us).bit_length() // 2))


def build_together(jobs: Sequence[Build]) -> bytes | str:
    """One module with the `entry` of each job, or why there is none. An entry writes to buffers that it is given.

    The jobs have the same repeats, and a device that replays takes one.
    """
    device = jobs[0].device
    try:
        text = "\n".join(map(_module_text, jobs))
        if device.replays:  # Its repeats are recorded when it runs.
            return compile_replayed(text, [*device.flags, *_QUICK])
        return iree_compile(
            text, [*device.flags, *_QUICK, f"--iree-hal-benchmark-dispatch-repeat-count={jobs[0].repeats}"]
        )
    except (Unsupported, CompileError) as error:
        return str(error)


def _module_text(job: Build) -> str:
    kernel, symbol = job.kernel, symbol_for(job.kernel, job.implementation)
    generator = generators(job.device.target)[job.implementation.generator]
    arguments = [f"{value_name(tensor)}: {tensor.type}" for tensor in kernel.inputs]
    arguments += [f"%out{n}: !hal.buffer {{iree.abi.output = {n} : index}}" for n in range(len(kernel.outputs))]
    types = ", ".join(tensor.type for tensor in kernel.outputs)
    return f"""{generator.executable(kernel, job.implementation.config, symbol)}
util.func public @{job.entry}({", ".join(arguments)}) -> ({types}) {{
{generator.call(kernel, job.implementation.config, symbol)}
util.return {", ".join(map(value_name, kernel.outputs))} : {types}
}}"""


class _FirstCall:
    """A kernel's buffers, after one call on made-up inputs and poisoned outputs."""

    def __init__(self, job: Run) -> None:
        self._job, device = job, _open(job.device)
        self.inputs = make_inputs(job.kernel, np.random.default_rng(0))
        self.views = [hal.upload(device, array) for array in self.inputs]
        self._guarded = [
            hal.upload(device, poison(replace(out, shape=(out.size + _GUARD,)))) for out in job.kernel.outputs
        ]
        self.storage = [view.get_buffer() for view in self._guarded]
        self.function = _load(job.code, job.device, job.entries[0])
        self.took_us = _take_turns([self.function], [[*self.views, *self.storage]], 1).item()

    def fault(self) -> str | None:
        kernel, device, outputs = self._job.kernel, self._job.device, []
        for tensor, view in zip(kernel.outputs, self._guarded):
            array = hal.download(_open(device), view, NUMPY_TYPES[tensor.dtype])
            if array[tensor.size :].tobytes() != poison(replace(tensor, shape=(_GUARD,))).tobytes():
                return "it stores outside its output"
            outputs.append(array[: tensor.size].reshape(tensor.shape))
        return find_fault(kernel, self.inputs, outputs, device.target.precision)


def rehearse(job: Run) -> bool:
    """Whether the kernel is right. This needs no quiet, and leaves the kernel compiled in the CUDA driver's cache."""
    return _FirstCall(job).fault() is None


def run(job: Run) -> Outcome:
    first = _FirstCall(job)
    if not job.is_checked and (fault := first.fault()):
        return Outcome(None, f"wrong result: {fault}")

    call_us, launch_us = _overheads_us(job.device)
    before: Callable[[], object] | None = None
    if job.device.replays:
        arguments = _with_cold_weights(job, first, job.repeats)
        codes = [job.code, job.rival[0]] if job.rival else [job.code]
        functions = [_recorded(code, job.device, arguments, job.repeats) for code in codes]
        before = _evict(job.device) if len(arguments) > 1 else None
        calls = _calls_for(_take_turns(functions[:1], arguments, 1).item())
    else:
        functions = [first.function, _load(job.rival[0], job.device, job.entries[1])] if job.rival else [first.function]
        calls = _calls_for(first.took_us)
        arguments = _with_cold_weights(job, first, calls * len(functions))
    latencies = np.empty((len(functions), 0))
    for _ in range(_ATTEMPTS):
        samples = np.maximum((_take_turns(functions, arguments, calls, before) - call_us) / job.repeats, launch_us)
        latencies = np.hstack([latencies, samples])
        if (np.median(samples, 1) < _DISTURBED * latencies.min(1)).all():
            break
    typical_us, *rival_us = map(float, np.quantile(latencies, _QUANTILE, axis=1))
    noise = max(map(_noise, latencies))
    if job.rival is None:
        return Outcome(typical_us, noise=noise)
    known_us, ratio = job.rival[1], typical_us / rival_us[0]
    if ratio > 1 - noise:
        return Outcome(known_us * max(ratio, 1), noise=noise)
    # A rival that was disturbed just now must not make this one look faster than it ever ran.
    return Outcome(min(typical_us, max(known_us * ratio, float(latencies[0].min()) / _DISTURBED)), noise=noise)


def _open(device: Device) -> rt.HalDevice:
    return hal.get_device(device.driver, device.target.processors, device.replays)


def _calls_for(call_us: float) -> int:
    return int(np.clip(_TIMING_US / call_us, _MIN_CALLS, _MAX_CALLS))


@lru_cache(maxsize=2)  # A trial's, and its rival's.
def _program(code: bytes, device: Device) -> hal.Program:
    return hal.Program(hal.open_module(code), _open(device))


def _load(code: bytes, device: Device, entry: str = _ENTRY) -> Function:
    program = _program(code, device)
    return program.function(min((each for each in program.exports if each.startswith(entry)), key=len))


def _recorded(code: bytes, device: Device, arguments: Sequence[list[object]], repeats: int) -> Function:
    """A call that submits `repeats` launches as one recording, as a model does. Each takes the next of `arguments`."""
    program = _program(code, device)
    commands, append = program.function(BEGIN)([]), program.function(APPEND)
    for each in itertools.islice(itertools.cycle(arguments), repeats):
        append([*each, *commands])
    program.function(END)(commands)
    submit = hal.Recording(program, *commands)
    submit()  # The first submission uploads a CUDA graph.
    return lambda _: submit()


def _with_cold_weights(job: Run, first: _FirstCall, calls: int) -> list[list[object]]:
    """Arguments for successive calls. Each has its own copy of the large weights, until those overflow the cache."""
    is_cold = [tensor.constant and _COLD_BYTES <= tensor.nbytes <= _CACHE_BYTES for tensor in job.kernel.inputs]
    size = sum(array.nbytes for array, cold in zip(first.inputs, is_cold) if cold)
    if not size:
        return [[*first.views, *first.storage]]
    device = _open(job.device)
    copies = [
        [hal.clone(device, view) if cold else view for view, cold in zip(first.views, is_cold)]
        for _ in range(min(calls, math.ceil(_CACHE_BYTES / size)))
    ]
    _evict(job.device)()
    return [[*views, *first.storage] for views in copies]


@cache
def _evict(device: Device) -> Callable[[], object]:
    """A call that pushes everything else out of the device's caches."""
    function, arguments = _copier(device, _CACHE_BYTES // 8, 1)
    return lambda: function(arguments)


def _copier(device: Device, size: int, repeats: int) -> tuple[Function, list[object]]:
    source, copy = Tensor(0, (size,), "f32"), Tensor(1, (size,), "f32")
    kernel = place([Primitive(copy, load(source, axes_of(copy.shape)))], [copy]).kernel
    generator = next(iter(generators(device.target).values()))
    implementation = Implementation.of(generator.name, generator.seeds(kernel)[0])
    code = build_together([Build(kernel, implementation, device, repeats)])
    if isinstance(code, str):
        raise CompileError(code)
    first, second = (hal.upload(_open(device), np.ones(size, np.float32)) for _ in range(2))
    arguments = [first, second.get_buffer()]
    return _recorded(code, device, [arguments], repeats) if device.replays else _load(code, device), arguments


def _take_turns(
    functions: Sequence[Function],
    arguments: Sequence[list[object]],
    calls: int,
    before: Callable[[], object] | None = None,
) -> np.ndarray:
    """Microseconds, by function and call."""
    times, supply = np.empty((len(functions), calls)), itertools.cycle(arguments)
    for call, (number, function) in itertools.product(range(calls), enumerate(functions)):
        if before:
            before()
        start = time.perf_counter()
        function(next(supply))
        times[number, call] = (time.perf_counter() - start) * 1e6
    return times


def _noise(samples: np.ndarray) -> float:
    low, middle, high = np.quantile(samples, [0.25, 0.5, 0.75])
    return max(0.003, float((high - low) / middle / np.sqrt(len(samples))))


@cache
def _overheads_us(device: Device) -> tuple[float, float]:
    """What a call costs beside its dispatches, and what the smallest dispatch costs."""
    (once, arguments), (many, _) = (_copier(device, 8, repeats) for repeats in (1, _MAX_REPEATS + 1))
    once_us, many_us = np.quantile(_take_turns([once, many], [arguments], 100), _QUANTILE, axis=1)
    launch_us = max(float(many_us - once_us) / _MAX_REPEATS, 0.1)
    return float(once_us) - launch_us, launch_us
