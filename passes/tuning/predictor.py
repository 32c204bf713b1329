"""Guessing a contraction's configuration from its shapes.

After Mahmood et al., "Optimal Kernel Tuning Parameter Prediction using Deep Sequence Models".
A small network scores a configuration of which only the first parameters are settled, by how far behind the best
its fastest completion will be. A beam search asks it about one parameter after another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from korch.dialects.kernel import Kernel
from korch.passes.codegen.generator import Generator
from korch.passes.tuning.cost_model import family_of
from korch.passes.tuning.droplet import Config, Space
from korch.passes.tuning.features import config_features, features
from korch.passes.tuning.guesses import Guess, guesses

_GUESSES, _BEAM = 3, 6
_SHAPE = ("batch", "m", "n", "k", "inner_k", "stages", "guards", "weight_bytes", "activation_bytes", "output_bytes")


def inputs_of(described: Mapping[str, float], guess: Guess) -> dict[str, float]:
    """For the network, from a kernel's features. Those that are left out are zero."""
    settled = {f"{name}{step:+d}": 1.0 for name, step in guess.steps.items()}
    return (
        {name: described[name] for name in _SHAPE} | config_features(guess.config) | settled | {f"seed{guess.seed}": 1}
    )


@dataclass(frozen=True)
class Network:
    """A perceptron with one hidden layer. Its fields are as in JSON."""

    hidden: Mapping[str, Sequence[float]]  # The weights of each input.
    bias: Sequence[float]
    output: Sequence[float]

    def score(self, inputs: Mapping[str, float]) -> float:
        """Lower is faster."""
        names = [name for name in inputs if name in self.hidden]
        sums = np.array([inputs[name] for name in names]) @ np.array([self.hidden[name] for name in names])
        return float(np.maximum(sums + self.bias, 0) @ self.output)

    def best_guesses(
        self,
        described: Mapping[str, float],
        seeds: Sequence[Mapping[str, int]],
        space: Space,
        is_valid: Callable[[Config], bool],
    ) -> list[Guess]:
        def narrow(beam: list[Guess]) -> list[Guess]:
            return sorted(beam, key=lambda guess: self.score(inputs_of(described, guess)))[:_BEAM]

        return guesses(seeds, space, is_valid, narrow)[:_GUESSES]


def combined(seeds: Sequence[Mapping[str, int]], guessed: Sequence[Guess]) -> list[Mapping[str, int]]:
    """A network knows one machine, so it adds to a generator's seeds and leaves the first where it is."""
    unused = [seed for number, seed in enumerate(seeds) if all(guess.seed != number for guess in guessed)]
    configs = [seeds[0], *(guess.config for guess in guessed), *unused]
    return list({frozenset(config.items()): config for config in configs}.values())


@dataclass(frozen=True)
class Predictor:
    """For a family with no network, the generator's seeds stand."""

    networks: Mapping[str, Network] = field(default_factory=dict)

    def seeds(self, kernel: Kernel, generator: Generator) -> list[Mapping[str, int]]:
        seeds, network = generator.seeds(kernel), self.networks.get(family_of(generator.target.backend, generator.name))
        if network is None or kernel.form not in ("contract", "chain"):
            return seeds
        described, is_valid = features(kernel, generator, {}), partial(generator.is_valid, kernel)
        return combined(seeds, network.best_guesses(described, seeds, generator.space(kernel), is_valid))
