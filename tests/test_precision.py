"""What each precision narrows, how far it may stray, and that an overflow does not ship."""

from dataclasses import replace

import numpy as np
import pytest
from rewritten_models import CPU, GPU, Rewritten, normal, relative_error
from small_models import dense_layer, onnx_model

import korch
from korch.passes.candidates import Identify, read_candidates
from korch.pipeline import devices
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.shipping import optimize_model
from korch.pipeline.tuner import Settings, open_tuner

UNIT_ROUNDOFF = {"exact": 0, "f16": 2.0**-11, "bf16": 2.0**-8}


def attention_block():
    body = """
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        keys = Transpose(k) raw = MatMul(q, keys)
        mask = Mul(hidden, lowest) scores = Add(raw, mask) p = Softmax(scores) mixed = MatMul(p, v)
        h = Add(mixed, x) n = LayerNormalization(h, gain, shift)
        u = MatMul(n, wu) biased = Add(u, shift) active = Relu(biased) y = MatMul(active, wd)
    """
    names = ("wq", "wk", "wv", "wu", "wd")
    weights = {name: normal(32, 32, seed=seed, scale=0.1) for seed, name in enumerate(names)}
    weights |= {"gain": normal(32) + 2, "shift": normal(32, seed=1), "lowest": np.float32([-3e38])}
    return onnx_model("(float[24, 32] x, float[24] hidden) => (float[24, 32] y)", body, **weights)


ATTENTION_INPUTS = {"x": normal(24, 32), "hidden": (np.arange(24) > 17).astype(np.float32)}


def on_the_cpu(source, precision, cache, inputs):
    """Our generator widens on each load, so it runs bf16 even where `find_device` would refuse it."""
    device = find_device("cpu")
    device = replace(device, target=replace(device.target, precision=precision))
    with open_tuner(device, Settings(estimate=True, cache=str(cache))) as tuner:
        return optimize_model(load_model(source, None, inputs), tuner)


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_operands_are_narrow_and_statistics_scores_and_masks_are_not(precision):
    model = Rewritten(attention_block(), precision=precision)
    for primitive in model.contractions:
        product = primitive.contraction
        assert primitive.output.dtype == "f32"
        assert [(side.op, side.args[0].dtype) for side in (product.left, product.right)] == [("extf", precision)] * 2
        assert all(tensor.dtype == precision for tensor in primitive.inputs if tensor.constant)
    types = {}
    for primitive in model.primitives:
        types.setdefault(primitive.output.shape, []).append(primitive.output.dtype)
    assert set(types[24,]) == {"f32"}
    assert types[24, 24].count(precision) == 1  # Only the finished softmax, which a contraction reads.
    assert precision in types[24, 96] and [each.dtype for each in model.graph.results] == ["f32"]
    assert {"divide", "norm"} <= model.rules


@pytest.mark.parametrize("precision", ["exact", "tf32"])
def test_other_precisions_change_no_type(precision):
    assert {each.output.dtype for each in Rewritten(attention_block(), precision=precision).primitives} == {"f32"}


def test_no_candidate_stores_a_sum_that_is_only_rounded():
    body = "h = MatMul(x, w) y = MatMul(h, h)"
    model = Rewritten(onnx_model("(float[8, 8] x) => (float[8, 8] y)", body, w=normal(8, 8)), precision="f16")
    Identify()(model.module.operation)
    wide = model.contractions[0].output
    candidates = read_candidates(model.graph)
    assert all(len(each.primitives) == 1 for each in candidates if wide in each.placement.inputs)
    assert any([each.dtype for each in candidate.placement.outputs] == ["f16"] for candidate in candidates)


def test_angles_keep_their_digits():
    body = "h = MatMul(x, w) a = Exp(h) s = Sin(a) c = Cos(a) y = MatMul(s, c)"
    model = Rewritten(onnx_model("(float[8, 8] x) => (float[8, 8] y)", body, w=normal(8, 8)), precision="f16")
    assert [each.output.dtype for each in model.primitives if "exp" in repr(each.body)] == ["f32"]


def convolution(body, x, y, **weights):
    return onnx_model(f"(float[1, {x}] x) => (float[1, {y}] y)", body, **weights)


PADDED = "Conv<pads = [1, 1, 1, 1]>"
DOUBLE = np.float32([1, 1, 2, 2])
REWRITTEN = {
    "concat": convolution(
        "a = Exp(x) c = Concat<axis = 1>(x, a) y = Conv(c, w)", "4, 6, 6", "8, 6, 6", w=normal(8, 8, 1, 1)
    ),
    "resize": convolution(
        'r = Resize<mode = "linear">(x, "", s) y = Conv(r, w)', "4, 6, 6", "8, 12, 12", w=normal(8, 4, 1, 1), s=DOUBLE
    ),
    "in-a-row": convolution(
        "h = Conv(x, v) y = Conv(h, w)", "4, 6, 6", "8, 6, 6", v=normal(16, 4, 1, 1), w=normal(8, 16, 1, 1)
    ),
    "upsampling": convolution(
        f'r = Resize(x, "", s) y = {PADDED}(r, w)', "4, 6, 6", "8, 12, 12", w=normal(8, 4, 3, 3), s=DOUBLE
    ),
    "few-channels": convolution(f"y = {PADDED}(x, w)", "4, 6, 6", "2, 6, 6", w=normal(2, 4, 3, 3)),
}


@pytest.mark.parametrize("rule", REWRITTEN)
def test_each_rewrite_is_offered_and_right_in_f16(rule):
    narrow, x = Rewritten(REWRITTEN[rule], GPU, "f16"), normal(1, 4, 6, 6)
    assert rule in narrow.rules
    assert 0 < relative_error(narrow(x, by=[rule])[0], Rewritten(REWRITTEN[rule], rules="")(x)[0]) < 1e-3


def test_winograd_is_only_for_f32():
    model = convolution(f"y = {PADDED}(x, w)", "16, 6, 6", "16, 6, 6", w=normal(16, 16, 3, 3))
    assert [Rewritten(model, CPU, precision).rules for precision in ("exact", "f16")] == [{"winograd"}, set()]


@pytest.mark.parametrize("precision", UNIT_ROUNDOFF)
def test_a_matmul_is_within_the_stated_bound(precision, tmp_path):
    x, w = normal(9, 200), normal(200, 20)
    source = onnx_model("(float[9, 200] x) => (float[9, 20] y)", "y = MatMul(x, w)", w=w)
    module = on_the_cpu(source, precision, tmp_path, {"x": x})
    errors, roundoff = np.abs(module(x) - x.astype(np.float64) @ w), UNIT_ROUNDOFF[precision]
    assert module.plan["shipped"] == "korch"
    assert np.all(errors <= (2 * roundoff + roundoff**2 + 200 * 2.0**-24) * (np.abs(x) @ np.abs(w)))
    assert errors.max() >= roundoff  # It did round.


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_masked_attention_block_stays_within_a_few_roundings(precision, tmp_path):
    module = on_the_cpu(attention_block(), precision, tmp_path, ATTENTION_INPUTS)
    assert (module.plan["shipped"], module.plan["rewrites"]) == ("korch", "all")
    assert [spec.dtype for spec in (*module.inputs, *module.outputs)] == [np.float32] * 3
    assert UNIT_ROUNDOFF[precision] / 8 < module.plan["error"] < 4 * UNIT_ROUNDOFF[precision]


def test_a_module_that_overflows_does_not_ship(tmp_path):
    x, w = normal(4, 8, scale=300), normal(8, 8, scale=300)
    source = onnx_model("(float[4, 8] x) => (float[4, 8] y)", "h = MatMul(x, w) a = Relu(h) y = MatMul(a, w)", w=w)
    module = on_the_cpu(source, "f16", tmp_path, {"x": x})
    assert module.plan["shipped"] == "stock" and "output 'y' is" in module.plan["korch_note"]
    np.testing.assert_allclose(module(x), np.maximum(x @ w, 0) @ w, rtol=1e-3)


def test_on_a_cpu_tf32_is_exact():
    assert find_device("cpu", "tf32") == find_device("cpu")


@pytest.mark.parametrize(("features", "is_refused"), [("+avx2", True), ("+avx2,+avx512bf16", False)])
def test_on_a_cpu_bf16_needs_its_instructions(features, is_refused, monkeypatch):
    configuration = {**devices.host_configuration(), "cpu_features": features}
    monkeypatch.setattr(devices, "host_configuration", lambda: configuration)
    if is_refused:
        with pytest.raises(korch.KorchError, match="no bf16 instructions"):
            korch.optimize(dense_layer(), target="cpu", precision="bf16")
    else:
        assert find_device("cpu", "bf16").target.precision == "bf16"
