"""One run of all the passes over a module, with what it takes to measure."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.dialects.graph import tensor_blocks
from korch.dialects.kernel import Kernel
from korch.dialects.ops import CANDIDATE, PRIMITIVE_ID, ops_named
from korch.passes.base import Pass
from korch.passes.candidates import Identify
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.fission import Fission
from korch.passes.lower import Lower, symbol_for
from korch.passes.rewrite import Rewrite
from korch.passes.selection.blp import SOLVERS
from korch.passes.selection.oracle import Oracle
from korch.passes.selection.select import Decision, Select
from korch.passes.tuning.cost_model import CostModel
from korch.pipeline.cache import Cache
from korch.pipeline.devices import Device
from korch.pipeline.executables import make_executables
from korch.pipeline.learning import cost_model_for_search, fit_cost_model, shipped_predictor
from korch.pipeline.measure import DEFAULT_BUDGETS_S, DeviceOracle, Progress
from korch.pipeline.passes import PASSES, run_passes
from korch.pipeline.plan import Plan, PlanOracle, left_to_iree, make_plan
from korch.pipeline.selections import SavedSelection
from korch.pipeline.weights import WeightStore
from korch.pipeline.workers import LocalWorkers, Workers

OPTIONAL_PARTS = ("cost-model", "predictor", "droplet", "groups")
_STAGES = {
    Fission.name: "Splitting operators",
    Rewrite.name: "Rewriting",
    Identify.name: "Listing candidates",
    Select.name: "Selecting kernels",
    Lower.name: "Lowering",
}


def no_progress(stage: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Settings:
    budget_s: float | None = None
    solver: str = "auto"
    cache: str | None = None  # A folder, in place of the user's own.
    estimate: bool = False
    cluster: str | None = None
    from_plan: Plan | None = None
    progress: Progress = no_progress
    calls_may_overlap: bool = False  # As under an asynchronous ABI. The module then keeps no buffer between calls.
    without: tuple[str, ...] = ()  # Of `OPTIONAL_PARTS`.

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise KorchError(f"unknown solver '{self.solver}': choose from {', '.join(SOLVERS)}")
        if self.budget_s is not None and not self.budget_s >= 0:
            raise KorchError("the budget is a number of seconds, and cannot be negative")
        for name in self.without:
            if name not in OPTIONAL_PARTS:
                raise KorchError(f"tuning has no part called '{name}': choose from {', '.join(OPTIONAL_PARTS)}")
        if self.without and self.from_plan is not None:
            raise KorchError("a saved plan is built with no tuning: leave --without out")

    @property
    def measures(self) -> bool:
        return not self.estimate and self.from_plan is None


@dataclass(frozen=True)
class Tuner:
    device: Device
    settings: Settings
    workers: Workers
    cache: Cache
    started: float = field(default_factory=time.monotonic)
    weights: WeightStore = field(default_factory=WeightStore)
    has_archive: bool = False  # Whether the weights go to an .irpa.
    listings: dict[str, Callable[[], str]] = field(default_factory=dict)  # Each kernel's source, by its name.

    def _oracle(self) -> Oracle:
        settings = self.settings
        if settings.from_plan is not None:
            return PlanOracle(settings.from_plan)
        if settings.estimate:
            return Oracle()
        usual_s = DEFAULT_BUDGETS_S[self.device.target.backend]
        deadline = self.started + (usual_s if settings.budget_s is None else settings.budget_s)
        return DeviceOracle(self.device, self.workers, self.cache, deadline, settings.progress)

    @cached_property
    def _newest_cost_model(self) -> CostModel:
        return fit_cost_model(self.cache, self.device)

    def _teach(self, oracle: Oracle, module: ir.Operation) -> None:
        """Give the oracle the learned models, once the module's candidates are known."""
        if oracle.measures and "predictor" not in self.settings.without:
            oracle.predictor = shipped_predictor()
        if "cost-model" in self.settings.without:
            return
        if oracle.measures:
            keys = {op.attributes["key"].value for block in tensor_blocks(module) for op in ops_named(block, CANDIDATE)}
            oracle.cost_model = cost_model_for_search(self.cache, self.device, keys)
        else:
            oracle.cost_model = self._newest_cost_model

    def _saved_selection(self, module: ir.Operation, *facts: object) -> SavedSelection | None:
        """Estimates change as the cache grows, and a search with time to spare goes further in each run."""
        settings, device = self.settings, self.device
        if not settings.measures or (settings.budget_s or 0) > DEFAULT_BUDGETS_S[device.target.backend]:
            return None
        return SavedSelection(self.cache, module, device.name, settings.solver, settings.without, *facts)

    def _prepare(self, kernels: Iterable[tuple[Kernel, Implementation]]) -> dict[str, str]:
        target, chosen = self.device.target, list(kernels)
        for kernel, each in chosen:
            source = generators(target)[each.generator].source
            self.listings[symbol_for(kernel, each)] = partial(source, kernel, each.config)
        return make_executables(chosen, target, self.workers, self.cache) if target.backend == "cuda" else {}

    def lower(self, module: ir.Operation, rewrites: str = "all") -> Plan:
        """Tune the module and lower it in place."""
        decisions: list[Decision] = []
        left: list[dict[str, str]] = []
        primitives = 0

        @contextmanager
        def around(step: Pass) -> Iterator[None]:
            nonlocal primitives
            if step.name in _STAGES:
                self.settings.progress(_STAGES[step.name], 0, 0)
            is_select = isinstance(step, Select)
            with oracle.requiring_a_fit() if is_select and isinstance(oracle, PlanOracle) else nullcontext():
                yield
            if isinstance(step, Fission):
                left.extend(left_to_iree(module))
                primitives = sum(
                    PRIMITIVE_ID in op.attributes for block in tensor_blocks(module) for op in block.operations
                )
            if isinstance(step, Identify) and self.settings.from_plan is None:
                self._teach(oracle, module)

        oracle = self._oracle()
        droplet, groups = (name not in self.settings.without for name in ("droplet", "groups"))
        configured = {
            Rewrite: Rewrite(rewrites),
            Select: Select(
                self.settings.solver, droplet=droplet, groups=groups, oracle=oracle, observer=decisions.append
            ),
            Lower: Lower(self.weights.keep, self._prepare),
        }
        self.device.target.attach(module)
        passes = [configured.get(kind) or kind() for kind in PASSES]
        search_start, search_end = PASSES.index(Identify), PASSES.index(Lower)
        run_passes(module, passes[:search_start], around)
        saved = self._saved_selection(module, primitives, left)
        plan = saved.recall() if saved else None
        if plan is None:
            run_passes(module, passes[search_start:search_end], around)
            plan = make_plan(decisions, self.device.target, primitives, left)
            if saved and isinstance(oracle, DeviceOracle):
                saved.save(plan, oracle.rows)
        run_passes(module, passes[search_end:], around)
        estimated = self.settings.estimate or bool((self.settings.from_plan or {}).get("estimated"))
        return {**plan, "rewrites": rewrites, "estimated": estimated}


@contextmanager
def open_tuner(device: Device, settings: Settings) -> Iterator[Tuner]:
    if settings.measures and not device.is_present and not settings.cluster:
        name = f"{device.target.backend}:{device.target.arch}"
        raise KorchError(f"there is no {name} device here to measure on: use --estimate, or --cluster ADDRESS")
    with Cache(settings.cache) as cache, _workers(device, settings) as workers:
        yield Tuner(device, settings, workers, cache)


def _workers(device: Device, settings: Settings) -> AbstractContextManager[Workers]:
    if settings.cluster is None:
        return LocalWorkers(device.worker_count)
    from korch.pipeline.cluster import ClusterWorkers  # Ray is an optional dependency.

    return ClusterWorkers(settings.cluster, use_gpus=device.target.backend == "cuda")
