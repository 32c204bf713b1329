import math

from korch.passes.tuning.droplet import DropletSearch, Timing

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
SPACE = {"m": SIZES, "n": SIZES, "k": SIZES}
ORIGIN = {"m": 1, "n": 1, "k": 1}
BOTTOM = {"m": 32, "n": 8, "k": 4}


def bowl(config):
    m, n, k = (math.log2(config[name] / BOTTOM[name]) for name in SPACE)
    return Timing(10 + m * m + n * n + k * k + 0.4 * m * n)


def finish(search, measure):
    asked = []
    while configs := search.ask():
        asked += configs
        for config in configs:
            search.tell(config, measure(config))
    return asked


def test_reaches_the_bottom_asking_for_few_and_none_twice():
    search = DropletSearch(SPACE, [ORIGIN, ORIGIN])
    asked = finish(search, bowl)
    assert search.best == (BOTTOM, Timing(10))
    assert len(asked) == len({tuple(config.values()) for config in asked}) < 30


def test_descends_from_the_best_seed():
    far = {"m": 128, "n": 128, "k": 128}
    search = DropletSearch(SPACE, [ORIGIN, far])
    finish(search, lambda config: Timing({3: 5, 384: 4, 320: 3}.get(sum(config.values()), 9)))
    assert search.best == (far | {"m": 64}, Timing(3))


def test_moves_only_on_a_significant_difference():
    for noise, end in [(0.05, 1), (0.001, 128)]:
        search = DropletSearch({"m": SIZES}, [{"m": 1}])
        finish(search, lambda config, noise=noise: Timing(100 - math.log2(config["m"]), noise))
        assert search.best[0] == {"m": end}


def test_steps_over_invalid_configurations():
    search = DropletSearch(SPACE, [ORIGIN | {"m": 4}, ORIGIN], lambda config: config["m"] != 4)
    assert all(config["m"] != 4 for config in finish(search, bowl))
    assert search.best[0] == BOTTOM


def test_leaves_a_seed_that_fails_or_is_off_the_grid():
    for seed in (ORIGIN, ORIGIN | {"m": 24}):
        search = DropletSearch(SPACE, [seed])
        finish(search, lambda config: None if config == ORIGIN else bowl(config))
        assert search.best[0] == BOTTOM


def test_ends_with_no_best_when_nothing_works():
    for seeds in ([], [ORIGIN]):
        search = DropletSearch(SPACE, seeds)
        assert len(finish(search, lambda _: None)) == 4 * len(seeds)
        assert search.best is None


def test_a_kernel_with_no_parameters_is_measured_once():
    search = DropletSearch({}, [{}])
    assert finish(search, lambda _: Timing(3)) == [{}]
    assert search.best == ({}, Timing(3))


def test_can_stop_within_a_round():
    search = DropletSearch(SPACE, [ORIGIN, BOTTOM])
    search.tell(ORIGIN, Timing(50))
    assert search.ask() == search.ask() == [BOTTOM]
    assert search.best == (ORIGIN, Timing(50))
    search.tell(BOTTOM, Timing(10))
    neighbour = search.ask()[0]
    search.tell(neighbour, Timing(5))
    assert search.best == (neighbour, Timing(5))


def test_a_wide_search_reaches_the_bottom_in_fewer_rounds():
    def rounds(is_wide):
        search, count = DropletSearch(SPACE, [ORIGIN], is_wide=is_wide), 0
        while configs := search.ask():
            count += 1
            for config in configs:
                search.tell(config, bowl(config))
        assert search.best == (BOTTOM, Timing(10))
        return count

    assert rounds(True) < rounds(False)
