"""Whole modules side by side: each is compiled, checked against the model and timed, away from this process.

A module is as large as its weights, so it stays in a file. Only a cluster is sent the contents.
"""

import hashlib
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.pipeline.binding import can_bind
from korch.pipeline.cache import Cache
from korch.pipeline.compiler import IREE_VERSION, CompileError, iree_compile
from korch.pipeline.devices import Device
from korch.pipeline.digests import module_digest
from korch.pipeline.replay import REPLAY_FORMAT, compile_replayed
from korch.pipeline.runtime import Module
from korch.pipeline.spool import Spool
from korch.pipeline.timing import take_turns
from korch.pipeline.weights import WeightStore
from korch.pipeline.workers import Failure, Workers

_COMPILE_LIMIT_S = 1800
_RUN_LIMIT_S = 300
_TIMING_S = 0.3
_FAR_BEHIND = 4


@dataclass(frozen=True)
class Source:
    """A module that changes no more."""

    module: ir.Operation
    weights: WeightStore | None = None  # Where its weights lie, if not in memory.

    @cached_property
    def digest(self) -> str:
        digest = module_digest(self.module)
        self._unload()
        return digest

    def bytecode(self) -> Spool:
        spool = Spool()
        with spool.writing() as file:
            self.module.write_bytecode(file)
        self._unload()
        return spool

    def _unload(self) -> None:
        if self.weights:
            self.weights.unload()


@dataclass(frozen=True)
class _Compilation:
    source: Path | bytes
    output: Path | None  # With none, the code is the job's result.
    flags: Sequence[str]
    replayed: bool
    limit_s: float | None


def _compile(job: _Compilation) -> bytes | str:
    try:
        if job.replayed:
            return compile_replayed(job.source, job.flags, job.output)
        return iree_compile(job.source, job.flags, job.limit_s, job.output)
    except (CompileError, Unsupported) as error:
        return str(error)


@dataclass(frozen=True)
class _Heat:
    modules: Sequence[Path | bytes]
    inputs: Sequence[np.ndarray]
    archive: Path | None
    resident: bool  # Whether to leave the transfers to and from the device out of the time.


def _outputs(heat: _Heat) -> list[np.ndarray]:
    return [np.array(output) for output in Module(heat.modules[0], archive=heat.archive).run(heat.inputs)]


def _timed_call(module: Module, heat: _Heat) -> Callable[[], object]:
    if not heat.resident or not can_bind(module.signature):
        return partial(module.run, heat.inputs)
    bound = module.bind()
    for resident, array in zip(bound.inputs, heat.inputs):
        resident.write(array)
    return bound.run


def _times(heat: _Heat) -> list[float]:
    modules = [Module(vmfb, archive=heat.archive) for vmfb in heat.modules]
    calls = {str(number): _timed_call(module, heat) for number, module in enumerate(modules)}
    # The better of two calls is enough for a module that is far behind.
    times = {name: min(timeit.repeat(call, number=1, repeat=2)) * 1e6 for name, call in calls.items()}
    close = {name: call for name, call in calls.items() if times[name] < _FAR_BEHIND * min(times.values())}
    return list((times | {name: timing.median_us for name, timing in take_turns(close, _TIMING_S).items()}).values())


@dataclass(frozen=True)
class Contest:
    """A step that fails gives the reason, as a string."""

    device: Device
    workers: Workers
    cache: Cache
    inputs: Sequence[np.ndarray]
    mishaps: list[Failure] = field(default_factory=list)  # The failures for which the machine may be to blame.

    def compile(self, source: Source, limit_s: float | None = None, replayed: bool = False) -> Spool | str:
        return self.compile_with(source, [()], limit_s, replayed)[0]

    def compile_with(
        self, source: Source, extra_flags: Sequence[Sequence[str]], limit_s: float | None, replayed: bool = False
    ) -> list[Spool | str]:
        """Once for each set of flags, in parallel."""
        flag_sets = [(*self.device.flags, *each) for each in extra_flags]
        keys = [self._key(source, flags, replayed) for flags in flag_sets]
        codes: dict[int, Spool | str] = {index: code for index, key in enumerate(keys) if (code := self._recall(key))}
        outputs = {index: Spool() for index in range(len(keys)) if index not in codes}
        if outputs:
            bytecode = source.bytecode()
            sent, missing = self._sent(bytecode), list(outputs)
            jobs = [
                _Compilation(sent, output.path if self.workers.are_local else None, flag_sets[index], replayed, limit_s)
                for index, output in outputs.items()
            ]
            for position, result in self.workers.map(_compile, jobs, timeout_s=_COMPILE_LIMIT_S, alone=False):
                index = missing[position]
                codes[index] = self._keep(keys[index], outputs[index], result)
        return [codes[index] for index in range(len(keys))]

    def _key(self, source: Source, flags: Sequence[str], replayed: bool) -> str:
        salt = f"{IREE_VERSION}{flags}{self.device.name}{self.device.features}{replayed * REPLAY_FORMAT}"
        return f"module:{source.digest}:{hashlib.sha256(salt.encode()).hexdigest()}"

    def _recall(self, key: str) -> Spool | None:
        code = Spool()
        with code.writing() as file:
            return code if self.cache.get_file(key, file) else None

    def _keep(self, key: str, output: Spool, result: bytes | str | Failure) -> Spool | str:
        if not isinstance(result, bytes):
            return self._reason(result) if isinstance(result, Failure) else result
        with output.writing() as file:
            file.write(result)  # Nothing, from a local worker.
        self.cache.put_file(key, output.path)
        return output

    def _sent(self, file: Spool) -> Path | bytes:
        return file.path if self.workers.are_local else file.path.read_bytes()

    def _reason(self, failure: Failure) -> str:
        if failure.transient:
            self.mishaps.append(failure)
        return failure.reason

    def _run(self, function: Callable[[_Heat], list], modules: Sequence[Spool], archive: Spool | None) -> list | str:
        heat = _Heat(
            list(map(self._sent, modules)), self.inputs, archive.path if archive else None, self.device.replays
        )
        ((_, result),) = self.workers.map(function, [heat], timeout_s=_RUN_LIMIT_S, alone=True)
        return self._reason(result) if isinstance(result, Failure) else result

    def outputs(self, vmfb: Spool, archive: Spool | None = None) -> list[np.ndarray] | str:
        return self._run(_outputs, [vmfb], archive)

    def times_us(self, modules: Mapping[str, Spool], archive: Spool | None = None) -> dict[str, float]:
        times = self._run(_times, list(modules.values()), archive)
        return {} if isinstance(times, str) else dict(zip(modules, times))

    def replay(
        self,
        source: Source,
        unreplayed: Spool,
        fault_of: Callable[[list[np.ndarray]], str | None] | None,
        is_timed: bool,
        archive: Spool | None = None,
    ) -> Spool | str:
        """The replayed form of a module, if it is right and no slower. With no `fault_of` it is not run."""
        code = self.compile(source, replayed=True)
        if isinstance(code, str) or fault_of is None:
            return code
        outputs = self.outputs(code, archive)
        if fault := outputs if isinstance(outputs, str) else fault_of(outputs):
            return fault
        if not is_timed:
            return code
        times = self.times_us({"replayed": code, "unreplayed": unreplayed}, archive)
        if not times:
            return "it failed while it was timed"
        return code if times["replayed"] <= times["unreplayed"] else "it was slower"
