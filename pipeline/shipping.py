"""Choosing the module to ship for one model at one shape: the fastest that is right, ours or stock IREE's."""

import time
from collections.abc import Mapping

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.codegen.stock import has_untrusted_op
from korch.pipeline.check.module import Agreement, Judge
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest
from korch.pipeline.externals import has_externals
from korch.pipeline.frontends import Model
from korch.pipeline.optimized import Entrant, Optimized
from korch.pipeline.plan import Plan
from korch.pipeline.runtime import describe
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.tuner import Tuner

# If a module with all the rewrites is wrong, these remain: they change no rounding.
_SAFE_REWRITES = "channels-last,pack"
_OURS, _STOCK = "korch", "stock"
_STOCK_COMPILE_LIMIT_S = 240  # Stock IREE sometimes hangs, and a rival is not worth a long wait.


def optimize_model(model: Model, tuner: Tuner, judge: Judge | None = None) -> Optimized:
    """`model.module` gains its signature, and is otherwise left as it is."""
    describe(model.module.operation, model.inputs, model.outputs, tuner.device, has_archive=tuner.weights is not None)
    return _Shipping(model, tuner, judge or Judge(model, tuner.device.target.precision)).run()


class _Shipping:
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
        right = [name for name, entrant in self._entrants.items() if not entrant.fault]
        ours, stock = self._entrants[_OURS], self._entrants.get(_STOCK)
        if not right:
            cause = self._judge.explain() if ours.agreement else None
            raise KorchError("\n".join(filter(None, [f"no module came out right: {ours.fault}", cause])))
        if self._tuner.device.replays and not ours.fault:
            plan["replay_note"] = self._replay(ours)
        times = self._times_us(right) if self._settings.measures else {}
        # Stock IREE may have been right only for these inputs.
        if preferred == _OURS and not ours.fault and has_untrusted_op(self._original):
            right = [_OURS]
        shipped = min(right, key=lambda name: times.get(name, name != preferred))
        agreement = self._entrants[shipped].agreement
        plan |= {
            "inputs": {spec.name: list(spec.shape) for spec in self._model.inputs},
            "shipped": shipped,
            "measured_us": times.get(shipped),
            "stock_us": times.get(_STOCK),
            "stock_note": stock and stock.fault,
            "korch_note": ours.fault,
            "error": agreement and agreement.error,
            "reference": self._judge.reference_name,
            "tuning_s": time.monotonic() - self._tuner.started,
        }
        return Optimized(self._entrants[shipped], plan, self._tuner.listings)

    def _enter_rivals(self, rewrites: str, preferred: str) -> Plan:
        """Ours, again with fewer rewrites if it is wrong, and stock IREE's wherever that could be of use."""
        # The framework takes memory of its own, so it runs before the weights are read here.
        lacks_reference = self._can_run and self._judge.expected is None
        needs_stock = preferred == _STOCK or lacks_reference or (self._can_run and self._settings.measures)
        plan = self._enter_ours(rewrites, {_STOCK: self._original} if needs_stock else {})
        if self._settings.from_plan is not None:
            if fault := self._entrants[preferred].fault:
                raise KorchError(f"the plan's module did not come out right: {fault}")
        elif self._entrants[_OURS].fault:
            plan = self._enter_ours(_SAFE_REWRITES, {})
            if self._entrants[_OURS].fault and self._can_run and not needs_stock:
                self._enter({_STOCK: self._original})
        return plan

    def _enter_ours(self, rewrites: str, beside: Mapping[str, ir.Operation]) -> Plan:
        lowered = self._original.clone(ip=False).operation
        plan = self._tuner.lower(lowered, rewrites)
        if self._tuner.device.target.backend == "cpu" and not self._settings.calls_may_overlap:
            reserve_scratch(lowered)
        self._enter({**beside, _OURS: lowered})
        return plan

    def _enter(self, sources: Mapping[str, ir.Operation]) -> None:
        self._settings.progress("Compiling the module", 0, 0)
        weights = self._tuner.weights
        if weights:
            sources = {name: source.clone(ip=False).operation for name, source in sources.items()}
            for source in sources.values():
                weights.externalize(source)
        encoded = {name: bytecode(source) for name, source in sources.items()}
        codes = self._contest.compile(encoded, limits_s={_STOCK: _STOCK_COMPILE_LIMIT_S})
        del encoded
        self._settings.progress("Checking the module", 0, 0)
        for name, source in sources.items():
            entrant = self._entrants[name] = Entrant(source, codes[name])
            if not entrant.fault:
                entrant.archive = weights.archive(source) if weights else None
                entrant.agreement = self._check(name, entrant) if self._can_run else None

    def _check(self, name: str, entrant: Entrant) -> Agreement:
        outputs = self._contest.outputs(entrant.vmfb, entrant.archive_path)
        if isinstance(outputs, str):
            return Agreement(float("inf"), outputs)
        if self._judge.expected is None and name == _STOCK:
            self._judge.use_reference("stock IREE", outputs)
        return self._judge(outputs)

    def _replay(self, entrant: Entrant) -> str | None:
        """Give the entrant its replayed form, or say why it keeps the plain one."""
        self._settings.progress("Recording the module", 0, 0)
        fault_of = (lambda outputs: self._judge(outputs).fault) if self._can_run else None
        source, is_timed = bytecode(entrant.source), self._settings.measures
        replayed = self._contest.replay(source, entrant.vmfb, fault_of, is_timed, entrant.archive_path)
        if isinstance(replayed, str):
            return replayed
        entrant.code = replayed
        return None

    def _times_us(self, names: list[str]) -> dict[str, float]:
        self._settings.progress("Timing the module", 0, 0)
        # Modules with an archive run apart, so that one copy of the weights is in memory at a time.
        heats = [[name] for name in names] if self._tuner.weights else [names]
        times: dict[str, float] = {}
        for heat in heats:
            modules = {name: self._entrants[name].vmfb for name in heat}
            times |= self._contest.times_us(modules, self._entrants[heat[0]].archive_path)
        return times
