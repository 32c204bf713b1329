"""What each part of tuning is worth: optimize a model from an empty cache with each left out, and time the modules."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from ablation import source_of
from benchmark_cpu import SHAPES, watch
from tables import table
from tuning_depth import trials_of

import korch
from korch.pipeline.frontends import load_model
from korch.pipeline.measure import DEFAULT_BUDGETS_S
from korch.pipeline.timing import take_turns
from korch.pipeline.tuner import OPTIONAL_PARTS

VARIANTS = {
    "default": [],
    "default-again": [],
    **{f"no-{part}": [f"--without={part}"] for part in OPTIONAL_PARTS},
    "tenfold-budget": [f"--budget={10 * DEFAULT_BUDGETS_S['cpu']}"],
    "estimate": ["--estimate"],
    "estimate-no-cost-model": ["--estimate", "--without=cost-model"],
}


def tune(source: Path, inputs: Path, variant: str) -> dict:
    """A variant that was cut short starts again, since it must be cold."""
    vmfb, plan, cache, saved = (source.with_suffix(f".{variant}.{end}") for end in ("vmfb", "json", "cache", "result"))
    if not saved.exists():
        shutil.rmtree(cache, ignore_errors=True)
        files = [f"--output={vmfb}", f"--inputs={inputs}", f"--plan={plan}", f"--cache={cache}"]
        seconds, _ = watch(["korch", "optimize", str(source), "--target=cpu", *files, *VARIANTS[variant]])
        saved.write_text(json.dumps({"seconds": seconds, "trials": trials_of(plan)}))
    return {**json.loads(saved.read_text()), "vmfb": vmfb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and modules; a variant with a result is not rerun")
    parser.add_argument("name", metavar="NAME", help="FOLDER/NAME.onnx, which is exported if models.py has it")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="default: all")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time each module")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    source = source_of(options.name, options.folder)
    model, inputs = load_model(source, SHAPES.get(options.name)), source.with_suffix(".npz")
    np.savez(inputs, **{spec.name: array for spec, array in zip(model.inputs, model.samples)})

    results = {variant: tune(source, inputs, variant) for variant in options.variants}
    calls = {variant: partial(korch.load(result["vmfb"]).run, model.samples) for variant, result in results.items()}
    times_ms = {variant: each.median_us / 1e3 for variant, each in take_turns(calls, options.seconds).items()}
    first = options.variants[0]
    rows = [
        [variant, f"{result['seconds']:.0f}", str(result["trials"]), f"{ms:.2f}", f"{ms / times_ms[first]:.3f}"]
        for (variant, result), ms in zip(results.items(), times_ms.values())
    ]
    print(table([options.name, "tuning, s", "trials", "ms", f"ratio to {first}"], rows))


if __name__ == "__main__":
    main()
