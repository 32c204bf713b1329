"""The learned cost model, and how a run comes by it."""

import math
from dataclasses import replace

import numpy as np
import pytest
from bare_kernels import elementwise
from small_models import dense_layer, onnx_model

import korch
from korch.dialects.scalar import apply
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.target import Target
from korch.passes.tuning.cost_model import CostModel, Sample
from korch.passes.tuning.features import ESTIMATE, features
from korch.pipeline import learning, measure
from korch.pipeline.cache import Cache, Measurement, Row
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.tuner import Settings, open_tuner


def squares(size):
    return elementwise(lambda x: apply("mulf", x, x), size, "f32")


def rows_of_a_slow_device(device, slowdown):
    """As another model would leave them."""
    generator = generators(device.target)["vector"]
    for size in range(1000, 41_000, 1000):
        kernel = squares(size)
        config = generator.seeds(kernel)[0]
        latency_us = slowdown * learning.shipped_cost_model().estimate_us(kernel, generator)
        measurement = Measurement(latency_us, None, features(kernel, generator, config) | {"noise": 0.01})
        yield Row(
            kernel.key, str(Implementation.of("vector", config)), device.name, measure.compiler_version(), measurement
        )


def lower(model, folder, **settings):
    with open_tuner(find_device("cpu"), Settings(cache=str(folder), **settings)) as tuner:
        return tuner.lower(load_model(model).module.operation)


def test_learns_where_an_estimate_is_off_in_spite_of_outliers():
    rng = np.random.default_rng(0)
    samples = []
    for number in range(200):
        described = {ESTIMATE: rng.uniform(10, 1000), "guards": number % 2}
        disturbance = 50 if number % 19 == 0 else 1
        samples.append(Sample("a", str(number), described, described[ESTIMATE] * (1 + 2 * (number % 2)) * disturbance))
    model = CostModel().refined(samples)
    assert model.predict_us("a", {ESTIMATE: 100}) == pytest.approx(100, rel=0.05)
    assert model.predict_us("a", {ESTIMATE: 100, "guards": 1}) == pytest.approx(300, rel=0.05)
    assert model.predict_us("b", {ESTIMATE: 100, "guards": 1}) == 100
    assert CostModel().refined(samples[:5]) == CostModel()


def test_with_no_data_for_a_gpu_its_analytic_estimate_stands():
    kernel = squares(4096)
    for generator in (generators(Target("cuda", "sm_90", 132))[name] for name in ("triton", "iree")):
        assert learning.shipped_cost_model().estimate_us(kernel, generator) == generator.estimate_us(kernel)
        assert all(map(math.isfinite, features(kernel, generator, generator.seeds(kernel)[0]).values()))


def test_a_generator_that_was_not_measured_gets_the_correction_of_ours():
    kernel, stock = squares(4096), generators(Target())["iree"]
    slow = CostModel({"cpu:vector": [math.log(20)]})
    assert slow.estimate_us(kernel, stock) == pytest.approx(20 * stock.estimate_us(kernel))


def test_the_shipped_model_asks_only_for_features_that_exist():
    def names(tree):
        return {tree[0], *names(tree[2]), *names(tree[3])} if isinstance(tree, list) else set()

    kernel, generator = squares(4096), generators(Target())["vector"]
    used = set().union(*map(names, learning.shipped_cost_model().trees["cpu:vector"]))
    assert used and used <= set(features(kernel, generator, generator.seeds(kernel)[0]))


def test_an_estimate_learns_from_the_cache_of_its_own_device(tmp_path):
    def predicted_us(**options):
        return lower(dense_layer(), tmp_path, estimate=True, **options)["predicted_us"]

    shipped_us, analytic_us = predicted_us(), predicted_us(without=("cost-model",))
    with Cache(tmp_path) as cache:
        cache.merge(rows_of_a_slow_device(find_device("cpu", threads=77), 100))
        assert predicted_us() == shipped_us != analytic_us
        cache.merge(rows_of_a_slow_device(find_device("cpu"), 5))
    assert predicted_us() == pytest.approx(5 * shipped_us, rel=0.05)
    assert predicted_us(without=("cost-model",)) == analytic_us


def test_rows_with_nothing_to_learn_from_are_passed_over():
    good = next(rows_of_a_slow_device(find_device("cpu"), 1))
    known = good.measurement.features
    changes = [
        {"latency_us": None, "failure": "it crashed"},
        {"latency_us": 0.0},
        {"features": {"noise": 0.01}},
        {"features": known | {"k": math.nan}},
        {"features": known | {ESTIMATE: -1.0}},
        {"features": known | {ESTIMATE: math.inf}},
    ]
    bad = [good._replace(measurement=replace(good.measurement, **change)) for change in changes]
    bad += [good._replace(implementation=text) for text in ("", "[]", "{}", "1")]
    assert [sample.latency_us for sample in learning.samples_of([*bad, good])] == [good.measurement.latency_us]


def test_a_search_learns_from_other_models_only(tmp_path):
    device = find_device("cpu")
    rows = list(rows_of_a_slow_device(device, 5))
    with Cache(tmp_path) as cache:
        cache.merge(rows)
        assert learning.cost_model_for_search(cache, device, {row.key for row in rows}) == learning.shipped_cost_model()
        assert learning.cost_model_for_search(cache, device, {"another"}) != learning.shipped_cost_model()


def test_a_second_search_measures_nothing_however_the_cache_has_grown(tmp_path, monkeypatch):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    body = "a = MatMul(x, w) b = Softmax(a) c = MatMul(b, w) d = Transpose(c) y = Tanh(d)"
    model = onnx_model("(float[256, 64] x) => (float[64, 256] y)", body, w=weights)
    tried = []

    def pretend(oracle, trials, optional):
        tried.extend(trials)
        return [oracle._record(trial, measure.Outcome(100.0 + int(trial.kernel.key[:2], 16))) for trial in trials]

    monkeypatch.setattr(measure.DeviceOracle, "_try", pretend)
    first = lower(model, tmp_path / "grown")
    expected_us = tried[0].expected_us
    tried.clear()
    for name in ("grown", "new"):
        with Cache(tmp_path / name) as cache:
            cache.merge(rows_of_a_slow_device(find_device("cpu"), 1000))
    model = onnx_model("(float[256, 64] x) => (float[64, 256] y)", body, w=-weights)  # No selection is saved for it.
    assert lower(model, tmp_path / "grown") == first
    assert not tried
    lower(model, tmp_path / "new")
    assert tried[0].expected_us > 100 * expected_us  # Those rows do steer a search that is new.


@pytest.mark.parametrize("without", ["tuning", ["droplet", "cost_model"]])
def test_an_unknown_part_is_refused(without):
    with pytest.raises(korch.KorchError, match=r"no part called '(tuning|cost_model)': choose from cost-model"):
        korch.optimize(dense_layer(), without=without)
