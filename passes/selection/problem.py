"""The selection problem, as plain data.

A tensor is an int: its topological rank. Graph inputs are left out, since no kernel has to write them.
A plan is a list of indices into the options. It is valid when each result, and each input of a chosen
option, has a chosen producer, and no exclusive id is computed twice.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from korch.dialects.errors import KorchError


@dataclass(frozen=True)
class Option:
    """One implementation of one candidate kernel."""

    inputs: tuple[int, ...]  # All rank below all the outputs, so no choice of options has a cycle.
    outputs: tuple[int, ...]
    latency_us: float  # An option with an infinite latency is never chosen.
    exclusive: tuple[int, ...] = ()  # Ids, of reductions say, that at most one chosen option may compute.


class Infeasible(KorchError):
    """No set of the options computes the results."""


def plan_latency_us(options: Sequence[Option], plan: Iterable[int]) -> float:
    return sum(options[index].latency_us for index in plan)


def usable_options(options: Sequence[Option], results: Iterable[int]) -> list[int]:
    """The options that a cheapest plan may hold, in launch order.

    Left out are those with an input that cannot be made, those that lead to no result, and all but the
    fastest implementation of a candidate.
    """
    fastest: dict[tuple[tuple[int, ...], ...], int] = {}
    for index, option in enumerate(options):
        candidate = option.inputs, option.outputs, option.exclusive
        to_beat = options[fastest[candidate]].latency_us if candidate in fastest else float("inf")
        if option.latency_us < to_beat:
            fastest[candidate] = index

    made: set[int] = set()
    runnable = []
    for index in launch_order(options, fastest.values()):
        option = options[index]
        if option.inputs and max(option.inputs) >= min(option.outputs):
            raise ValueError(f"the inputs of {option} do not rank below its outputs")
        if made.issuperset(option.inputs):
            made.update(option.outputs)
            runnable.append(index)

    wanted = set(results)
    if not wanted <= made:
        raise Infeasible(f"no set of kernels computes tensor {min(wanted - made)}")
    useful = []
    for index in reversed(runnable):
        if not wanted.isdisjoint(options[index].outputs):
            wanted.update(options[index].inputs)
            useful.append(index)
    return useful[::-1]


def launch_order(options: Sequence[Option], plan: Iterable[int]) -> list[int]:
    """Producers before consumers: a producer's first output ranks below its consumer's."""
    return sorted(plan, key=lambda index: (min(options[index].outputs), index))


def without_spare_kernels(options: Sequence[Option], plan: Iterable[int], results: Iterable[int]) -> list[int]:
    """The plan in launch order, less each kernel whose outputs are unread or also written by another."""
    ordered = launch_order(options, plan)
    writers = Counter(tensor for index in ordered for tensor in options[index].outputs)
    needed = set(results)
    kept = []
    for index in reversed(ordered):
        option = options[index]
        if any(tensor in needed and writers[tensor] == 1 for tensor in option.outputs):
            needed.update(option.inputs)
            kept.append(index)
        else:
            writers.subtract(option.outputs)
    return kept[::-1]


def is_valid(options: Sequence[Option], plan: Iterable[int], results: Iterable[int]) -> bool:
    """Whether launching the plan in the given order computes the results."""
    made: set[int] = set()
    claimed: set[int] = set()
    for index in plan:
        option = options[index]
        if not made.issuperset(option.inputs) or not claimed.isdisjoint(option.exclusive):
            return False
        made.update(option.outputs)
        claimed.update(option.exclusive)
    return made.issuperset(results)
