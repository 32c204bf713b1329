"""The lazy search: sweep, measure what the plan uses, repeat. The binary program has the last word."""

import math
from collections import Counter
from collections.abc import Sequence

from korch.dialects.errors import KorchError
from korch.dialects.graph import Graph
from korch.dialects.kernel import Kernel
from korch.passes.candidates.growth import Candidate
from korch.passes.selection.blp import Selection, select
from korch.passes.selection.ledger import Ledger
from korch.passes.selection.problem import Infeasible, Option
from korch.passes.selection.sweep import sweep
from korch.passes.selection.tuning import tune

# Rounds, and the factor on the estimates of what is not measured yet. Lasting optimism would never stop.
_PHASES = ((6, 1.0), (2, 0.85))
_DEEPER_PHASES = ((4, 0.75), (4, 0.6), (4, 0.45))  # For a budget that is larger than usual.
_STOCK_SHARE = 0.02  # Of the plan's time: a kernel above it that misses its estimate is offered to other generators.
_SOLVER_SECONDS = 5.0


class Search:
    def __init__(self, graph: Graph, candidates: Sequence[Candidate], ledger: Ledger) -> None:
        self._graph, self._candidates, self._ledger = graph, candidates, ledger
        self.kernels = [candidate.placement.kernel for candidate in candidates]
        ranks = {tensor: graph.ranks[tensor] for tensor in graph.producers if not tensor.constant}
        self.results = [ranks[tensor] for tensor in graph.results if tensor in ranks]
        self._wiring = [
            (
                tuple(ranks[tensor] for tensor in candidate.placement.inputs if tensor in ranks),
                tuple(ranks[tensor] for tensor in candidate.placement.outputs),
                # Two kernels could round one reduction differently.
                tuple(primitive.id for primitive in candidate.primitives if primitive.reduced),
            )
            for candidate in candidates
        ]

    def options(self, hope: float) -> list[Option]:
        """With an infinite `hope`, only what has been measured can be chosen."""
        latencies = {kernel: self._ledger.latency_us(kernel, hope) for kernel in dict.fromkeys(self.kernels)}
        return [
            Option(ins, outs, latencies[kernel], once) for (ins, outs, once), kernel in zip(self._wiring, self.kernels)
        ]

    def run(self, solver: str, droplet: bool = True) -> Selection:
        ledger = self._ledger
        # One whole plan is measured whatever the budget, so that there is always a valid result.
        while missing := self._unmeasured(1.0 if not ledger.best else 3.0):
            ledger.try_next(missing, optional=False)
            if self._is_measured_plan_possible():
                break
        if ledger.oracle.measures:
            self._explore(_PHASES)
            self._second_opinions()
            tune(ledger, self._uses(), descends=droplet)
        for phase in _DEEPER_PHASES:
            if ledger.oracle.has_time_to_spare:
                self._explore([phase])
                tune(ledger, self._uses(), descends=droplet, is_thorough=True)
        return select(self.options(math.inf), self.results, solver=solver, time_limit_s=_SOLVER_SECONDS)

    def _explore(self, phases: Sequence[tuple[int, float]]) -> None:
        for rounds, hope in phases:
            for _ in range(rounds):
                if not (missing := self._unmeasured(hope)):
                    break
                if not self._ledger.try_next(missing, optional=True):
                    return

    def _second_opinions(self) -> None:
        ledger, uses = self._ledger, self._uses()
        total_us = sum(ledger.best[kernel][1] * count for kernel, count in uses.items())
        doubtful = [
            kernel
            for kernel, count in uses.items()
            if ledger.best[kernel][1] * count > _STOCK_SHARE * total_us
            and min(ledger.untried(kernel).values(), default=math.inf) < 2 * ledger.best[kernel][1]
        ]
        ledger.try_next(doubtful, optional=True)

    def _uses(self) -> Counter[Kernel]:
        return Counter(self.kernels[index] for index in sweep(self.options(math.inf), self.results))

    def _is_measured_plan_possible(self) -> bool:
        try:
            return bool(self._uses())
        except Infeasible:
            return False

    def _unmeasured(self, hope: float) -> list[Kernel]:
        """The kernels of the best plan that have no measurement, those that weigh most first."""
        options = self.options(hope)
        try:
            plan = sweep(options, self.results)
        except Infeasible:
            raise KorchError(self._why_infeasible(options)) from None
        weights: Counter[Kernel] = Counter()
        for index in plan:
            if self.kernels[index] not in self._ledger.best:
                weights[self.kernels[index]] += round(options[index].latency_us)
        return [kernel for kernel, _ in weights.most_common()]

    def _why_infeasible(self, options: Sequence[Option]) -> str:
        for candidate, option in zip(self._candidates, options):
            if len(candidate.primitives) == 1 and math.isinf(option.latency_us):
                where = ", ".join(candidate.primitives[0].origins[:3]) or "an op with no location"
                reasons = self._ledger.reasons(candidate.placement.kernel)
                return "\n  ".join([f"no generator gives a right kernel for {where}", *reasons])
        return "the candidates do not cover the graph"
