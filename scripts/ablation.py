"""Where the speed comes from: build models with korch's ideas added one by one, and time the modules in turns."""

import argparse
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
from baselines import FuseGreedily, IdentifyWithoutRecomputation, LayOut
from tables import table
from zoo.cases import CASES

import korch
from korch.dialects.expr import walk
from korch.dialects.primitive import Primitive
from korch.dialects.tensor import is_float
from korch.passes.base import Pass
from korch.passes.candidates import Identify
from korch.passes.codegen.generator import Generator
from korch.passes.codegen.registry import generators
from korch.passes.codegen.stock import StockGenerator
from korch.passes.rewrite import Rewrite
from korch.passes.selection.oracle import Oracle, Outcome, Trial
from korch.passes.selection.select import Decision, Select
from korch.pipeline.check.module import Judge
from korch.pipeline.contest import Contest, Source
from korch.pipeline.devices import find_device
from korch.pipeline.files import atomic_write
from korch.pipeline.frontends import Model, load_model
from korch.pipeline.measure import DeviceOracle
from korch.pipeline.passes import PASSES, run_passes
from korch.pipeline.plan import op_name
from korch.pipeline.runtime import describe
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.timing import take_turns
from korch.pipeline.tuner import Settings, Tuner, no_progress, open_tuner

_SHIPPED = "shipped"  # What benchmark_cpu.py made of the model, if it ran in the same folder.


@dataclass(frozen=True)
class Step:
    name: str
    title: str
    rewrite: Pass
    identify: Pass
    select: Select
    against: str | None  # The step that it differs from in one thing.


def steps(ours: Generator) -> list[Step]:
    select = Select(generator=ours.name, groups=False)
    stock = replace(select, generator=StockGenerator.name)
    return [
        Step("operators", "whole operators, fused greedily", LayOut(), FuseGreedily(ours, True), select, None),
        Step("fission", "+ fission", LayOut(), FuseGreedily(ours, False), select, "operators"),
        Step("blp", "+ the BLP in place of greed", LayOut(), IdentifyWithoutRecomputation(), select, "fission"),
        Step("recomputation", "+ recomputation", LayOut(), Identify(), select, "blp"),
        Step("rewrites", "+ rewrites", Rewrite(), Identify(), select, "recomputation"),
        # IREE's generator is faster on the layouts that the model came with.
        Step("iree", "IREE's generator", Rewrite(""), Identify(), stock, "recomputation"),
    ]


class RationedOracle(DeviceOracle):
    """Allows so many trials after the first whole plan. Cached ones count, so a warm cache favours no step."""

    def __init__(self, tuner: Tuner, trials: int) -> None:
        super().__init__(tuner.device, tuner.workers, tuner.cache, math.inf, no_progress)
        self._left = trials

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        allowed = trials[: self._left] if optional else trials
        self._left -= len(allowed) * optional
        return [*super().measure(allowed, optional=optional), *[None] * (len(trials) - len(allowed))]


def label(primitive: Primitive) -> str:
    """The user's ops that it came from, and its arithmetic, or else its kind."""
    nodes = [each for each in walk(primitive.body) if is_float(each.dtype) and each.op not in ("load", "const")]
    work = " ".join(f"reduce-{each.data[0]}" if each.op == "reduce" else each.op for each in nodes)
    what = primitive.kind if primitive.kind in ("linear", "layout") else work
    return f"{'+'.join(map(op_name, primitive.origins))} ({what})"


def build(step: Step, model: Model, tuner: Tuner, oracle: Oracle, judge: Judge) -> tuple[bytes, dict]:
    """A module that was checked, and what it is made of."""
    module, decisions = model.module.operation.clone(ip=False).operation, list[Decision]()
    select = replace(step.select, oracle=oracle, observer=decisions.append)
    configured = {Rewrite: step.rewrite, Identify: step.identify, Select: select}
    tuner.device.target.attach(module)
    run_passes(module, [configured.get(kind) or kind() for kind in PASSES])
    reserve_scratch(module)

    contest = Contest(tuner.device, tuner.workers, tuner.cache, model.samples)
    code = contest.compile(Source(module))
    if isinstance(code, str):
        raise korch.KorchError(code)
    outputs = contest.outputs(code)
    if isinstance(outputs, str):
        raise korch.KorchError(outputs)
    agreement = judge(outputs)
    if agreement.fault:
        raise korch.KorchError(agreement.fault)

    choices = [choice for decision in decisions for choice in decision.plan]
    uses = Counter(primitive for choice in choices for primitive in choice.candidate.primitives)
    kernels = [{"us": each.latency_us, "primitives": list(map(label, each.candidate.primitives))} for each in choices]
    return code.path.read_bytes(), {
        "kernels": kernels,
        "recomputed": uses.total() - len(uses),
        "error": agreement.error,
    }


def source_of(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if name in CASES:
        onnx.save(CASES[name](), path)
    elif not path.exists():
        import models  # PyTorch takes seconds to load.

        models.export(name, folder)
    return path


def ablate(name: str, chosen: Sequence[Step], tuner: Tuner, options: argparse.Namespace) -> dict[str, dict]:
    """What each step built, with its time. A step that fails is reported and left out."""
    model = load_model(source_of(name, options.folder))
    describe(model.module.operation, model.inputs, model.outputs, tuner.device)
    judge, results, calls = Judge(model), {}, {}
    for step in chosen:
        vmfb, saved = (options.folder / f"{name}.{step.name}.{suffix}" for suffix in ("vmfb", "json"))
        if not saved.exists():
            start = time.monotonic()
            oracle = Oracle() if options.estimate else RationedOracle(tuner, options.budget)
            try:
                code, result = build(step, model, tuner, oracle, judge)
            except korch.KorchError as error:
                print(f"{name}, {step.name}: failed: {error}", file=sys.stderr)
                continue
            for path, content in (vmfb, code), (saved, json.dumps(result).encode()):
                with atomic_write(path) as file:
                    file.write(content)
            print(f"{name}, {step.name}: built in {time.monotonic() - start:.0f} s", file=sys.stderr)
        results[step.name] = json.loads(saved.read_text())
        calls[step.name] = partial(korch.load(vmfb).run, model.samples)
    shipped = options.folder / f"{name}.vmfb"
    if shipped.exists():
        results[_SHIPPED] = json.loads(shipped.with_suffix(".json").read_text())
        calls[_SHIPPED] = partial(korch.load(shipped).run, model.samples)
    return {step: results[step] | {"us": each.median_us} for step, each in take_turns(calls, options.seconds).items()}


def print_steps(chosen: Sequence[Step], results: dict[str, dict]) -> None:
    known, rows = [(step.name, step.title, step.against) for step in chosen], []
    for name, title, against in [*known, (_SHIPPED, "`korch optimize`, with its own budget", "rewrites")]:
        if result := results.get(name):
            gain = f"{results[against]['us'] / result['us']:.2f}x" if against in results else ""
            counts = len(result["kernels"]), result.get("recomputed", "")
            rows.append([title, *counts, f"{result['us'] / 1e3:.2f}", gain, f"{result['error']:.0e}"])
    print(table(["step", "kernels", "recomputed primitives", "ms", "gain", "error"], rows))


def print_kernels(chosen: Sequence[Step], results: dict[str, dict]) -> None:
    for step in (each for each in chosen if each.name in results):
        print(f"\n{step.title}:\n")
        for number, kernel in enumerate(results[step.name]["kernels"], 1):
            print(f"{number}. {', '.join(kernel['primitives'])}: {kernel['us']:.0f} us")


def main() -> int:
    device = find_device("cpu")
    known = steps(next(iter(generators(device.target).values())))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for models and modules; a step with a result is not built again")
    parser.add_argument("names", nargs="+", metavar="NAME", help=f"{', '.join(CASES)}, or one of models.py")
    parser.add_argument("--steps", nargs="+", choices=[step.name for step in known], help="default: all")
    parser.add_argument("--budget", type=int, default=60, metavar="TRIALS", help="for each step, after its first plan")
    parser.add_argument("--cache", metavar="DIR", help="the measurements that all steps share")
    parser.add_argument("--estimate", action="store_true", help="choose kernels without measuring them")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each module")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = [step for step in known if not options.steps or step.name in options.steps]
    failures = 0
    with open_tuner(device, Settings(cache=options.cache)) as tuner:
        for name in options.names:
            results = ablate(name, chosen, tuner, options)
            failures += sum(step.name not in results for step in chosen)
            print(f"\n### {name}\n")
            print_steps(chosen, results)
            if name in CASES:
                print_kernels(chosen, results)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
