"""The parts of a plan that only explain it: how its kernels are wired, and what they were chosen over."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from korch.dialects.kernel import Kernel
from korch.dialects.tensor import NARROW_FLOATS, Tensor
from korch.passes.candidates.growth import Candidate
from korch.passes.selection.ledger import Ledger
from korch.passes.selection.regions import Choice
from korch.passes.selection.runner_up import best_without
from korch.passes.selection.select import Decision


def rationales(decisions: Sequence[Decision], op_name: Callable[[str], str]) -> Iterator[dict[str, Any]]:
    """Further fields for each kernel of the plan, in launch order."""
    number = 0
    for decision in decisions:
        writers: dict[Tensor, int] = {}
        for choice, other_cut in zip(decision.plan, _other_cuts(decision)):
            placement, ledger = choice.candidate.placement, decision.ledger_of(choice)
            generator = ledger.generators[choice.implementation.generator]
            yield {
                "reads": sorted({writers[tensor] for tensor in placement.inputs if tensor in writers}),
                "nodes": _nodes(choice.candidate, op_name),
                "is_narrow": any(tensor.dtype in NARROW_FLOATS for tensor in placement.inputs),
                "estimate_us": round(generator.estimate_us(placement.kernel), 3),
                "other_code": _other_code(ledger, choice),
                "other_cut": other_cut,
            }
            writers = dict.fromkeys(placement.outputs, number) | writers
            number += 1


def _nodes(candidate: Candidate, op_name: Callable[[str], str]) -> list[dict[str, Any]]:
    places = {primitive.output: place for place, primitive in enumerate(candidate.primitives)}
    return [
        {
            "kind": primitive.kind,
            "op": op_name(primitive.origins[-1]) if primitive.origins else "",
            "shape": list(primitive.output.shape),
            "reads": [places[tensor] for tensor in primitive.inputs if tensor in places],
        }
        for primitive in candidate.primitives
    ]


def _other_code(ledger: Ledger, choice: Choice) -> dict[str, Any] | None:
    """The second fastest implementation of the same kernel."""
    outcomes = ledger.outcomes[choice.candidate.placement.kernel].items()
    others = {each: outcome.latency_us for each, outcome in outcomes if outcome.latency_us is not None}
    others.pop(choice.implementation, None)
    if not others:
        return None
    best = min(others, key=others.__getitem__)
    return {"generator": best.generator, "config": best.config, "latency_us": round(others[best], 3)}


def _other_cuts(decision: Decision) -> Iterator[dict[str, Any] | None]:
    """From measured kernels where those suffice, and otherwise from estimates too."""
    search, chosen = decision.search, decision.selection.chosen
    measured, estimated = search.options(math.inf), search.options(1.0)
    places = {id(decision.candidates[index]): place for place, index in enumerate(chosen)}
    for choice in decision.plan:
        if choice.members:
            extra_us = sum(member.latency_us for member in choice.members) - choice.latency_us
            yield _cut(1, [member.candidate for member in choice.members], extra_us, decision.ledger.oracle.measures)
            continue
        place = places[id(choice.candidate)]
        sure = best_without(measured, search.results, chosen, place)
        if swap := sure or best_without(estimated, search.results, chosen, place):
            added = [decision.candidates[index] for index in swap.added]
            yield _cut(len(swap.removed), added, swap.extra_us, sure is not None and decision.ledger.oracle.measures)
        else:
            yield None


def _cut(replaces: int, added: Sequence[Candidate], extra_us: float, is_measured: bool) -> dict[str, Any]:
    return {
        "replaces": replaces,
        "kernels": [[primitive.kind for primitive in each.primitives] for each in added],
        "rewrites": sorted({primitive.rule for each in added for primitive in each.primitives if primitive.rule}),
        "extra_us": round(extra_us, 3),
        "is_measured": is_measured,
    }


def fates(decisions: Sequence[Decision]) -> dict[str, int]:
    """How many candidates came to each end."""
    counts: Counter[str] = Counter()
    for decision in decisions:
        chosen = set(decision.selection.chosen)
        for index, kernel in enumerate(decision.search.kernels):
            counts["chosen" if index in chosen else _why_not(decision.ledger, kernel)] += 1
    return dict(counts.most_common())


def _why_not(ledger: Ledger, kernel: Kernel) -> str:
    if kernel in ledger.best and ledger.oracle.measures:
        return "measured, and part of no faster plan"
    if kernel in ledger.best or ledger.untried(kernel):
        return "not measured: by its estimate, part of no faster plan" + ", or out of time" * ledger.oracle.measures
    return "failed to compile, to run or to be right" if ledger.outcomes.get(kernel) else "covered by no generator"
