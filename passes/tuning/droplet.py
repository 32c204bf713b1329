"""Droplet search (Canesche et al., "Explore as a Storm, Exploit as a Raindrop").

Latency tends to fall steadily towards the best configuration. So explore a few seeds, and from the best
of them descend one coordinate at a time, moving only on a significant difference.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Space: TypeAlias = Mapping[str, Sequence[int]]  # Each parameter's values, with neighbours side by side.
Config: TypeAlias = dict[str, int]

STANDARD_ERRORS = 1.96  # A difference this large is significant at the paper's 95%.


@dataclass(frozen=True)
class Timing:
    latency_us: float
    noise: float = 0.01  # The standard error of the latency, as a fraction of it.

    def beats(self, other: "Timing") -> bool:
        error_us = math.hypot(self.noise * self.latency_us, other.noise * other.latency_us)
        return other.latency_us - self.latency_us > STANDARD_ERRORS * error_us


def neighbours(space: Space, centre: Config, name: str, is_valid: Callable[[Config], bool]) -> list[Config]:
    """The nearest valid configuration on each side. A value that is not in the space stands for the closest that is."""
    values = list(space[name])
    here = min(range(len(values)), key=lambda place: abs(values[place] - centre[name]))
    sides = (values[:here][::-1], values[here + 1 :])
    nearest = (next(filter(is_valid, (centre | {name: value} for value in side)), None) for side in sides)
    return [config for config in nearest if config is not None]


class DropletSearch:
    """Asks for measurements and is told them, so that the caller can batch the searches of many kernels.

        while configs := search.ask():
            for config in configs:
                search.tell(config, measure(config))

    No configuration is asked for once it is told. The caller may stop at any point and take `best`.
    A wide search asks for the neighbours along all coordinates at once, and so takes fewer rounds.
    """

    def __init__(
        self,
        space: Space,
        seeds: Iterable[Mapping[str, int]],
        is_valid: Callable[[Config], bool] = lambda _: True,
        is_wide: bool = False,
    ) -> None:
        self._space = space
        self._turns = [list(space)] if is_wide else [[name] for name in space]
        self._is_valid = is_valid
        self._timings: dict[frozenset[tuple[str, int]], Timing | None] = {}
        self._seeds = list({_key(seed): dict(seed) for seed in seeds if is_valid(dict(seed))}.values())
        self._centre: Config | None = None
        self._rounds = self._search()
        self._round: list[Config] = []

    def ask(self) -> list[Config]:
        """The configurations to measure next. Empty when the search has ended."""
        while not (untold := [config for config in self._round if _key(config) not in self._timings]):
            following = next(self._rounds, None)
            if following is None:
                break
            self._round = following
        return [dict(config) for config in untold]

    def tell(self, config: Mapping[str, int], timing: Timing | None) -> None:
        """Record a measurement, or None for a failure. It may be one that was not asked for, as from a cache."""
        self._timings[_key(config)] = timing

    @property
    def best(self) -> tuple[Config, Timing] | None:
        """Where the descent stands, or None if nothing has worked so far."""
        config = self._seed_to_start_from() if self._centre is None else self._step(self._centre, self._round)
        timing = None if config is None else self._timing(config)
        return None if config is None or timing is None else (dict(config), timing)

    def _search(self) -> Iterator[list[Config]]:
        yield self._seeds
        if not self._seeds:
            return
        self._centre = self._seed_to_start_from() or self._seeds[0]  # A failed seed's neighbour may work.
        moved = True
        while moved:
            moved = False
            for names in self._turns:
                moved |= yield from self._descend(names)

    def _descend(self, names: list[str]) -> Generator[list[Config], None, bool]:
        """Follow these coordinates for as long as that pays. Returns whether it did at all."""
        start = self._centre
        while self._centre is not None:
            sides = [side for name in names for side in neighbours(self._space, self._centre, name, self._is_valid)]
            yield sides
            step = self._step(self._centre, sides)
            if step == self._centre:
                break
            self._centre = step
        return self._centre != start

    def _step(self, centre: Config, sides: list[Config]) -> Config:
        return self._fastest(sides, to_beat=self._timing(centre)) or centre

    def _seed_to_start_from(self) -> Config | None:
        return self._fastest(self._seeds, to_beat=None)

    def _fastest(self, configs: list[Config], to_beat: Timing | None) -> Config | None:
        winners = []
        for config in configs:
            timing = self._timing(config)
            if timing is not None and (to_beat is None or timing.beats(to_beat)):
                winners.append((timing.latency_us, config))
        return min(winners, key=lambda winner: winner[0])[1] if winners else None

    def _timing(self, config: Config) -> Timing | None:
        return self._timings.get(_key(config))


def _key(config: Mapping[str, int]) -> frozenset[tuple[str, int]]:
    return frozenset(config.items())
