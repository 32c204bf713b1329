from itertools import groupby

import pytest

from korch.pipeline import timing


class Clock:
    def __init__(self):
        self.now, self.events = 0.0, []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds, name="pause"):
        self.now += seconds
        self.events.append(name)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_rivals_take_turns_with_pauses_between(clock):
    found = timing.take_turns({"a": lambda: clock.sleep(0.001, "a"), "b": lambda: clock.sleep(0.004, "b")}, 1)
    assert (found["a"].median_us, found["b"].median_us) == pytest.approx((1000, 4000))
    turns = [name for name, _ in groupby(clock.events[2:])]
    assert set(turns[::2]) == {"pause"}
    assert turns[1::2] == ["b", "a", "a", "b"] * 5


def test_a_stall_does_not_move_the_median(clock):
    found = timing.take_turns({"a": lambda: clock.sleep(5 if len(clock.events) == 20 else 0.01, "a")})
    assert found["a"].median_us == pytest.approx(10_000)


def test_a_slow_rival_gets_the_fewest_turns(clock):
    assert timing.take_turns({"slow": lambda: clock.sleep(10, "slow")}, 2)["slow"].calls == timing.MIN_ROUNDS
