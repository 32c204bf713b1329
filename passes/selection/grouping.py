"""Groups: independent contractions of a plan that each leave the device part idle, launched and tuned together.

The first binary program needs every input of an option to rank below all its outputs, which sibling branches rarely
meet. So a second one follows, over the plan's kernels and groups of those that share a wave.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from korch.dialects.errors import Unsupported
from korch.dialects.graph import Graph
from korch.dialects.kernel import Kernel
from korch.passes.candidates.forming import place_group
from korch.passes.candidates.growth import MAX_BUFFERS, Candidate
from korch.passes.codegen.generator import Config, Generator, Implementation
from korch.passes.codegen.group import GroupGenerator, members_of
from korch.passes.selection.blp import select
from korch.passes.selection.ledger import Ledger
from korch.passes.selection.oracle import Oracle, Outcome, Trial
from korch.passes.selection.problem import Option
from korch.passes.selection.regions import Choice
from korch.passes.selection.tuning import tune
from korch.passes.selection.waves import Places, launch_order, waves

_SIZES = (4, 2)  # Each wave is cut both ways, and the binary program chooses.
_IDLE_SHARE = 0.1  # A member leaves at least this much of the device unused when it runs alone.
_HOPEFUL_RATIO = 0.95  # Of its members' time, the most that a group may take by estimate, to be tried.
_WORTH_MEASURING = 0.003  # Of the plan's time, that a group is expected to save in all its uses.
# What groups may add to the trials so far, and the least that they get. A group's trial counts once for each member.
_TRIAL_SHARE, _MIN_TRIALS = 0.1, 24
_SOLVER_SECONDS = 2.0


@dataclass(frozen=True)
class _Proposal:
    places: Places  # Of its members in the plan.
    members: tuple[Choice, ...]
    candidate: Candidate
    expected_us: float

    @property
    def kernel(self) -> Kernel:
        return self.candidate.placement.kernel

    @property
    def apart_us(self) -> float:
        return sum(member.latency_us for member in self.members)


@dataclass
class _Rationed(Oracle):
    """Another oracle, which starts a group from its members' tuned configurations and measures only so much."""

    measures: ClassVar[bool] = True
    oracle: Oracle
    trials_left: float
    starts: dict[Kernel, list[Config]] = field(default_factory=dict)

    def seeds(self, kernel: Kernel, generator: Generator) -> list[Config]:
        return self.starts[kernel]

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        allowed = []
        for trial in trials:
            if self.trials_left <= 0:
                break
            self.trials_left -= len(members_of(trial.kernel))
            allowed.append(trial)
        return [*self.oracle.measure(allowed, optional=optional), *[None] * (len(trials) - len(allowed))]


class Grouping:
    def __init__(self, graph: Graph, plan: Sequence[Choice], oracle: Oracle, generator: GroupGenerator) -> None:
        self._plan, self._oracle, self._generator = plan, oracle, generator
        self._placements = [choice.candidate.placement for choice in plan]
        self._waves = waves(graph, self._placements)
        self.ledger = Ledger(oracle, [generator])

    def run(self, solver: str, droplet: bool, trials_so_far: int) -> list[Choice]:
        """The plan in launch order, with groups in place of their members where that is faster."""
        proposals = [each for wave in self._waves for each in self._proposals(wave)]
        if self._oracle.measures:
            self._measure(proposals, max(_MIN_TRIALS, _TRIAL_SHARE * trials_so_far), droplet)
        else:
            self.ledger.measure([self._trial(each) for each in proposals], optional=False)
        groups = {
            each.places: Choice(each.candidate, *self.ledger.best[each.kernel], each.members)
            for each in proposals
            if self._ratio(each) < self._generator.max_ratio
        }
        chosen = self._cheapest(groups, solver) if groups else {}
        grouped = {place for places in chosen for place in places}
        launches = chosen | {(place,): choice for place, choice in enumerate(self._plan) if place not in grouped}
        return [launches[places] for places in launch_order(self._placements, list(launches))]

    def _cheapest(self, groups: dict[Places, Choice], solver: str) -> dict[Places, Choice]:
        """Each kernel must run just once. That gives every input a producer, so the options need name none."""
        kernels = sorted({place for places in groups for place in places})
        columns = [*(((place,), self._plan[place]) for place in kernels), *groups.items()]
        options = [Option((), places, choice.latency_us, places) for places, choice in columns]
        selection = select(options, kernels, solver=solver, start=range(len(kernels)), time_limit_s=_SOLVER_SECONDS)
        return dict(columns[index] for index in selection.chosen)

    def _proposals(self, wave: Sequence[int]) -> Iterator[_Proposal]:
        """They follow from estimates alone, so that a plan's groups are found again with no device."""
        alone, kernels = self._generator.alone, {place: self._placements[place].kernel for place in wave}
        able = [
            place
            for place, kernel in kernels.items()
            if kernel.form in ("contract", "chain") and self._plan[place].implementation.generator == alone.name
        ]
        idle = [place for place in able if len(able) > 1 and self._generator.idle_share(kernels[place]) > _IDLE_SHARE]
        # Members of like length end together, and one order gives repeated layers one key.
        idle.sort(key=lambda place: (-alone.estimate_us(kernels[place]), kernels[place].key))
        cuts = [tuple(idle[start : start + size]) for size in _SIZES for start in range(0, len(idle), size)]
        for places in dict.fromkeys(cut for cut in cuts if len(cut) > 1):
            members = tuple(self._plan[place] for place in places)
            with suppress(Unsupported):
                candidate = _joined([member.candidate for member in members])
                # Only the ratio of the estimates is trusted.
                apart_us = sum(alone.estimate_us(kernels[place]) for place in places)
                ratio = self._generator.estimate_us(candidate.placement.kernel) / apart_us
                if ratio < _HOPEFUL_RATIO and self._oracle.admits(candidate):
                    yield _Proposal(places, members, candidate, ratio * sum(each.latency_us for each in members))

    def _trial(self, proposal: _Proposal) -> Trial:
        first = self.ledger.oracle.seeds(proposal.kernel, self._generator)[0]
        return Trial(proposal.kernel, Implementation.of(self._generator.name, first), proposal.expected_us)

    def _ratio(self, proposal: _Proposal) -> float:
        best = self.ledger.best.get(proposal.kernel)
        return best[1] / proposal.apart_us if best else math.inf

    def _measure(self, proposals: Sequence[_Proposal], trials: float, droplet: bool) -> None:
        """Those that promise most go first, with up to half of the trials. The rest tune those that gain."""
        by_kernel, uses = {each.kernel: each for each in proposals}, Counter(each.kernel for each in proposals)
        savings_us = {kernel: uses[kernel] * (each.apart_us - each.expected_us) for kernel, each in by_kernel.items()}
        least_us = _WORTH_MEASURING * sum(choice.latency_us for choice in self._plan)
        self.ledger.oracle = rationed = _Rationed(self._oracle, trials / 2)
        for kernel in sorted(savings_us, key=savings_us.__getitem__, reverse=True):
            if savings_us[kernel] > least_us:
                configs = [member.implementation.config for member in by_kernel[kernel].members]
                with suppress(Unsupported):
                    rationed.starts[kernel] = self._generator.seeds_from(kernel, configs)
        self.ledger.measure([self._trial(by_kernel[kernel]) for kernel in rationed.starts], optional=True)
        rationed.trials_left += trials / 2
        faster = {kernel: uses[kernel] for kernel in rationed.starts if self._ratio(by_kernel[kernel]) < 1}
        tune(self.ledger, faster, descends=droplet)


def _joined(members: Sequence[Candidate]) -> Candidate:
    """Members may recompute the same primitive, which the group then holds once."""
    primitives = {each.id: each for member in members for each in member.primitives}
    computed = {each.output for each in primitives.values()}
    inputs = {tensor for member in members for tensor in member.placement.inputs}
    outputs = [tensor for member in members for tensor in member.placement.outputs]
    if len(computed) < len(primitives) or not computed.isdisjoint(inputs) or len(set(outputs)) < len(outputs):
        raise Unsupported("its members come by one tensor in different ways")
    if len(inputs) + len(outputs) > MAX_BUFFERS:
        raise Unsupported("it has too many buffers")
    placement = place_group(list(primitives.values()), outputs)
    return Candidate(tuple(primitives.values()), placement)
