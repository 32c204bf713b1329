"""Whole modules side by side: each is compiled, checked against the model and timed, away from this process."""

import hashlib
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from korch.dialects.errors import Unsupported
from korch.pipeline.binding import can_bind
from korch.pipeline.cache import Cache
from korch.pipeline.compiler import IREE_VERSION, CompileError, iree_compile
from korch.pipeline.devices import Device
from korch.pipeline.replay import REPLAY_FORMAT, compile_replayed
from korch.pipeline.runtime import Module
from korch.pipeline.timing import take_turns
from korch.pipeline.workers import Failure, Workers

_COMPILE_LIMIT_S = 1800
_RUN_LIMIT_S = 300
_TIMING_S = 0.3
_FAR_BEHIND = 4


def _compile(job: tuple[bytes, Sequence[str], bool, float | None]) -> bytes | str:
    source, flags, replayed, limit_s = job
    try:
        return compile_replayed(source, flags) if replayed else iree_compile(source, flags, limit_s)
    except (CompileError, Unsupported) as error:
        return str(error)


@dataclass(frozen=True)
class _Heat:
    modules: Sequence[bytes]
    inputs: Sequence[np.ndarray]
    archive: str | None = None
    resident: bool = False  # Whether to leave the transfers to and from the device out of the time.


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

    def compile(
        self,
        sources: Mapping[str, bytes],
        extra_flags: Mapping[str, Sequence[str]] | None = None,
        limits_s: Mapping[str, float] | None = None,
        replayed: bool = False,
    ) -> dict[str, bytes | str]:
        flags = {name: (*self.device.flags, *(extra_flags or {}).get(name, ())) for name in sources}
        keys = {}
        for name, source in sources.items():
            salt = f"{IREE_VERSION}{flags[name]}{self.device.name}{self.device.features}{replayed * REPLAY_FORMAT}"
            keys[name] = f"module:{hashlib.sha256(source).hexdigest()}:{hashlib.sha256(salt.encode()).hexdigest()}"
        codes: dict[str, bytes | str] = {name: blob for name in sources if (blob := self.cache.get_blob(keys[name]))}
        names = [name for name in sources if name not in codes]
        jobs = [(sources[name], flags[name], replayed, (limits_s or {}).get(name)) for name in names]
        for index, code in self.workers.map(_compile, jobs, timeout_s=_COMPILE_LIMIT_S, alone=False):
            codes[names[index]] = code.reason if isinstance(code, Failure) else code
            if isinstance(code, bytes):
                self.cache.put_blob(keys[names[index]], code)
        return codes

    def outputs(self, vmfb: bytes, archive: str | None = None) -> list[np.ndarray] | str:
        heat = _Heat([vmfb], self.inputs, archive)
        ((_, result),) = self.workers.map(_outputs, [heat], timeout_s=_RUN_LIMIT_S, alone=True)
        return result.reason if isinstance(result, Failure) else result

    def times_us(self, modules: Mapping[str, bytes], archive: str | None = None) -> dict[str, float]:
        heat = _Heat(list(modules.values()), self.inputs, archive, self.device.replays)
        ((_, result),) = self.workers.map(_times, [heat], timeout_s=_RUN_LIMIT_S, alone=True)
        return {} if isinstance(result, Failure) else dict(zip(modules, result))

    def replay(
        self,
        source: bytes,
        unreplayed: bytes,
        fault_of: Callable[[list[np.ndarray]], str | None] | None,
        is_timed: bool,
        archive: str | None = None,
    ) -> bytes | str:
        """The replayed form of a module, if it is right and no slower. With no `fault_of` it is not run."""
        code = self.compile({"replayed": source}, replayed=True)["replayed"]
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
