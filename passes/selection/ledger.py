"""What is known of each kernel's latency: what was measured, and estimates that are scaled to agree with it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from korch.dialects.errors import Unsupported
from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Generator, Implementation
from korch.passes.selection.oracle import Oracle, Outcome, Trial


class Ledger:
    def __init__(self, oracle: Oracle, generators: Iterable[Generator]) -> None:
        self.oracle = oracle
        self.generators = {generator.name: generator for generator in generators}
        self.outcomes: dict[Kernel, dict[Implementation, Outcome]] = defaultdict(dict)
        self.refusals: dict[Kernel, dict[str, str]] = defaultdict(dict)  # Why a generator does not cover a kernel.
        self.best: dict[Kernel, tuple[Implementation, float]] = {}
        self._estimates: dict[Kernel, dict[str, float]] = {}
        self._ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._scales: dict[tuple[str, str], float] = {}

    def untried(self, kernel: Kernel) -> dict[str, float]:
        """The calibrated estimate of each generator that has not had its turn at the kernel."""
        if kernel not in self._estimates:
            self._estimates[kernel] = {}
            for name, generator in self.generators.items():
                try:
                    self._estimates[kernel][name] = self.oracle.estimate_us(kernel, generator)
                except Unsupported as reason:
                    self.refusals[kernel][name] = str(reason)
        return {name: each * self._scales.get((name, kernel.form), 1) for name, each in self._estimates[kernel].items()}

    def latency_us(self, kernel: Kernel, hope: float) -> float:
        """The best measurement, or failing that the best estimate times `hope`."""
        if kernel in self.best:
            return self.best[kernel][1]
        return min(self.untried(kernel).values(), default=math.inf) * hope

    def try_next(self, kernels: Iterable[Kernel], *, optional: bool) -> bool:
        """Measure the most promising untried generator of each kernel. Tells whether there was time for all."""
        trials = []
        for kernel in kernels:
            name, expected_us = min(self.untried(kernel).items(), key=lambda item: item[1])
            try:
                first = self.oracle.seeds(kernel, self.generators[name])[0]
                trials.append(Trial(kernel, Implementation.of(name, first), expected_us, self.best.get(kernel)))
            except Unsupported as reason:
                self.refusals[kernel][name] = str(reason)
                del self._estimates[kernel][name]
        outcomes = self.measure(trials, optional=optional)
        for trial, outcome in zip(trials, outcomes):
            if outcome:
                self._calibrate(trial, outcome)
        return None not in outcomes

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        outcomes = self.oracle.measure(trials, optional=optional)
        for trial, outcome in zip(trials, outcomes):
            if outcome is None:
                continue
            self.outcomes[trial.kernel][trial.implementation] = outcome
            if outcome.latency_us is not None and outcome.latency_us < self.best.get(trial.kernel, (0, math.inf))[1]:
                self.best[trial.kernel] = trial.implementation, outcome.latency_us
        return outcomes

    def _calibrate(self, trial: Trial, outcome: Outcome) -> None:
        kind = trial.implementation.generator, trial.kernel.form
        estimate_us = self._estimates[trial.kernel].pop(kind[0])
        if outcome.latency_us is not None:
            self._ratios[kind].append(outcome.latency_us / estimate_us)
            self._scales[kind] = statistics.median(self._ratios[kind])

    def reasons(self, kernel: Kernel) -> list[str]:
        """Why implementations of a kernel were dropped."""
        failures = [
            (each.generator, outcome.failure) for each, outcome in self.outcomes[kernel].items() if outcome.failure
        ]
        return [f"{name}: {reason}" for name, reason in (*failures, *self.refusals[kernel].items())]
