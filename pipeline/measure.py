"""The oracle that asks a device: cached answers first, then workers that compile in parallel and measure alone."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.codegen.stock import StockGenerator
from korch.passes.codegen.workload import workload
from korch.passes.selection.oracle import Oracle, Outcome, Trial
from korch.passes.tuning.features import features
from korch.pipeline import trial as worker
from korch.pipeline.cache import Cache, Measurement
from korch.pipeline.compiler import IREE_VERSION
from korch.pipeline.devices import Device
from korch.pipeline.digests import package_digest
from korch.pipeline.workers import Failure, Workers

Progress = Callable[[str, int, int], None]

DEFAULT_BUDGETS_S = {"cpu": 200.0, "cuda": 80.0}  # With what follows the search, five minutes and two.
_COMPILE_LIMIT_S = 90
_RUN_LIMIT_S = 60
_COMPILED_TOGETHER = 6
# Timed alone on a CPU, a kernel finds its tensors where it left them. In a model another core has often had them since.
_HANDOVER_US_PER_BYTE = 8e-6
_BATCH = 48  # Trials between looks at the clock, and the most that an interrupt leaves compiled but unmeasured.


def compiler_version() -> str:
    """IREE's, and a digest of our generators: a measurement holds only for the code that they wrote then."""
    return f"{IREE_VERSION}+{package_digest('korch.passes.codegen')[:8]}"


class DeviceOracle(Oracle):
    measures: ClassVar[bool] = True

    def __init__(self, device: Device, workers: Workers, cache: Cache, deadline: float, progress: Progress) -> None:
        self._device, self._workers, self._cache = device, workers, cache
        self._deadline, self._progress = deadline, progress
        self._codes: dict[worker.Build, bytes | str | Failure] = {}
        self._asked = self._answered = 0
        self.measured = 0  # Trials that the cache did not answer.
        self.rows: list[tuple[str, str, str, str]] = []  # Where the cache would have each trial that was asked for.

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        self.rows += map(self._row, trials)
        outcomes = [self._recall(trial) for trial in trials]
        missing = [index for index, outcome in enumerate(outcomes) if outcome is None]
        self._asked += len(missing)
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            for index, outcome in zip(batch, self._try([trials[index] for index in batch], optional)):
                outcomes[index] = outcome
        return outcomes

    @property
    def has_time_to_spare(self) -> bool:
        """Never under the default budget, so that a faster second run searches no deeper."""
        return self._deadline - time.monotonic() > DEFAULT_BUDGETS_S[self._device.target.backend]

    def _is_late(self, optional: bool) -> bool:
        return optional and time.monotonic() > self._deadline

    def _row(self, trial: Trial) -> tuple[str, str, str, str]:
        return trial.kernel.key, str(trial.implementation), self._device.name, compiler_version()

    def _recall(self, trial: Trial) -> Outcome | None:
        known = self._cache.get(*self._row(trial))
        return Outcome(known.latency_us, known.failure, known.features.get("noise", 0.01)) if known else None

    def _record(self, trial: Trial, result: Outcome | Failure) -> Outcome:
        outcome = Outcome(None, result.reason) if isinstance(result, Failure) else result
        if outcome.latency_us is not None:
            outcome = replace(outcome, latency_us=outcome.latency_us + self._handover_us(trial.kernel))
        if not (isinstance(result, Failure) and result.transient):
            generator = generators(self._device.target)[trial.implementation.generator]
            known = features(trial.kernel, generator, trial.implementation.config) | {"noise": outcome.noise}
            self._cache.put(*self._row(trial), Measurement(outcome.latency_us, outcome.failure, known))
        self._answered += 1
        self.measured += 1
        self._progress("Measuring kernels", self._answered, self._asked)
        return outcome

    def _handover_us(self, kernel: Kernel) -> float:
        is_shared = self._device.target.backend == "cpu" and self._device.target.processors > 1
        return workload(kernel).activation_bytes * _HANDOVER_US_PER_BYTE * is_shared

    def _build_of(self, kernel: Kernel, implementation: Implementation) -> worker.Build:
        return worker.Build(kernel, implementation, self._device, worker.repeats_for(kernel, self._device))

    def _try(self, trials: Sequence[Trial], optional: bool) -> list[Outcome | None]:
        outcomes: list[Outcome | None] = [None] * len(trials)
        if self._is_late(optional):
            return outcomes
        builds = [self._build_of(trial.kernel, trial.implementation) for trial in trials]
        rivals = [trial.rival and self._build_of(trial.kernel, trial.rival[0]) for trial in trials]
        self._compile([each for pair in zip(rivals, builds) for each in pair if each], optional)

        runs = {}
        for index, (trial, build, rival) in enumerate(zip(trials, builds, rivals)):
            code, rival_code = self._codes.get(build), rival and self._codes.get(rival)
            if isinstance(code, bytes):
                runs[index] = worker.Run(trial.kernel, self._device, build.repeats, code, entries=(build.entry,))
                if isinstance(rival_code, bytes) and trial.rival and rival:
                    against = rival_code, trial.rival[1] - self._handover_us(trial.kernel)
                    runs[index] = replace(runs[index], rival=against, entries=(build.entry, rival.entry))
            elif code is not None:
                outcomes[index] = self._record(trial, code if isinstance(code, Failure) else Outcome(None, code))
        indices = list(runs)
        if self._device.replays:  # A kernel that does not pass here, for whatever reason, is judged when it runs alone.
            for position, is_right in self._workers.map(
                worker.rehearse, runs.values(), timeout_s=_RUN_LIMIT_S, alone=False
            ):
                runs[indices[position]] = replace(runs[indices[position]], is_checked=is_right is True)
        for position, result in self._workers.map(worker.run, runs.values(), timeout_s=_RUN_LIMIT_S, alone=True):
            if isinstance(result, Failure) and self._device.driver == "cuda":  # Others may have filled the GPU.
                result = replace(result, transient=True)
            outcomes[indices[position]] = self._record(trials[indices[position]], result)
        return outcomes

    def _compile(self, builds: Sequence[worker.Build], optional: bool) -> None:
        jobs = []
        for build in dict.fromkeys(builds):
            if code := self._codes.get(build) or self._cache.get_blob(self._code_key(build)):
                self._codes[build] = code
            else:
                jobs.append(build)
        batches = _batches(jobs)
        while batches:
            sent, batches = batches, []
            for index, code in self._workers.map(worker.build_together, sent, timeout_s=_COMPILE_LIMIT_S, alone=False):
                if isinstance(code, bytes) or len(sent[index]) == 1:
                    self._keep(sent[index], code)
                else:  # One of them is at fault.
                    batches += [[build] for build in sent[index]]
                if self._is_late(optional):
                    return

    def _keep(self, builds: Sequence[worker.Build], code: bytes | str | Failure) -> None:
        for build in builds:
            self._codes[build] = code
            if isinstance(code, bytes):
                self._cache.put_blob(self._code_key(build), code)

    def _code_key(self, build: worker.Build) -> str:
        parts = build.kernel.key, build.implementation, build.repeats, self._device.name, self._device.features
        return f"trial:{compiler_version()}:{hashlib.sha256(str(parts).encode()).hexdigest()}"


def _batches(builds: Sequence[worker.Build]) -> list[list[worker.Build]]:
    """Half of a small module's compile time is the same whatever it holds. IREE's generator may hang: it goes alone.

    So does a kernel for a GPU, whose driver compiles the whole module in each process that loads it.
    """
    alike: dict[object, list[worker.Build]] = defaultdict(list)
    for build in builds:
        goes_alone = build.device.replays or build.implementation.generator == StockGenerator.name
        alike[build if goes_alone else build.repeats].append(build)
    counts = [(each, math.ceil(len(each) / _COMPILED_TOGETHER)) for each in alike.values()]
    return sorted((each[start::count] for each, count in counts for start in range(count)), key=len, reverse=True)
