"""A second run leaves out stock IREE's module once that has lost, and still checks what it ships."""

import numpy as np
import pytest
from small_models import onnx_model

import korch
from korch.pipeline import measure
from korch.pipeline.contest import Contest
from korch.pipeline.workers import Failure

X, W = np.random.default_rng(0).standard_normal((2, 2048), np.float32)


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
