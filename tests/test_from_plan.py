"""Building a module again from its plan."""

import json

import numpy as np
import pytest
from small_models import dense_layer, onnx_model, stock_vmfb

import korch
from korch.pipeline import contest, measure
from korch.pipeline.devices import find_device

WEIGHTS = np.random.default_rng(0).standard_normal((8, 16), np.float32)
THREADS = 5  # No test machine's default.


def model(rows=4, last="y = Softmax(h)"):
    signature = f"(float[{rows}, 8] x) => (float[{rows}, 16] y, float[8, {rows}] z)"
    return onnx_model(signature, f"t = Transpose(x) z = Exp(t) h = MatMul(x, w) {last}", w=WEIGHTS)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A module, and its plan. Stock IREE is kept from winning on so small a model."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contest.Contest, "times_us", lambda *_: {"korch": 1.0, "stock": 2.0})
        module = korch.optimize(model(), target="cpu", threads=THREADS, budget=0, cache=folder)
    module.save(folder / "first.vmfb")
    return (folder / "first.vmfb").read_bytes(), json.dumps(module.plan, indent=1)


@pytest.fixture
def rebuild(tmp_path, monkeypatch):
    monkeypatch.delattr(measure.DeviceOracle, "measure")
    monkeypatch.delattr(measure.DeviceOracle, "__init__")
    monkeypatch.delattr(contest.Contest, "times_us")

    def build(text, source=None, **options):
        (tmp_path / "plan.json").write_bytes(text.encode())
        module = korch.optimize(source or model(), from_plan=tmp_path / "plan.json", cache=tmp_path, **options)
        module.save(tmp_path / "again.vmfb")
        return (tmp_path / "again.vmfb").read_bytes()

    return build


def test_a_plan_saved_on_windows_gives_the_same_bytes(first, rebuild):
    vmfb, text = first
    assert rebuild("\ufeff" + text.replace("\n", "\r\n")) == vmfb


def test_a_plan_in_which_stock_iree_won_gives_its_module(first, rebuild):
    text = json.dumps({**json.loads(first[1]), "shipped": "stock"})
    assert rebuild(text) == stock_vmfb(model(), find_device("cpu", threads=THREADS))


@pytest.mark.parametrize("other", [model(rows=5), model(last="y = Relu(h)"), dense_layer()])
def test_another_model_is_refused(first, rebuild, other):
    with pytest.raises(korch.KorchError, match="made for another model"):
        rebuild(first[1], other)


@pytest.mark.parametrize("option", [{"threads": 2}, {"target": "cuda:sm_90"}, {"precision": "f16"}])
def test_options_that_contradict_the_plan_are_refused(first, rebuild, option):
    with pytest.raises(korch.KorchError, match=f"made with --{next(iter(option))}"):
        rebuild(first[1], **option)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 1}', '{"kernels": [', "[" * 100_000], ids=lambda text: text[:15]
)
def test_what_is_no_plan_is_refused(rebuild, text):
    with pytest.raises(korch.KorchError, match="is not a plan"):
        rebuild(text)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plan: plan.update(format=2), "has format 2"),
        (lambda plan: plan.pop("device"), "no valid 'device'"),
        (lambda plan: plan.update(rewrites=3), "no valid 'rewrites'"),
        (lambda plan: plan["device"].update(processors="two"), "no valid 'processors'"),
        (lambda plan: plan["device"].update(vector_bytes=0), "a target needs"),
        (lambda plan: plan["kernels"].append(None), "no valid 'key'"),
        (lambda plan: plan["kernels"].pop(), "cannot be built"),
        (lambda plan: plan["kernels"][0].update(latency_us=float("nan")), "no valid 'latency_us'"),
        (lambda plan: plan["kernels"][0].update(generator="other"), "cannot be built"),
        (lambda plan: plan["kernels"][0].update(config={}), "cannot run with"),
        (lambda plan: plan["kernels"][0]["config"].update(rows=0), "cannot run with"),
        (lambda plan: plan["kernels"][0]["config"].update(rows=1000), "cannot run with"),
    ],
)
def test_a_damaged_plan_is_refused(first, rebuild, spoil, message):
    plan = json.loads(first[1])
    spoil(plan)
    with pytest.raises(korch.KorchError, match=message):
        rebuild(json.dumps(plan))
