"""Tuning the chosen kernels' parameters, with one Droplet search each. Their proposals are compiled together."""

from collections.abc import Mapping
from functools import partial

from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Implementation
from korch.passes.selection.ledger import Ledger
from korch.passes.selection.oracle import Outcome, Trial
from korch.passes.tuning.droplet import DropletSearch, Timing

# Trials are dealt out by share of the plan's time: one for each of these, up to a limit.
_SHARE_PER_TRIAL = 0.005
_MAX_TRIALS = 14
_MAX_WIDE_TRIALS = 48
_THOROUGH = 10  # Times as many.


def tune(ledger: Ledger, uses: Mapping[Kernel, int], descends: bool = True, is_thorough: bool = False) -> None:
    """Unless it `descends`, only each kernel's seeds are tried."""
    weights = {kernel: ledger.best[kernel][1] * count for kernel, count in uses.items()}
    total_us = sum(weights.values())
    allowances, searches = {}, {}
    for kernel in sorted(weights, key=weights.__getitem__, reverse=True):
        # A GPU's host compiles many trials in the time of one, so there it is rounds that cost.
        is_wide = ledger.generators[ledger.best[kernel][0].generator].target.backend == "cuda"
        earned = min(_MAX_WIDE_TRIALS if is_wide else _MAX_TRIALS, weights[kernel] / total_us / _SHARE_PER_TRIAL)
        if allowance := int(earned * (_THOROUGH if is_thorough else 1)):
            allowances[kernel], searches[kernel] = allowance, _search_from_best(ledger, kernel, is_wide)

    while True:
        trials = []
        for kernel, search in searches.items():
            best = ledger.best[kernel]
            configs = search.ask()[: allowances[kernel]]
            allowances[kernel] -= len(configs)
            trials += [Trial(kernel, Implementation.of(best[0].generator, config), best[1], best) for config in configs]
        outcomes = ledger.measure(trials, optional=True)
        if not trials or None in outcomes or not descends:
            return
        for trial, outcome in zip(trials, outcomes):
            searches[trial.kernel].tell(trial.implementation.config, _timing(outcome))


def _search_from_best(ledger: Ledger, kernel: Kernel, is_wide: bool) -> DropletSearch:
    best = ledger.best[kernel][0]
    generator = ledger.generators[best.generator]
    seeds = [best.config, *ledger.oracle.seeds(kernel, generator)]
    search = DropletSearch(generator.space(kernel), seeds, partial(generator.is_valid, kernel), is_wide)
    search.tell(best.config, _timing(ledger.outcomes[kernel][best]))
    return search


def _timing(outcome: Outcome | None) -> Timing | None:
    return Timing(outcome.latency_us, outcome.noise) if outcome and outcome.latency_us is not None else None
