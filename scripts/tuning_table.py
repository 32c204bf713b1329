"""Measure every configuration near the seeds of many contractions, for train_predictor.py and compare_searches.py.

`compile FOLDER MODEL.onnx...` writes a module and a JSON file for each kernel. `time FOLDER` adds the latencies, and
needs an idle machine. Each goes on where it was stopped.
"""

import argparse
import itertools
import json
import math
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Config, Generator, Implementation
from korch.passes.codegen.registry import generators
from korch.passes.selection.select import Decision, Select
from korch.passes.tuning.features import features
from korch.passes.tuning.guesses import guesses
from korch.pipeline import hal
from korch.pipeline.devices import Device, find_device
from korch.pipeline.files import atomic_write
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import PASSES, run_passes
from korch.pipeline.trial import Build, build_together, repeats_for

SHORTEST_US, LONGEST_US = 30, 5000
SESSIONS = 2  # Times that each kernel is timed. A configuration that was only lucky does not win twice.
TURNS = 16
GOOD = 1.05  # Times the best latency.
COLD_BYTES, CACHE_BYTES = 1 << 18, 96 << 20  # Large weights are timed out of the cache, as in a trial.


def shape_of(described: dict[str, float]) -> tuple[float, ...]:
    return tuple(described[name] for name in ("batch", "m", "n", "k"))


def contractions(path: Path, device: Device, generator: Generator, count: int) -> list[Kernel]:
    """From the model's estimated plan, of distinct shapes and from short to long."""
    module, decisions = load_model(path).module.operation, list[Decision]()
    device.target.attach(module)
    earlier = [kind() for kind in PASSES[: PASSES.index(Select)]]
    run_passes(module, [*earlier, Select(generator=generator.name, groups=False, observer=decisions.append)])
    kernels = [choice.candidate.placement.kernel for decision in decisions for choice in decision.plan]
    by_shape = {
        shape_of(features(kernel, generator, {})): kernel
        for kernel in kernels
        if kernel.form in ("contract", "chain")
        and SHORTEST_US < generator.estimate_us(kernel) < LONGEST_US
        and all(tensor.dtype == "f32" for tensor in (*kernel.inputs, *kernel.outputs))
    }
    ranked = sorted(by_shape.values(), key=generator.estimate_us)
    return [part[len(part) // 2] for part in np.array_split(np.array(ranked), count) if len(part)]


def compile_kernel(kernel: Kernel, device: Device, generator: Generator, path: Path) -> None:
    """One module holds all the configurations. Those that give the same code share it."""
    numbers: dict[str, int] = {}
    builds, rows, repeats = [], [], repeats_for(kernel, device)
    for guess in guesses(generator.seeds(kernel), generator.space(kernel), partial(generator.is_valid, kernel)):
        source = generator.source(kernel, guess.config)
        if source not in numbers:
            numbers[source] = len(builds)
            builds.append(Build(kernel, Implementation.of(generator.name, guess.config), device, repeats))
        rows.append({**guess._asdict(), "code": numbers[source]})
    code = build_together(builds)
    if isinstance(code, str):
        print(f"{path.stem} is left out: {code}", file=sys.stderr)
        return
    path.with_suffix(".vmfb").write_bytes(code)
    entry = {
        "model": path.name.partition(".")[0],
        "backend": device.target.backend,
        "generator": generator.name,
        "features": features(kernel, generator, {}),
        "space": generator.space(kernel),
        "guesses": rows,
        "inputs": [
            {"shape": each.shape, "cold": each.constant and each.nbytes >= COLD_BYTES} for each in kernel.inputs
        ],
        "outputs": [each.size for each in kernel.outputs],
        "functions": [build.entry for build in builds],
        "repeats": repeats,
        "sessions": [],
    }
    save(entry, path)


def argument_lists(entry: dict, device: object) -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    arrays = [rng.random(each["shape"], np.float32) for each in entry["inputs"]]
    is_cold = [each["cold"] for each in entry["inputs"]]
    views = [hal.upload(device, array) for array in arrays]
    outputs = [hal.upload(device, np.zeros(size, np.float32)).get_buffer() for size in entry["outputs"]]
    cold_bytes = sum(array.nbytes for array in itertools.compress(arrays, is_cold))
    copies = [
        [hal.upload(device, array) if cold else view for array, view, cold in zip(arrays, views, is_cold)]
        for _ in range(math.ceil(CACHE_BYTES / cold_bytes) if cold_bytes else 1)
    ]
    return itertools.cycle([[*copy, *outputs] for copy in copies])


def time_kernel(entry: dict, vmfb: bytes, device: Device) -> list[dict[str, float]]:
    """The codes take turns, in a new order each time, so that outside load treats all alike."""
    opened, rng = hal.get_device(device.driver, device.target.processors), np.random.default_rng()
    program, supply = hal.Program(hal.open_module(vmfb), opened), argument_lists(entry, opened)
    functions = [program.function(name) for name in entry["functions"]]
    samples = np.empty((len(functions), TURNS))
    for turn in range(TURNS):
        for code in rng.permutation(len(functions)):
            start = time.perf_counter()
            functions[code](next(supply))
            samples[code, turn] = (time.perf_counter() - start) * 1e6 / entry["repeats"]
    low, middle, high = np.quantile(samples, [0.25, 0.5, 0.75], axis=1)
    return [{"latency_us": us, "noise": noise} for us, noise in zip(low, (high - low) / middle / math.sqrt(TURNS))]


def save(entry: dict, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(entry).encode())


def read_table(folder: Path) -> list[dict]:
    """The kernels that are fully timed."""
    entries = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return [entry for entry in entries if len(entry["sessions"]) == SESSIONS]


def codes_of(entry: dict) -> dict[frozenset, int]:
    """By the items of each configuration."""
    return {frozenset(guess["config"].items()): guess["code"] for guess in entry["guesses"]}


def seeds_of(entry: dict) -> list[Config]:
    return [guess["config"] for guess in entry["guesses"] if not any(guess["steps"].values())]


def slowdowns(sessions: list[list[dict]]) -> np.ndarray:
    """Each code's latency over that of the best, by their geometric means in the sessions."""
    logs = np.log([[timing["latency_us"] for timing in session] for session in sessions]).mean(axis=0)
    return np.exp(logs - logs.min())


def compile_models(folder: Path, models: list[Path], count: int, device: Device) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = next(iter(generators(device.target).values()))
    for model in models:
        for number, kernel in enumerate(contractions(model, device, generator, count)):
            if not (path := folder / f"{model.stem}.{number}.json").exists():
                compile_kernel(kernel, device, generator, path)
                print(path, flush=True)


def time_kernels(folder: Path, seconds: float, device: Device) -> None:
    deadline = time.monotonic() + seconds
    for session, path in itertools.product(range(SESSIONS), sorted(folder.glob("*.json"))):
        entry = json.loads(path.read_text())
        if len(entry["sessions"]) == session and time.monotonic() < deadline:
            entry["sessions"].append(time_kernel(entry, path.with_suffix(".vmfb").read_bytes(), device))
            save(entry, path)
    print(f"{len(read_table(folder))} of {len(list(folder.glob('*.json')))} kernels are timed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["compile", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--kernels", type=int, default=6, help="from each model")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop timing after this long")
    options = parser.parse_intermixed_args()
    if options.step == "compile":
        compile_models(options.folder, options.models, options.kernels, find_device("cpu"))
    else:
        time_kernels(options.folder, options.seconds, find_device("cpu"))


if __name__ == "__main__":
    main()
