"""Configurations as sequences: one of a generator's seeds, then for each parameter a step down, none or a step up.

Steps carry over to other shapes and devices, where the values themselves would not.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from korch.passes.tuning.droplet import Config, Space, neighbours

_MAX_STEPS = 2  # Droplet search goes further.


class Guess(NamedTuple):
    """Parameters that are not in `steps` have their seed's value."""

    seed: int
    steps: dict[str, int]
    config: Config


def guesses(
    seeds: Iterable[Mapping[str, int]],
    space: Space,
    is_valid: Callable[[Config], bool],
    narrow: Callable[[list[Guess]], list[Guess]] = list,
) -> list[Guess]:
    """Settle one parameter after another, within the device's limits. After each, `narrow` picks the beam."""
    beam = narrow([Guess(number, {}, dict(seed)) for number, seed in enumerate(seeds)])
    for name in space:
        longer = []
        for seed, steps, config in beam:
            longer.append(Guess(seed, steps | {name: 0}, config))
            if sum(map(abs, steps.values())) < _MAX_STEPS:
                for side in neighbours(space, config, name, is_valid):
                    longer.append(Guess(seed, steps | {name: 1 if side[name] > config[name] else -1}, side))
        beam = narrow(longer)
    return beam
