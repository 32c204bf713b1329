"""Choosing the module to ship for one model at one shape: the fastest that is right, ours or stock IREE's."""

import json
import time
from functools import cached_property
from typing import NamedTuple

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.codegen.stock import has_untrusted_op
from korch.pipeline.check.module import Agreement, Judge
from korch.pipeline.contest import Contest, Source
from korch.pipeline.digests import result_key
from korch.pipeline.externals import has_externals
from korch.pipeline.frontends import Model
from korch.pipeline.inputs_kept import keep_inputs
from korch.pipeline.optimized import Entrant, Optimized
from korch.pipeline.plan import Plan
from korch.pipeline.runtime import describe
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.tuner import Tuner

# If a module with all the rewrites is wrong, these remain: they change no rounding.
_SAFE_REWRITES = "channels-last,pack"
_OURS, _STOCK = "korch", "stock"
_STOCK_COMPILE_LIMIT_S = 240  # Stock IREE sometimes hangs, and a rival is not worth a long wait.


class _Standing(NamedTuple):
    """How the rivals compare."""

    times_us: dict[str, float]
    stock_fault: str | None


def optimize_model(model: Model, tuner: Tuner, judge: Judge | None = None) -> Optimized:
    """`model.module` gains its signature, and is otherwise left as it is."""
    describe(model.module.operation, model.inputs, model.outputs, tuner.device, has_archive=tuner.has_archive)
    return _Shipping(model, tuner, judge or Judge(model, tuner.device.target.precision, tuner.cache)).run()


class _Shipping:
    """It builds one module at a time, since the compiler holds twice a module's weights."""

    def __init__(self, model: Model, tuner: Tuner, judge: Judge) -> None:
        self._model, self._tuner, self._judge, self._settings = model, tuner, judge, tuner.settings
        self._original = model.module.operation
        self._contest = Contest(tuner.device, tuner.workers, tuner.cache, model.samples)
        has_device = tuner.device.is_present or self._settings.cluster is not None
        self._can_run = has_device and not has_externals(self._original)
        self._entrants: dict[str, Entrant] = {}

    def run(self) -> Optimized:
        saved = self._settings.from_plan or {}
        preferred = _STOCK if saved.get("shipped") == _STOCK else _OURS
        plan = self._enter_rivals(saved.get("rewrites", "all"), preferred)
        ours = self._entrants[_OURS]
        if not self._right():
            cause = self._judge.explain() if ours.agreement else None
            raise KorchError("\n".join(filter(None, [f"no module came out right: {ours.fault}", cause])))
        if self._tuner.device.replays and not ours.fault:
            plan["replay_note"] = self._replay(ours)
        if self._settings.measures and self._can_run:
            times, stock_fault = self._race(is_replayed=plan.get("replay_note", "") is None)
        else:
            times, stock_fault = {}, self._stock_fault()
        # Stock IREE may have been right only for these inputs.
        is_ours_only = preferred == _OURS and not ours.fault and has_untrusted_op(self._original)
        shipped = _OURS if is_ours_only else min(self._right(), key=lambda name: times.get(name, name != preferred))
        agreement = self._entrants[shipped].agreement
        plan |= {
            "inputs": {spec.name: list(spec.shape) for spec in self._model.inputs},
            "shipped": shipped,
            "measured_us": times.get(shipped),
            "stock_us": times.get(_STOCK),
            "stock_note": stock_fault,
            "korch_note": ours.fault,
            "error": agreement and agreement.error,
            "reference": self._judge.reference_name,
            "tuning_s": time.monotonic() - self._tuner.started,
        }
        return Optimized(self._entrants[shipped], plan, self._tuner.listings)

    def _right(self) -> list[str]:
        return [name for name, entrant in self._entrants.items() if not entrant.fault]

    def _stock_fault(self) -> str | None:
        return self._entrants[_STOCK].fault if _STOCK in self._entrants else None

    def _enter_rivals(self, rewrites: str, preferred: str) -> Plan:
        """Ours, again with fewer rewrites if it is wrong, and stock IREE's if there is no doing without it."""
        # The framework takes memory of its own, so it runs before the weights are read here.
        lacks_reference = self._can_run and self._judge.expected is None
        if preferred == _STOCK or lacks_reference:
            self._enter_stock()
        plan = self._enter_ours(rewrites)
        if self._settings.from_plan is not None:
            if fault := self._entrants[preferred].fault:
                raise KorchError(f"the plan's module did not come out right: {fault}")
        elif self._entrants[_OURS].fault:
            plan = self._enter_ours(_SAFE_REWRITES)
            if self._entrants[_OURS].fault and self._can_run:
                self._enter_stock()
        return plan

    def _enter_ours(self, rewrites: str) -> Plan:
        lowered = self._original.clone(ip=False).operation
        plan = self._tuner.lower(lowered, rewrites)
        if self._tuner.device.target.backend == "cpu" and not self._settings.calls_may_overlap:
            reserve_scratch(lowered)
        self._settings.progress("Compiling the module", 0, 0)
        self._enter(_OURS, self._source(lowered))
        return plan

    def _enter_stock(self) -> None:
        if _STOCK not in self._entrants:
            self._settings.progress("Trying stock IREE", 0, 0)
            self._enter(_STOCK, self._stock_source, _STOCK_COMPILE_LIMIT_S)

    @cached_property
    def _stock_source(self) -> Source:
        return self._source(self._original.clone(ip=False).operation)

    def _source(self, module: ir.Operation) -> Source:
        keep_inputs(module)
        if self._tuner.has_archive:
            self._tuner.weights.externalize(module)
        return Source(module, self._tuner.weights)

    def _enter(self, name: str, source: Source, limit_s: float | None = None) -> None:
        entrant = self._entrants[name] = Entrant(source, self._contest.compile(source, limit_s))
        if not entrant.fault:
            entrant.archive = self._tuner.weights.archive(source.module) if self._tuner.has_archive else None
            entrant.agreement = self._check(name, entrant) if self._can_run else None

    def _check(self, name: str, entrant: Entrant) -> Agreement:
        self._settings.progress("Checking the module", 0, 0)
        outputs = self._contest.outputs(entrant.vmfb, entrant.archive)
        if isinstance(outputs, str):
            return Agreement(float("inf"), outputs)
        if self._judge.expected is None and name == _STOCK:
            self._judge.use_reference("stock IREE", outputs)
        return self._judge(outputs)

    def _replay(self, entrant: Entrant) -> str | None:
        """Give the entrant its replayed form, or say why it keeps the plain one."""
        self._settings.progress("Recording the module", 0, 0)
        fault_of = (lambda outputs: self._judge(outputs).fault) if self._can_run else None
        replayed = self._contest.replay(
            entrant.source, entrant.vmfb, fault_of, self._settings.measures, entrant.archive
        )
        if isinstance(replayed, str):
            return replayed
        entrant.code = replayed
        return None

    def _race(self, is_replayed: bool) -> _Standing:
        """Time ours against stock IREE's module, unless it has beaten that one before.

        The cache only ever leaves a rival out. What ships has been checked in this run.
        """
        ours, device, cache = self._entrants[_OURS], self._tuner.device, self._tuner.cache
        rivals = ours.source.digest, is_replayed, self._stock_source.digest
        key = result_key("standing", self._model.samples, rivals, device.name, device.features, device.flags)
        if _STOCK not in self._entrants and (known := cache.get_blob(key)):
            return _Standing(*json.loads(known))
        self._enter_stock()
        times = self._times_us()
        standing = _Standing(times, self._stock_fault())
        has_won = _OURS in times and (standing.stock_fault or times[_OURS] < times.get(_STOCK, 0))
        if has_won and not self._contest.mishaps:
            cache.put_blob(key, json.dumps(standing).encode())
        return standing

    def _times_us(self) -> dict[str, float]:
        self._settings.progress("Timing the module", 0, 0)
        # Modules with an archive run apart, so that one copy of the weights is in memory at a time.
        heats = [[name] for name in self._right()] if self._tuner.has_archive else [self._right()]
        times: dict[str, float] = {}
        for heat in heats:
            modules = {name: self._entrants[name].vmfb for name in heat}
            times |= self._contest.times_us(modules, self._entrants[heat[0]].archive)
        return times
