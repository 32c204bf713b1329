"""From a user's model to a module that has been checked."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, BinaryIO

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.codegen.stock import has_untrusted_op
from korch.pipeline.check.module import Agreement, Judge
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest
from korch.pipeline.devices import Device, find_device
from korch.pipeline.externals import has_externals
from korch.pipeline.frontends import Model, is_pytorch, load_model, read_arrays
from korch.pipeline.measure import Progress
from korch.pipeline.plan import Plan, device_for, plans_of, read_plan
from korch.pipeline.report.page import render
from korch.pipeline.runtime import Module, describe
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.shapes.merge import check_stateless, common_specs, input_sizes, merge
from korch.pipeline.shapes.variants import ShapeLists, variants
from korch.pipeline.tuner import Settings, Tuner, no_progress, open_tuner
from korch.pipeline.weights import WeightStore, weight_bytes

MAX_EMBEDDED_BYTES = 2_000_000_000  # Of weights. A .vmfb cannot grow much beyond this.
# If a module with all the rewrites is wrong, these remain: they change no rounding.
_SAFE_REWRITES = "channels-last,pack"
_OURS, _STOCK = "korch", "stock"


class Optimized(Module):
    """A module that can also be saved as the MLIR that it was compiled from."""

    def __init__(self, entrant: "_Entrant", plan: Plan, listings: Mapping[str, Callable[[], str]]) -> None:
        assert isinstance(entrant.code, bytes)
        super().__init__(entrant.code, plan=plan, archive=entrant.archive_path)
        self.source = entrant.source
        self._archive_file, self._listings = entrant.archive, listings

    def report(self) -> str:
        """A page of HTML that explains the plan."""
        assert self.plan is not None
        return render(plans_of(self.plan), self._listings)

    def _write(self, file: BinaryIO, suffix: str) -> None:
        if suffix == ".mlir":
            self.source.print(file=file, binary=True, enable_debug_info=True)
        elif suffix == ".mlirbc":
            self.source.write_bytecode(file)
        else:
            super()._write(file, suffix)


@dataclass
class _Entrant:
    source: ir.Operation
    code: bytes | str  # Or why it does not compile.
    agreement: Agreement | None = None  # None where it could not be run.
    archive: IO[bytes] | None = None  # A temporary .irpa, if its weights are not in `code`.

    @property
    def archive_path(self) -> str | None:
        return self.archive.name if self.archive else None

    @property
    def fault(self) -> str | None:
        if isinstance(self.code, str):
            return self.code
        return self.agreement.fault if self.agreement else None


def optimize(
    model: object,
    inputs: Any = None,
    *,
    target: str | None = None,
    shapes: ShapeLists | None = None,
    precision: str = "exact",
    threads: int | None = None,
    budget: float | None = None,
    solver: str = "auto",
    cache: str | os.PathLike[str] | None = None,
    estimate: bool = False,
    cluster: str | None = None,
    from_plan: str | os.PathLike[str] | None = None,
    max_embedded_bytes: int = MAX_EMBEDDED_BYTES,
    progress: Progress | None = None,
) -> Optimized:
    """Optimize a model for a device. The arguments are those of `korch optimize`."""
    plan = None if from_plan is None else read_plan(Path(from_plan))
    folder = None if cache is None else os.fspath(cache)
    settings = Settings(budget, solver, folder, estimate, cluster, plan, progress or no_progress)
    device = device_for(plan, target, precision, threads) if plan else find_device(target, precision, threads)
    with open_tuner(device, settings) as tuner:
        settings.progress("Importing", 0, 0)
        arrays = read_arrays(Path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs
        wanted = variants(shapes or {}, arrays)
        if is_pytorch(model):
            from korch.pipeline.frontends.pytorch.load import as_call  # PyTorch is an optional dependency.
            from korch.pipeline.torch_module import TorchModule

            calls = [as_call(model, each.shapes, each.arrays) for each in wanted]
            return TorchModule(_optimize_all(list(map(load_model, calls)), tuner, max_embedded_bytes), calls[0])
        models = [model] if isinstance(model, Model) else [load_model(model, x.shapes, x.arrays) for x in wanted]
        return _optimize_all(models, tuner, max_embedded_bytes)


def _optimize_all(models: Sequence[Model], tuner: Tuner, max_embedded_bytes: int) -> Optimized:
    """`models` are one model at each of its shapes."""
    settings = tuner.settings
    if settings.from_plan and (count := len(plans_of(settings.from_plan))) != len(models):
        raise KorchError(f"the plan was made for {count} set(s) of shapes, and {len(models)} were given")
    if weight_bytes(models[0].module.operation) > max_embedded_bytes:
        if settings.cluster:
            raise KorchError("a model whose weights need an .irpa cannot be sent to a cluster: tune it on its device")
        tuner = replace(tuner, weights=WeightStore())
    return optimize_model(models[0], tuner) if len(models) == 1 else _optimize_shapes(models, tuner)


def _optimize_shapes(models: Sequence[Model], tuner: Tuner) -> Optimized:
    """Optimize each shape on its own, join the modules, and check each shape again in the joined one."""
    device, settings, store = tuner.device, tuner.settings, tuner.weights or WeightStore()
    check_stateless(models[0].module.operation)
    inputs, outputs = common_specs([each.inputs for each in models]), common_specs([each.outputs for each in models])
    judges = [Judge(model, device.target.precision) for model in models]
    plans: list[Plan] = []
    sources = []
    for number, (model, judge) in enumerate(zip(models, judges)):
        budget_s = settings.budget_s and settings.budget_s / len(models)
        own = replace(
            settings, budget_s=budget_s, from_plan=settings.from_plan and plans_of(settings.from_plan)[number]
        )
        part = optimize_model(model, replace(tuner, settings=own, started=time.monotonic()), judge)
        plans.append(part.plan or {})
        sources.append(part.source.clone(ip=False).operation)
        store.externalize(sources[-1])
        del part  # Its .irpa goes with it.

    settings.progress("Joining the shapes", 0, 0)
    joined = merge(sources, models)
    describe(joined, inputs, outputs, device, shapes=list(map(input_sizes, models)), has_archive=bool(tuner.weights))
    if not tuner.weights:
        store.embed(joined)
    contest = Contest(device, tuner.workers, tuner.cache, ())
    entrant = _Entrant(joined, contest.compile({_OURS: bytecode(joined)})[_OURS])
    if isinstance(entrant.code, str):
        raise KorchError(f"the module with all the shapes does not compile: {entrant.code}")
    entrant.archive = store.archive(joined) if tuner.weights else None
    for model, judge, plan in zip(models, judges, plans):
        if plan["error"] is None:  # It cannot be run here.
            continue
        results = replace(contest, inputs=model.samples).outputs(entrant.code, entrant.archive_path)
        if fault := results if isinstance(results, str) else judge(results).fault:
            raise KorchError(f"the module with all the shapes did not come out right: {fault}")
    return Optimized(entrant, plans[0] | {"further_shapes": plans[1:]}, tuner.listings)


def optimize_module(module: ir.Operation, device: Device, settings: Settings | None = None) -> Plan:
    """Tune and lower a module in place. Its kernels are checked one by one, but not the module as a whole."""
    with open_tuner(device, settings or Settings()) as tuner:
        return tuner.lower(module)


def optimize_model(model: Model, tuner: Tuner, judge: Judge | None = None) -> Optimized:
    """The fastest right module among ours and stock IREE's. `model.module` is left as it is."""
    device, settings, original = tuner.device, tuner.settings, model.module.operation
    describe(original, model.inputs, model.outputs, device, has_archive=tuner.weights is not None)
    judge = judge or Judge(model, device.target.precision)
    contest = Contest(device, tuner.workers, tuner.cache, model.samples)
    can_run = (device.is_present or settings.cluster is not None) and not has_externals(original)
    if tuner.weights and can_run:
        _ = judge.expected  # The framework takes memory of its own, so it runs before the weights are read here.

    def enter(sources: Mapping[str, ir.Operation]) -> dict[str, _Entrant]:
        settings.progress("Compiling the module", 0, 0)
        if tuner.weights:
            sources = {name: source.clone(ip=False).operation for name, source in sources.items()}
            for source in sources.values():
                tuner.weights.externalize(source)
        codes = contest.compile({name: bytecode(source) for name, source in sources.items()})
        entrants = {name: _Entrant(source, codes[name]) for name, source in sources.items()}
        settings.progress("Checking the module", 0, 0)
        for name, entrant in entrants.items():
            if tuner.weights and isinstance(entrant.code, bytes):
                entrant.archive = tuner.weights.archive(entrant.source)
            if can_run and isinstance(entrant.code, bytes):
                outputs = contest.outputs(entrant.code, entrant.archive_path)
                if judge.expected is None and name == _STOCK and not isinstance(outputs, str):
                    judge.use_reference("stock IREE", outputs)
                entrant.agreement = Agreement(float("inf"), outputs) if isinstance(outputs, str) else judge(outputs)
        return entrants

    def ours(rewrites: str) -> tuple[Plan, dict[str, ir.Operation]]:
        lowered = original.clone(ip=False).operation
        plan = tuner.lower(lowered, rewrites)
        if device.target.backend == "cpu":
            reserve_scratch(lowered)
        return plan, {_OURS: lowered}

    first_rewrites = (settings.from_plan or {}).get("rewrites", "all")
    plan, sources = ours(first_rewrites)
    planned = _STOCK if (settings.from_plan or {}).get("shipped") == _STOCK else _OURS
    needs_stock = planned == _STOCK or (can_run and (settings.measures or judge.expected is None))
    entrants = enter(({_STOCK: original} if needs_stock else {}) | sources)
    if settings.from_plan is not None and entrants[planned].fault:
        raise KorchError(f"the plan's module did not come out right: {entrants[planned].fault}")
    if entrants[_OURS].fault and settings.from_plan is None:
        plan, sources = ours(_SAFE_REWRITES)
        entrants |= enter(sources)
    if entrants[_OURS].fault and can_run and _STOCK not in entrants:
        entrants |= enter({_STOCK: original})

    right = {name: each.code for name, each in entrants.items() if not each.fault and isinstance(each.code, bytes)}
    if not right:
        cause = judge.explain() if entrants[_OURS].agreement else None
        raise KorchError("\n".join(filter(None, [f"no module came out right: {entrants[_OURS].fault}", cause])))
    if device.replays and _OURS in right:
        settings.progress("Recording the module", 0, 0)
        fault_of = (lambda outputs: judge(outputs).fault) if can_run else None
        entrant = entrants[_OURS]
        source, archive = bytecode(entrant.source), entrant.archive_path
        replayed = contest.replay(source, right[_OURS], fault_of, settings.measures, archive)
        if isinstance(replayed, bytes):
            right[_OURS] = entrant.code = replayed
        plan["replay_note"] = replayed if isinstance(replayed, str) else None
    settings.progress("Timing the module", 0, 0)
    times: dict[str, float] = {}
    if settings.measures and tuner.weights:  # In turn, so that one copy of the weights is in memory at a time.
        for name, code in right.items():
            times |= contest.times_us({name: code}, entrants[name].archive_path)
    elif settings.measures:
        times = contest.times_us(right)
    # Stock IREE may have been right only for these inputs.
    trusted = [_OURS] if planned == _OURS and _OURS in right and has_untrusted_op(original) else right
    shipped = min(trusted, key=lambda name: times.get(name, name != planned))
    agreement = entrants[shipped].agreement
    plan |= {
        "inputs": {spec.name: list(spec.shape) for spec in model.inputs},
        "shipped": shipped,
        "measured_us": times.get(shipped),
        "stock_us": times.get(_STOCK),
        "stock_note": entrants[_STOCK].fault if _STOCK in entrants else None,
        "korch_note": entrants[_OURS].fault,
        "error": agreement and agreement.error,
        "reference": judge.reference_name,
        "tuning_s": time.monotonic() - tuner.started,
    }
    return Optimized(entrants[shipped], plan, tuner.listings)
