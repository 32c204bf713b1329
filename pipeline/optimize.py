"""From a user's model to a module that has been checked."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.pipeline.check.module import Agreement, Judge
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest
from korch.pipeline.devices import Device, find_device
from korch.pipeline.files import atomic_write
from korch.pipeline.frontends import Model, is_pytorch, load_model, read_arrays
from korch.pipeline.measure import Progress
from korch.pipeline.plan import Plan, read_plan
from korch.pipeline.runtime import Module, describe
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.tuner import Settings, Tuner, no_progress, open_tuner

# If a module with all the rewrites is wrong, these remain: they change no rounding.
_SAFE_REWRITES = "channels-last,pack"
_OURS, _STOCK = "korch", "stock"


class Optimized(Module):
    """A module that can also be saved as the MLIR that it was compiled from."""

    def __init__(self, vmfb: bytes, source: ir.Operation, plan: Plan) -> None:
        super().__init__(vmfb, plan=plan)
        self.source = source

    def save(self, path: str | os.PathLike[str]) -> None:
        suffix = Path(path).suffix.lower()
        if suffix not in (".mlir", ".mlirbc"):
            return super().save(path)
        with atomic_write(path) as file:
            if suffix == ".mlir":
                self.source.print(file=file, binary=True, enable_debug_info=True)
            else:
                self.source.write_bytecode(file)


@dataclass
class _Entrant:
    source: ir.Operation
    code: bytes | str  # Or why it does not compile.
    agreement: Agreement | None = None  # None where it could not be run.

    @property
    def fault(self) -> str | None:
        return self.code if isinstance(self.code, str) else self.agreement and self.agreement.fault


def optimize(
    model: object,
    inputs: Any = None,
    *,
    target: str | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    precision: str = "exact",
    threads: int | None = None,
    budget: float | None = None,
    solver: str = "auto",
    cache: str | os.PathLike[str] | None = None,
    estimate: bool = False,
    cluster: str | None = None,
    from_plan: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Optimized:
    """Optimize a model for a device. The arguments are those of `korch optimize`."""
    plan = None if from_plan is None else read_plan(Path(from_plan))
    folder = None if cache is None else os.fspath(cache)
    settings = Settings(budget, solver, folder, estimate, cluster, plan, progress or no_progress)
    with open_tuner(find_device(target, precision, threads), settings) as tuner:
        settings.progress("Importing", 0, 0)
        arrays = read_arrays(Path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs
        if is_pytorch(model):
            from korch.pipeline.frontends.pytorch.load import as_call  # PyTorch is an optional dependency.
            from korch.pipeline.torch_module import TorchModule

            call = as_call(model, shapes or {}, arrays)
            return TorchModule(optimize_model(load_model(call), tuner), call)
        return optimize_model(model if isinstance(model, Model) else load_model(model, shapes, arrays), tuner)


def optimize_module(module: ir.Operation, device: Device, settings: Settings | None = None) -> Plan:
    """Tune and lower a module in place. Its kernels are checked one by one, but not the module as a whole."""
    with open_tuner(device, settings or Settings()) as tuner:
        return tuner.lower(module)


def optimize_model(model: Model, tuner: Tuner) -> Optimized:
    """The fastest right module among ours and stock IREE's. `model.module` is left as it is."""
    device, settings, original = tuner.device, tuner.settings, model.module.operation
    describe(original, model.inputs, model.outputs, device)
    judge = Judge(model, device.target.precision)
    contest = Contest(device, tuner.workers, tuner.cache, model.samples)
    can_run = device.is_present or settings.cluster is not None

    def enter(sources: Mapping[str, ir.Operation]) -> dict[str, _Entrant]:
        settings.progress("Compiling the module", 0, 0)
        codes = contest.compile({name: bytecode(source) for name, source in sources.items()})
        entrants = {name: _Entrant(source, codes[name]) for name, source in sources.items()}
        settings.progress("Checking the module", 0, 0)
        for name, entrant in entrants.items():
            if can_run and isinstance(entrant.code, bytes):
                outputs = contest.outputs(entrant.code)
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
    needs_stock = can_run and (settings.measures or judge.expected is None)
    entrants = enter(({_STOCK: original} if needs_stock else {}) | sources)
    if entrants[_OURS].fault and settings.from_plan is None:
        plan, sources = ours(_SAFE_REWRITES)
        entrants |= enter(sources)
    if entrants[_OURS].fault and can_run and _STOCK not in entrants:
        entrants |= enter({_STOCK: original})

    right = {name: each.code for name, each in entrants.items() if not each.fault and isinstance(each.code, bytes)}
    if not right:
        cause = judge.explain() if entrants[_OURS].agreement else None
        raise KorchError("\n".join(filter(None, [f"no module came out right: {entrants[_OURS].fault}", cause])))
    settings.progress("Timing the module", 0, 0)
    times = contest.times_us(right) if settings.measures else {}
    shipped = min(right, key=lambda name: times.get(name, name != _OURS))
    agreement = entrants[shipped].agreement
    plan |= {
        "shipped": shipped,
        "measured_us": times.get(shipped),
        "stock_us": times.get(_STOCK),
        "stock_note": entrants[_STOCK].fault if _STOCK in entrants else None,
        "korch_note": entrants[_OURS].fault,
        "error": agreement and agreement.error,
        "reference": judge.reference_name,
        "tuning_s": time.monotonic() - tuner.started,
    }
    return Optimized(right[shipped], entrants[shipped].source, plan)
