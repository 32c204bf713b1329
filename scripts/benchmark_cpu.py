"""Optimize models for this CPU from a cold cache, time them beside their rivals, and print Markdown tables."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import models
import numpy as np
import psutil
import torch
import transformers
from cpu_peak import peak_gflops
from tables import table

import korch
from korch.pipeline.bench import BEST_STOCK, OURS, STOCK, bench
from korch.pipeline.cache import Cache
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import Model, load_model
from korch.pipeline.tuner import no_progress

PEER, PYTORCH = "onnxruntime", "PyTorch"
SHAPES = {"minilm": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))}
# Each loads a model and runs it three times, in a process of its own.
RUNNERS = {
    OURS: "import korch; module = korch.load(path + '.vmfb'); [module(**arrays) for _ in range(3)]",
    PEER: "import onnxruntime as o; s = o.InferenceSession(path + '.onnx'); [s.run(None, arrays) for _ in range(3)]",
}


def watch(command: list[str]) -> tuple[float, float]:
    """The seconds that a command takes, and the peak megabytes of it and its children together."""
    start, peak = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - start, peak / 1e6


def running_mb(runner: str, stem: Path) -> float:
    setup = "import sys, numpy, pathlib; path = sys.argv[1]; arrays = dict(numpy.load(path + '.npz'))"
    peak = "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    return int(subprocess.check_output([sys.executable, "-c", f"{setup}; {runner}; {peak}", stem])) * 1024 / 1e6


def with_pytorch(name: str, model: Model) -> Model:
    """Add the same architecture, run eagerly, to the peers."""

    def peer(threads: int) -> Callable[[], object]:
        torch.set_num_threads(threads)
        is_published = name == "minilm"
        net = (
            transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
            if is_published
            else models.build(name)[0]
        )
        tensors = [torch.from_numpy(array) for array in model.samples]
        return torch.inference_mode()(lambda: net(*tensors))

    return replace(model, peers={**model.peers, PYTORCH: peer})


def hottest(kernels: list[dict], peak: float) -> str:
    """The three kernels that take the most time: each one's share of that, and of the peak arithmetic."""
    times: Counter[str] = Counter()
    for kernel in kernels:
        times[kernel["key"]] += kernel["latency_us"]
    rates = {kernel["key"]: 2e-3 * kernel["multiply_adds"] / kernel["latency_us"] for kernel in kernels}
    shares = [f"{time / times.total():.0%} at {rates[key] / peak:.0%}" for key, time in times.most_common(3)]
    return f"{', '.join(shares)} of {peak:.0f} GFLOP/s"


def measure(name: str, folder: Path, with_stock: bool, seconds: float) -> dict:
    stem = folder / name
    source, vmfb, plan, cache = (stem.with_suffix(suffix) for suffix in (".onnx", ".vmfb", ".json", ".cache"))
    if not source.exists():
        models.export(name, folder, pretrained=True)
    model = load_model(source, SHAPES.get(name))
    np.savez(stem, **{spec.name: array for spec, array in zip(model.inputs, model.samples)})
    shutil.rmtree(cache, ignore_errors=True)
    command = ["korch", "optimize", source, "-o", vmfb, "--target=cpu", f"--inputs={stem}.npz", f"--plan={plan}"]
    (cold_s, tuning_mb), (warm_s, _) = (watch([*map(str, command), f"--cache={cache}"]) for _ in range(2))
    with Cache(stem.with_suffix(".stock")) as opened:  # Kept, since stock IREE takes minutes to compile.
        rivals = with_pytorch(name, model)
        report = bench(
            rivals, korch.load(vmfb), find_device("cpu"), opened, seconds, no_progress, with_stock=with_stock
        )
    chosen = json.loads(plan.read_text())
    return {
        "name": name,
        "ms": {each.name: each.latency_us / 1e3 for each in report.results if each.latency_us},
        "faults": {each.name: each.fault for each in report.results if each.fault},
        "error": report.results[0].error,
        "cold_s": cold_s,
        "warm_s": warm_s,
        "tuning_mb": tuning_mb,
        "running_mb": {rival: running_mb(runner, stem) for rival, runner in RUNNERS.items()},
        "hottest": hottest(chosen["kernels"], peak_gflops(find_device("cpu"))),
        "kernels": len(chosen["kernels"]),
        **{key: chosen[key] for key in ("primitives", "candidates", "trials", "predicted_us")},
    }


def print_tables(results: list[dict]) -> None:
    rivals = [OURS, PEER, PYTORCH, STOCK, BEST_STOCK]
    speedups = [result["ms"][PEER] / result["ms"][OURS] for result in results]
    times = [
        [
            result["name"],
            *(
                f"{result['ms'][each]:.1f}" + " (wrong)" * (each in result["faults"]) if each in result["ms"] else ""
                for each in rivals
            ),
            f"{speedup:.2f}x",
            f"{result['error']:.0e}",
        ]
        for result, speedup in zip(results, speedups)
    ]
    print(table(["model", *rivals, f"against {PEER}", "error"], times))
    print(f"Geometric mean against {PEER}: {statistics.geometric_mean(speedups):.2f}x\n")
    counts = ["primitives", "candidates", "trials", "kernels", "cold_s", "warm_s", "tuning_mb"]
    costs = [
        [result["name"], *(f"{value:.0f}" for value in (*map(result.get, counts), *result["running_mb"].values()))]
        for result in results
    ]
    print(table(["model", "hottest kernels"], [[result["name"], result["hottest"]] for result in results]))
    print(table(["model", *counts, *(f"{rival} running_mb" for rival in RUNNERS)], costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for models, modules and results; a model with a result is not rerun")
    parser.add_argument("names", nargs="+", choices=models.NAMES, metavar="NAME")
    parser.add_argument("--stock", action="store_true", help="also time stock IREE, by default and with its best flags")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time each rival")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = []
    for name in options.names:
        saved = options.folder / f"{name}.result.json"
        if not saved.exists():
            saved.write_text(json.dumps(measure(name, options.folder, options.stock, options.seconds)))
        results.append(json.loads(saved.read_text()))
    print_tables(results)


if __name__ == "__main__":
    main()
