"""A fast, nearly optimal selection: a beam search backwards over the tensors still needed.

Each step takes the last tensor that is still needed, and tries each option that writes it. Partial plans
that need the same tensors merge, so with an unbounded beam this is exact dynamic programming.

Partial plans are ranked by their cost so far plus the cost of finishing them greedily. Summing a price
per needed tensor would count shared ancestors twice, and cost so far alone would favour the plan that
puts work off. Greedy finishes soon run into each other, so remembering them keeps the sweep linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from korch.passes.selection.problem import Infeasible, Option, plan_latency_us, usable_options, without_spare_kernels

# Tensors and exclusive ids share one row of positions. A state is (position, needed, made, barred): the
# position of the last needed tensor, and three masks whose bit i stands for `position - i`. Being relative,
# the masks stay short in a deep graph, and shifting them forgets what can no longer matter.
State: TypeAlias = tuple[int, int, int, int]
FINISHED: State = (-1, 0, 0, 0)

Trail: TypeAlias = "tuple[int, Trail] | None"  # The chosen options, as a list that shares its tail.

MAX_WIDTH = 4096


class _Move(NamedTuple):
    """An option as a way to write one of its outputs, with masks relative to that output."""

    latency_us: float
    needs: int
    makes: int
    uses: int  # Its inputs and its exclusive ids: none may be barred.
    bars: int  # Its exclusive ids, and the tensors that it keeps to itself by computing those.
    option: int


def sweep(options: Sequence[Option], results: Iterable[int], width: int = 16) -> list[int]:
    """Indices of a cheap valid plan, in launch order. `width` partial plans go on from each tensor."""
    results = set(results)
    if not results:
        return []
    search = _Search(options, results)
    plan, pruned = search.run(width)
    while plan is None and pruned and width < MAX_WIDTH:  # Exclusive ids led the whole beam into dead ends.
        width *= 4
        plan, pruned = search.run(width)
    if plan is None:
        raise Infeasible("found no set of kernels that computes each reduction only once")
    return without_spare_kernels(options, plan, results)


class _Search:
    def __init__(self, options: Sequence[Option], results: set[int]) -> None:
        usable = usable_options(options, results)
        ordered = [options[index] for index in usable]
        tensor_at, exclusive_at = _positions(ordered)
        dependents = _dependents(ordered)
        last = max(tensor_at[tensor] for tensor in results)
        self.start: State = (last, _mask(results, tensor_at, last), 0, 0)
        self.conflict_us = plan_latency_us(options, usable) + 1  # Worse than any valid plan.
        self.finish_us: dict[State, float] = {FINISHED: 0.0}

        self.moves: dict[int, list[_Move]] = defaultdict(list)
        for index, option in zip(usable, ordered):
            first = min(option.outputs)
            hidden = [tensor for exclusive in option.exclusive for tensor in dependents[exclusive] if tensor < first]
            for tensor in option.outputs:
                position = tensor_at[tensor]
                claims = _mask(option.exclusive, exclusive_at, position)
                makes = _mask(option.outputs, tensor_at, position)
                bars = _mask(hidden, tensor_at, position) | claims
                needs = _mask(option.inputs, tensor_at, position)
                self.moves[position].append(_Move(option.latency_us, needs, makes, needs | claims, bars, index))
        for position in sorted(self.moves):
            self._rank_moves(position)

    def _rank_moves(self, position: int) -> None:
        """Put first the best way to make this tensor, were it the only one needed: the greedy choice."""
        alone = (position, 1, 0, 0)
        self.moves[position].sort(key=lambda move: move.latency_us + self._greedy_us(_after(alone, move)))

    def _greedy_us(self, state: State) -> float:
        """What it costs to finish from here by always taking the greedy choice."""
        steps = []
        while (total_us := self.finish_us.get(state)) is None:
            position, needed, _, barred = state
            moves = self.moves[position]
            for move in moves:
                if not (move.uses & barred or move.bars & needed):
                    steps.append((state, move.latency_us))
                    break
            else:
                move = moves[0]
                steps.append((state, self.conflict_us))
            state = _after(state, move)
        for state, latency_us in reversed(steps):
            total_us += latency_us
            self.finish_us[state] = total_us
        return total_us

    def run(self, width: int) -> tuple[list[int] | None, bool]:
        """The best plan found, if any, and whether the beam had to drop a state."""
        waiting: dict[int, dict[State, tuple[float, Trail]]] = defaultdict(dict)
        waiting[self.start[0]][self.start] = (0.0, None)
        pruned = False
        for position in range(self.start[0], -1, -1):
            beam = list(waiting.pop(position, {}).items())
            if len(beam) > width:
                beam.sort(key=lambda entry: entry[1][0] + self._greedy_us(entry[0]))
                pruned = True
            for state, (spent_us, trail) in beam[:width]:
                _, needed, _, barred = state
                for move in self.moves[position]:
                    if move.uses & barred or move.bars & needed:
                        continue
                    following = _after(state, move)
                    rivals = waiting[following[0]]
                    rival = rivals.get(following)
                    total_us = spent_us + move.latency_us
                    if rival is None or total_us < rival[0]:
                        rivals[following] = (total_us, (move.option, trail))

        if FINISHED not in waiting[-1]:
            return None, pruned
        plan = []
        _, trail = waiting[-1][FINISHED]
        while trail is not None:
            index, trail = trail
            plan.append(index)
        return plan, pruned


def _after(state: State, move: _Move) -> State:
    position, needed, made, barred = state
    made |= move.makes
    needed = (needed | move.needs) & ~made
    if not needed:
        return FINISHED
    skipped = (needed & -needed).bit_length() - 1
    return position - skipped, needed >> skipped, made >> skipped, (barred | move.bars) >> skipped


def _positions(ordered: Sequence[Option]) -> tuple[dict[int, int], dict[int, int]]:
    """Number the tensors by rank, and put each exclusive id just below the first output that computes it."""
    ids_at: dict[int, list[int]] = defaultdict(list)
    seen: set[int] = set()
    for option in ordered:
        for exclusive in option.exclusive:
            if exclusive not in seen:
                seen.add(exclusive)
                ids_at[min(option.outputs)].append(exclusive)

    tensor_at: dict[int, int] = {}
    exclusive_at: dict[int, int] = {}
    for tensor in sorted({tensor for option in ordered for tensor in option.outputs}):
        for exclusive in ids_at[tensor]:
            exclusive_at[exclusive] = len(tensor_at) + len(exclusive_at)
        tensor_at[tensor] = len(tensor_at) + len(exclusive_at)
    return tensor_at, exclusive_at


def _dependents(ordered: Sequence[Option]) -> dict[int, list[int]]:
    """For each exclusive id, the tensors that cannot be made without it, up to the last option that computes it.

    Once an option computes the id, those that rank below its outputs are out of reach. Knowing so at once
    keeps the beam out of dead ends.
    """
    last_claim = {exclusive: min(option.outputs) for option in ordered for exclusive in option.exclusive}
    unavoidable: dict[int, set[int]] = {}
    for option in ordered:
        ids = set(option.exclusive).union(*[unavoidable[tensor] for tensor in option.inputs])
        for tensor in option.outputs:
            if tensor in unavoidable:
                unavoidable[tensor] &= ids
            else:
                unavoidable[tensor] = {exclusive for exclusive in ids if tensor < last_claim[exclusive]}

    dependents = defaultdict(list)
    for tensor, ids in unavoidable.items():
        for exclusive in ids:
            dependents[exclusive].append(tensor)
    return dependents


def _mask(members: Iterable[int], position_of: dict[int, int], origin: int) -> int:
    mask = 0
    for member in members:
        distance = origin - position_of[member]
        if distance >= 0:
            mask |= 1 << distance
    return mask
