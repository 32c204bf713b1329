"""Timing an optimized module beside stock IREE and the model's own frameworks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from korch.dialects.errors import KorchError
from korch.pipeline.cache import Cache
from korch.pipeline.check.module import Judge
from korch.pipeline.contest import Contest, Source
from korch.pipeline.devices import Device
from korch.pipeline.frontends.model import Model
from korch.pipeline.measure import Progress
from korch.pipeline.runtime import Module, describe
from korch.pipeline.timing import take_turns
from korch.pipeline.workers import Failure, LocalWorkers, Workers

OURS = "korch"
STOCK = "stock IREE"
BEST_STOCK = "stock IREE, best flags"
COMPILE_LIMIT_S = 300
TRIAL_LIMIT_S = 120
_TRIAL_S = 0.25

_FLAGS = {
    "O3": "--iree-opt-level=O3",
    "DT": "--iree-opt-data-tiling",
    "EARLY": "--iree-opt-experimental-early-data-tiling",
    "IM2COL": "--iree-global-opt-use-im2col-for-convs",
    "NHWC": "--iree-preprocessing-pass-pipeline="
    "builtin.module(util.func(iree-preprocessing-convert-conv-to-channels-last))",
}
_DEFAULT = "default"
_FLAG_SETS = {"cpu": ("DT EARLY", "O3 DT NHWC", "O3 DT NHWC IM2COL", "O3 DT EARLY IM2COL"), "cuda": ("O3",)}
# With its default limit, IREE refuses many of its own kernels.
_TARGET_FLAGS: dict[str, tuple[str, ...]] = {"cpu": ("--iree-llvmcpu-stack-allocation-limit=262144",), "cuda": ()}


@dataclass(frozen=True)
class Result:
    name: str
    latency_us: float | None = None
    error: float | None = None  # The worst relative L2 error of an output.
    fault: str | None = None  # Why it is wrong, or has no latency.
    flags: str | None = None


@dataclass(frozen=True)
class Report:
    device: str
    threads: int
    reference: str
    results: list[Result]


@dataclass(frozen=True)
class _Rival:
    call: Callable[[], object] | None
    fault: str | None = None
    flags: str | None = None


def bench(
    model: Model,
    ours: Module,
    device: Device,
    cache: Cache,
    seconds: float,
    progress: Progress,
    *,
    with_stock: bool = True,
) -> Report:
    """`model` is as it was imported, and gives the inputs."""
    judge = Judge(model, device.target.precision, cache)
    rivals = {OURS: _Rival(partial(ours.run, model.samples))}
    if with_stock:
        with LocalWorkers() as workers:
            rivals |= _stock_rivals(model, device, ours.threads, judge, workers, cache, progress)
    for name, peer in model.peers.items():
        try:
            rivals[name] = _Rival(peer(ours.threads))
        except KorchError as error:
            rivals[name] = _Rival(None, str(error))

    calls = {name: rival.call for name, rival in rivals.items() if rival.call}
    timings = take_turns(calls, seconds, progress=partial(progress, "Timing"))
    results = []
    for name, rival in rivals.items():
        if rival.call is None:
            results.append(Result(name, fault=rival.fault))
            continue
        outputs = _as_outputs(rival.call(), len(model.outputs))
        found = judge(outputs) if outputs and judge.expected is not None else None
        error_size = found.error if found and math.isfinite(found.error) else None
        results.append(Result(name, timings[name].median_us, error_size, found.fault if found else None, rival.flags))
    return Report(device.name, ours.threads, judge.reference_name, results)


def _as_outputs(result: object, count: int) -> list[np.ndarray] | None:
    """A peer may return a structure of its own, and then has no error to show."""
    if (
        isinstance(result, list | tuple)
        and len(result) == count
        and all(isinstance(each, np.ndarray) for each in result)
    ):
        return list(result)
    return None


def _stock_rivals(
    model: Model, device: Device, threads: int, judge: Judge, workers: Workers, cache: Cache, progress: Progress
) -> dict[str, _Rival]:
    """Each module first runs in a worker, because it may crash or hang. The best is the fastest that is right."""
    progress("Compiling stock IREE", 0, 0)
    backend = device.target.backend
    flags = {_DEFAULT: _TARGET_FLAGS[backend]}
    flags |= {name: (*flags[_DEFAULT], *map(_FLAGS.__getitem__, name.split())) for name in _FLAG_SETS[backend]}
    describe(model.module.operation, model.inputs, model.outputs, device)
    contest, source = Contest(device, workers, cache, model.samples), Source(model.module.operation)
    compiled = dict(zip(flags, contest.compile_with(source, list(flags.values()), COMPILE_LIMIT_S)))
    faults = {name: f"does not compile: {each}" for name, each in compiled.items() if isinstance(each, str)}
    modules = {name: each.path for name, each in compiled.items() if not isinstance(each, str)}
    names, ranks = list(modules), {}
    jobs = [(modules[name], threads, model.samples) for name in names]
    for done, (index, outcome) in enumerate(workers.map(_try_out, jobs, timeout_s=TRIAL_LIMIT_S, alone=True), 1):
        progress("Trying stock IREE", done, len(jobs))
        if isinstance(outcome, Failure):
            faults[names[index]] = f"does not run: {outcome.reason}"
        else:
            ranks[names[index]] = (judge.expected is not None and judge(outcome[1]).fault is not None, outcome[0])

    def rival(name: str) -> _Rival:
        if name in faults:
            return _Rival(None, faults[name])
        return _Rival(partial(Module(modules[name], threads=threads).run, model.samples), flags=name)

    return {STOCK: rival(_DEFAULT), BEST_STOCK: rival(min(ranks, key=ranks.__getitem__, default=_DEFAULT))}


def _try_out(job: tuple[Path, int, Sequence[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
    """The least time of a call in seconds, and the outputs."""
    code, threads, samples = job
    module = Module(code, threads=threads)
    outputs = module.run(samples)
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TRIAL_S:
        start = time.perf_counter()
        module.run(samples)
        times.append(time.perf_counter() - start)
    return min(times), outputs
