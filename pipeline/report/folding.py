"""Finding a model's repeated layers, from the structure of its kernels alone."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """`length` kernels from `start` on, which come `repeats` times in a row."""

    start: int
    length: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.repeats

    def copies(self, offset: int) -> range:
        return range(self.start + offset, self.stop, self.length)


def fold(keys: Sequence[Hashable]) -> list[Run]:
    """Runs that cover `keys` in order. Those that hide the most go first, so an inner repeat never splits a layer."""
    runs: list[Run] = []
    spans = [(0, len(keys))]
    while spans:
        start, stop = spans.pop()
        if best := _best_run(keys, start, stop):
            runs.append(best)
            spans += [(start, best.start), (best.stop, stop)]
        elif start < stop:
            runs.append(Run(start, stop - start, 1))
    return sorted(runs, key=lambda run: run.start)


def _best_run(keys: Sequence[Hashable], start: int, stop: int) -> Run | None:
    best, most_hidden = None, 0
    for length in range(1, (stop - start) // 2 + 1):
        matched = 0
        for place in range(start, stop - length):
            matched = matched + 1 if keys[place] == keys[place + length] else 0
            if matched > most_hidden and matched % length == 0:
                best, most_hidden = Run(place + 1 - matched, length, matched // length + 1), matched
    return best
