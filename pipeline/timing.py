"""Timing rivals fairly: in one run, in turns, so that a machine that drifts treats all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

TURN_S = 0.1
# Thread pools spin for a while after their last call, and the next rival must not pay for that.
PAUSE_S = 0.03
MIN_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    median_us: float
    calls: int


def take_turns(
    rivals: Mapping[str, Callable[[], object]],
    seconds: float = 2.0,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Timing]:
    """Time each rival for about `seconds`, and for `MIN_ROUNDS` turns at least. A call ends when its work has."""
    names = list(rivals)
    rounds = max(MIN_ROUNDS, round(seconds / TURN_S))
    times: dict[str, list[float]] = {name: [] for name in names}
    for call in rivals.values():
        call()  # A first call allocates, and faults pages in.
    for number in range(rounds):
        # Nobody always runs first. One whose single calls outlast a turn sits some rounds out.
        for name in names if number % 2 else reversed(names):
            if number < MIN_ROUNDS or sum(times[name]) <= 2 * seconds * number / rounds:
                time.sleep(PAUSE_S)
                times[name] += _turn(rivals[name])
        if progress:
            progress(number + 1, rounds)
    return {name: Timing(statistics.median(each) * 1e6, len(each)) for name, each in times.items()}


def _turn(call: Callable[[], object]) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + TURN_S
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return times[1:] or times  # The first call finds the caches full of a rival's data.
