"""The rewrites that merge siblings and split sums and norms, on inputs chosen to break them."""

import numpy as np
import pytest
from rewritten_models import CPU, GPU, Rewritten, normal, relative_error
from small_models import onnx_model


def siblings(rows=8):
    body = """
        q0 = MatMul(x, wq) q1 = Add(q0, bq) q = Mul(q1, scale)
        k = MatMul(x, wk)
        v0 = MatMul(x, wv) v1 = Add(bv, v0) v = Relu(v1)
        y = Concat<axis = 1>(q, k, v)
    """
    weights = {"wq": normal(32, 24), "wk": normal(32, 8), "wv": normal(32, 40), "bq": normal(24), "bv": normal(40)}
    weights["wv"][:, 0] = np.inf  # One sibling's columns must not leak into another's.
    return onnx_model(f"(float[{rows}, 32] x) => (float[{rows}, 72] y)", body, scale=np.float32([0.3]), **weights)


@pytest.mark.parametrize("target", [CPU, GPU])
def test_merged_siblings_give_the_same_values(target):
    merged, apart = Rewritten(siblings(), target), Rewritten(siblings(), target, rules="")
    assert (len(merged.contractions), len(apart.contractions)) == (1, 3)
    x = normal(8, 32, scale=1e3)
    np.testing.assert_array_equal(merged(x)[0], apart(x)[0])


def test_siblings_of_an_f16_model_keep_narrow_weights_and_results():
    weights = {name: normal(8, 8, seed=seed).astype(np.float16) for seed, name in enumerate("vw")}
    body = "a = MatMul(x, v) b = MatMul(x, w) y = MatMul(a, b)"
    source, x = onnx_model("(float16[8, 8] x) => (float16[8, 8] y)", body, **weights), normal(8, 8).astype(np.float16)
    merged = Rewritten(source)
    assert [[tensor.dtype for tensor in each.inputs] for each in merged.contractions] == [["f16", "f16"], ["f16"]]
    np.testing.assert_array_equal(merged(x), Rewritten(source, rules="")(x))


def test_a_cpu_keeps_large_siblings_apart():
    assert len(Rewritten(siblings(rows=8192), CPU).contractions) == 3


def test_a_sibling_that_is_an_output_keeps_its_own_tensor():
    body = "a = MatMul(x, v) b = MatMul(x, w) c = MatMul(x, u) d = Mul(b, c)"
    weights = {name: normal(8, 8, seed=seed) for seed, name in enumerate("uvw")}
    model, x = Rewritten(onnx_model("(float[4, 8] x) => (float[4, 8] a, float[4, 8] d)", body, **weights)), normal(4, 8)
    assert len(model.contractions) == 2
    np.testing.assert_allclose(model(x), [x @ weights["v"], (x @ weights["w"]) * (x @ weights["u"])], 1e-4, 1e-5)


@pytest.mark.parametrize("precision", ["exact", "f16"])
def test_the_partial_sums_of_split_k_may_be_huge_and_cancel(precision):
    w = np.ones((2048, 16), np.float32)
    model = onnx_model("(float[4, 2048] x) => (float[4, 16] y)", "y = MatMul(x, w)", w=w)
    x = np.full((4, 2048), 1024, np.float32)
    x[:, 1024:] *= -1
    x[:, 0] += 1
    split = Rewritten(model, precision=precision)
    assert split.rules == {"split"}
    np.testing.assert_array_equal(split(x, by=["split"])[0], 1)


@pytest.mark.parametrize(("op", "function"), [("ReduceSum", np.sum), ("ReduceMax", np.max)])
@pytest.mark.parametrize("target", [CPU, GPU])
def test_a_long_reduction_is_split_and_misses_nothing(op, function, target):
    model = Rewritten(onnx_model("(float[70000] x) => (float y)", f"y = {op}<keepdims = 0>(x)"), target)
    assert model.rules == {"split"}
    for place, value in ((0, 3e6), (69999, 3e6), (12345, np.nan)):
        x = -np.ones(70000, np.float32)
        x[place] = value
        np.testing.assert_array_equal(model(x, by=["split"])[0], function(x))


@pytest.mark.parametrize("shape", ["4096, 4096", "4, 64", "1, 4099"], ids=["many results", "short", "prime"])
def test_other_reductions_are_left_whole(shape):
    model = onnx_model(f"(float[{shape}] x) => (float[N, 1] y)", "y = ReduceSum(x, axes)", axes=np.int64([1]))
    assert not Rewritten(model).rules


def instance_norm():
    weights = {"gain": np.ones(3, np.float32), "shift": np.zeros(3, np.float32)}
    signature = "(float[1, 3, 48, 64] x) => (float[1, 3, 48, 64] y)"
    return onnx_model(signature, "y = InstanceNormalization(x, gain, shift)", **weights)


@pytest.mark.parametrize("row_step", [0, 50], ids=["equal blocks", "blocks far apart"])
def test_a_split_variance_survives_a_large_mean(row_step):
    x = (normal(1, 3, 48, 64) + 1e4 + row_step * np.arange(48)[:, None]).astype(np.float32)
    wide = x.astype(np.float64)
    wanted = (wide - wide.mean((2, 3), keepdims=True)) / np.sqrt(wide.var((2, 3), keepdims=True) + 1e-5)
    model = Rewritten(instance_norm())
    assert model.rules == {"split", "variance"}
    # E[x^2] - E[x]^2 has no digit left here. What remains is the rounding of the mean itself.
    assert relative_error(model(x, by=model.rules)[0], wanted) < 1e-3


def test_a_variance_that_is_split_between_the_tiles_of_a_matmul_survives_a_large_mean():
    weights = {"w": np.eye(192, dtype=np.float32), "gain": np.ones(192, np.float32)}
    source = onnx_model(
        "(float[4, 192] x) => (float[4, 192] y)", "h = MatMul(x, w) y = LayerNormalization(h, gain)", **weights
    )
    x = normal(4, 192) + np.float32(1e4 + 3 * (np.arange(192) // 32))
    wide = x.astype(np.float64)
    wanted = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    model = Rewritten(source)
    assert model.rules == {"split", "variance"} and not Rewritten(source, CPU).rules
    assert relative_error(model(x, by=model.rules)[0], wanted) < 1e-3


@pytest.mark.parametrize("channels", [3, 10])
def test_padded_channels_spread_an_infinity_no_further_than_the_filter_does(channels):
    signature = f"(float[2, {channels}, 9, 8] x) => (float[2, 12, 4, 3] y)"
    model = Rewritten(onnx_model(signature, "y = Conv<strides = [2, 2]>(x, w)", w=normal(12, channels, 3, 3)))
    x = normal(2, channels, 9, 8)
    x[1, -1, 4, 3] = np.inf
    assert model.rules == {"pad-channels"}
    np.testing.assert_allclose(model(x, by=model.rules)[0], model(x)[0], atol=1e-5)


NORMS = {
    "layer": "n = LayerNormalization(h, gain, shift)",
    "rms": "s = Mul(h, h) m = ReduceMean(s, last) r = Sqrt(m) u = Div(h, r) n = Mul(gain, u)",
    "maximum": "m = ReduceMax(h, last) n = Div(h, m)",
}
GAIN, SHIFT, W = normal(64, seed=1) + 1, normal(64, seed=2), normal(64, 48) + 1


def normed_matmul(norm, first="h = Abs(x) z = Neg(h)"):
    body = f"{first} {NORMS[norm]} y = MatMul(n, w)"
    weights = {"gain": GAIN, "shift": SHIFT, "w": W, "last": np.int64([1])}
    return onnx_model("(float[8, 64] x) => (float[8, 48] y)", body, **weights)


def layer_norm_then_matmul(x):
    x = x.astype(np.float64)
    return ((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * GAIN + SHIFT) @ W


def test_in_f32_a_moved_layer_norm_is_as_good_as_the_original():
    model, x = Rewritten(normed_matmul("layer")), normal(8, 64) + 1e4
    assert model.rules == {"norm"}
    moved, original = (relative_error(model(x, by=by)[0], layer_norm_then_matmul(x)) for by in (["norm"], []))
    assert moved < 1.2 * original < 1e-2


@pytest.mark.parametrize(("precision", "mean", "bound"), [("f16", 1000, 2e-3), ("bf16", 200, 1e-2)])
def test_in_a_narrow_type_the_mean_cancels_against_the_rounded_weights(precision, mean, bound):
    model = Rewritten(normed_matmul("layer"), precision=precision)
    x = np.round(normal(8, 64, scale=2)) + mean  # Exact in the narrow type, so that only the rewrite can err.
    assert model.rules == {"norm"}
    assert relative_error(model(x, by=["norm"])[0], layer_norm_then_matmul(x)) < bound


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_a_moved_rms_norm_has_the_range_of_the_original(scale):
    model, x = Rewritten(normed_matmul("rms")), normal(8, 64, scale=scale)
    assert model.rules == {"norm"}
    assert relative_error(model(x, by=["norm"])[0], model(x)[0]) < 1e-6


def test_a_scaling_stays_where_moving_it_could_overflow_or_cannot_pay():
    assert not Rewritten(normed_matmul("maximum")).rules
    assert not Rewritten(normed_matmul("layer", first="h = Identity(x)"), precision="f16").rules
    assert not Rewritten(normed_matmul("layer"), CPU).rules
