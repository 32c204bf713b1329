"""The pass that picks the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.errors import KorchError, Unsupported
from korch.dialects.graph import Graph, tensor_blocks
from korch.dialects.kernel import Kernel
from korch.dialects.reader import read_graph
from korch.passes.base import Pass
from korch.passes.candidates import read_candidates
from korch.passes.candidates.growth import Candidate
from korch.passes.codegen.generator import Generator
from korch.passes.codegen.registry import generators, group_generator
from korch.passes.selection.blp import Selection
from korch.passes.selection.grouping import Grouping
from korch.passes.selection.ledger import Ledger
from korch.passes.selection.oracle import Oracle
from korch.passes.selection.regions import Choice, write_plan
from korch.passes.selection.search import Search
from korch.passes.target import Target


@dataclass(frozen=True)
class Decision:
    """What was chosen for one block, and from what."""

    graph: Graph  # Its IR values are gone once the plan is written.
    candidates: Sequence[Candidate]
    ledger: Ledger
    selection: Selection  # Among the candidates, before any are grouped.
    plan: Sequence[Choice]
    search: Search
    group_ledger: Ledger

    def ledger_of(self, choice: Choice) -> Ledger:
        return self.group_ledger if choice.members else self.ledger

    @property
    def saved_us(self) -> float:
        """By the groups."""
        groups = [choice for choice in self.plan if choice.members]
        return sum(sum(member.latency_us for member in each.members) - each.latency_us for each in groups)


class _Table(Oracle):
    """Latencies by the ids of a candidate's primitives."""

    def __init__(self, text: str, candidates: Sequence[Candidate]) -> None:
        try:
            entries = [entry.split(":") for entry in text.split(",")]
            table = {frozenset(map(int, ids.split("+"))): float(latency) for ids, latency in entries}
        except ValueError:
            raise KorchError(f"'{text}' is no table of latencies, such as 0:5,1:5,0+1:8") from None
        listed = ((each, frozenset(primitive.id for primitive in each.primitives)) for each in candidates)
        self._latencies = {each.placement.kernel: table[ids] for each, ids in listed if ids in table}

    def estimate_us(self, kernel: Kernel, generator: Generator) -> float:
        if kernel not in self._latencies:
            raise Unsupported("it is not in the table")
        return self._latencies[kernel]


@dataclass(frozen=True)
class Select(Pass):
    """Keep the cheapest set of candidates that computes the results, each as a `korch.kernel`."""

    name: ClassVar[str] = "korch-select"
    solver: str = "auto"
    latencies: str = ""  # In place of estimates, microseconds by primitive ids, as in 0:5,1:5,0+1:8.
    generator: str = ""  # Use this one alone.
    droplet: bool = True  # Tune the parameters of the chosen kernels.
    groups: bool = True  # Try launching independent contractions together.
    oracle: Oracle = field(default_factory=Oracle)
    observer: Callable[[Decision], None] | None = None

    def apply(self, module: ir.Operation) -> None:
        target = Target.of(module)
        together = group_generator(target)
        available = {name: each for name, each in generators(target).items() if each is not together}
        if self.generator and self.generator not in available:
            raise KorchError(f"there is no generator called '{self.generator}': choose from {', '.join(available)}")
        allowed = [available[self.generator]] if self.generator else available.values()
        ledger = Ledger(self.oracle, allowed)
        for block in tensor_blocks(module):
            graph = read_graph(block)
            if all(primitive.output.constant for primitive in graph.primitives()):
                continue
            candidates = list(filter(self.oracle.admits, read_candidates(graph)))
            if self.latencies:
                ledger = Ledger(_Table(self.latencies, candidates), allowed)
            search = Search(graph, candidates, ledger)
            selection = search.run(self.solver, self.droplet)
            plan = [Choice(candidates[index], *ledger.best[search.kernels[index]]) for index in selection.chosen]
            grouping = Grouping(graph, plan, ledger.oracle, together)
            if self.groups:
                plan = grouping.run(self.solver, self.droplet, sum(map(len, ledger.outcomes.values())))
            if self.observer:
                self.observer(Decision(graph, candidates, ledger, selection, plan, search, grouping.ledger))
            write_plan(graph, plan)
