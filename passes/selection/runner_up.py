"""The next best way to cut the graph around each chosen kernel. It explains a plan, and does not change it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from korch.passes.selection.problem import Infeasible, Option, plan_latency_us
from korch.passes.selection.sweep import sweep

_NEIGHBOURS = 2  # On each side, in launch order: the kernels that may change too.
_BEAM_WIDTH = 4


@dataclass(frozen=True)
class Swap:
    removed: list[int]  # Indices of options, as is `added`.
    added: list[int]
    extra_us: float


def best_without(options: Sequence[Option], results: Sequence[int], plan: Sequence[int], place: int) -> Swap | None:
    """A cheap change to a plan in launch order that does without `plan[place]`, if there is one nearby."""
    start, stop = max(place - _NEIGHBOURS, 0), place + _NEIGHBOURS + 1
    before, window, after = (
        [options[index] for index in part] for part in (plan[:start], plan[start:stop], plan[stop:])
    )
    given = {tensor for option in before for tensor in option.outputs}
    taken = {each for option in (*before, *after) for each in option.exclusive}
    made = {tensor for option in window for tensor in option.outputs}
    needed = made.intersection([*results, *(tensor for option in after for tensor in option.inputs)]) - given
    low, high = min(before[-1].outputs) if before else -math.inf, max(made)

    free = [
        index
        for index, option in enumerate(options)
        if low < option.outputs[0] <= high and index != plan[place] and taken.isdisjoint(option.exclusive)
    ]
    local = [
        replace(options[index], inputs=tuple(each for each in options[index].inputs if each not in given))
        for index in free
    ]
    try:
        other = [free[position] for position in sweep(local, needed, _BEAM_WIDTH)]
    except Infeasible:
        return None
    removed = [index for index in plan[start:stop] if index not in other]
    added = [index for index in other if index not in plan[start:stop]]
    return Swap(removed, added, plan_latency_us(options, added) - plan_latency_us(options, removed))
