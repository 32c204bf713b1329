"""A second run leaves out a finished search and a rival that has lost, and still checks what it ships."""

import json

import numpy as np
import pytest
from small_models import onnx_model

import korch
from korch.pipeline import measure
from korch.pipeline.cache import Cache
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.tuner import Settings, open_tuner
from korch.pipeline.workers import Failure

X, W = np.random.default_rng(0).standard_normal((2, 2048), np.float32)
MATRIX = np.random.default_rng(1).standard_normal((48, 96), np.float32)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run(cache, monkeypatch):
    """Gives the plan, and how many modules were run. Each test has inputs of its own, and so its own standing."""
    ran, real_outputs = [], Contest.outputs

    def trials_of_ours(_, trials, optional):
        return [measure.Outcome(9.0 if each.implementation.generator == "iree" else 1.0) for each in trials]

    monkeypatch.setattr(measure.DeviceOracle, "measure", trials_of_ours)

    def run(x, w=W, stock_us=2.0, change=lambda contest, outputs: outputs):
        def outputs(contest, vmfb, archive):
            ran.append(vmfb)
            return change(contest, real_outputs(contest, vmfb, archive))

        def times_us(_, modules, archive):
            return {name: stock_us if name == "stock" else 1.0 for name in modules}

        monkeypatch.setattr(Contest, "outputs", outputs)
        monkeypatch.setattr(Contest, "times_us", times_us)
        ran.clear()
        model = onnx_model("(float[2048] x) => (float[2048] y)", "y = Mul(x, w)", w=w)
        module = korch.optimize(model, {"x": x}, target="cpu", budget=0, cache=cache)
        np.testing.assert_allclose(module(x), x * w)
        return module.plan["shipped"], module.plan["stock_us"], len(ran)

    return run


def test_a_loser_runs_again_only_when_something_has_changed(run):
    assert run(X) == ("korch", 2, 2)
    assert run(X, stock_us=3) == ("korch", 2, 1)
    assert run(X, w=np.append(W[:-1], np.float32(7)), stock_us=3) == ("korch", 3, 2)
    assert run(-X, stock_us=3) == ("korch", 3, 2)


def test_an_earlier_win_does_not_ship_a_module_that_is_now_wrong(run):
    assert run(X + 1) == ("korch", 2, 2)
    errors = iter([1, 1, 0])
    assert run(X + 1, change=lambda _, outputs: [outputs[0] + next(errors)]) == ("stock", 2, 3)


def test_neither_a_loss_nor_a_win_by_mishap_is_kept(run):
    def starving_stock(contest, outputs):
        return outputs if next(is_ours) else contest._reason(Failure("out of memory", transient=True))

    is_ours = iter([True, False])
    assert run(X + 2, change=starving_stock) == ("korch", None, 2)
    assert run(X + 2, stock_us=0.5) == ("stock", 0.5, 2)
    assert run(X + 2) == ("korch", 2, 2)


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Gives the lowered module, its plan, the kernels' sources and whether there was a search. Timings are made up."""

    def pretend(oracle, trials, optional):
        if oracle._is_late(optional):
            return [None] * len(trials)
        return [oracle._record(trial, measure.Outcome(trial.expected_us)) for trial in trials]

    def search(w=MATRIX, **settings):
        body = "h = MatMul(x, w) s = Mul(h, scale) y = Softmax(s)"
        model = onnx_model("(float[64, 48] x) => (float[64, 96] y)", body, w=w, scale=W[:96])
        module, stages = load_model(model).module.operation, []
        chosen = Settings(cache=str(tmp_path), progress=lambda stage, *_: stages.append(stage), **settings)
        with open_tuner(find_device("cpu"), chosen) as tuner:
            plan = tuner.lower(module)
        listings = {name: listing() for name, listing in tuner.listings.items()}
        return (bytecode(module), json.dumps(plan), listings), "Selecting kernels" in stages

    monkeypatch.setattr(measure.DeviceOracle, "_try", pretend)
    return search


def test_a_finished_search_is_not_repeated_and_gives_the_same_module(search):
    first, searched = search()
    assert searched and search() == (first, False)
    assert search(w=-MATRIX)[1] and search(without=("droplet",))[1] and search(estimate=True)[1]


def test_a_search_is_repeated_if_it_was_cut_short_or_its_measurements_are_gone(search, tmp_path):
    assert search(budget_s=0)[1] and search()[1] and not search()[1]
    with Cache(tmp_path) as cache:
        cache.prune()
    assert search()[1]
