from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from small_models import dense_layer, onnx_model

from korch.passes.fission import Fission
from korch.pipeline.cache import Cache
from korch.pipeline.check.module import Judge, compare, first_difference, interpret
from korch.pipeline.frontends import TensorSpec, load_model

RIGHT = np.random.default_rng(0).standard_normal((2000, 64), np.float32)


def fault(found, expected, precision="exact"):
    return compare([found], [expected], [TensorSpec("y", expected.shape, expected.dtype)], precision).fault


def after_fission(source, **inputs):
    model = load_model(source, inputs=inputs)
    Fission()(model.module.operation)
    return model


def test_the_error_is_the_worst_relative_l2():
    specs = [TensorSpec(name, RIGHT.shape, RIGHT.dtype) for name in "ab"]
    found = compare([RIGHT, RIGHT * np.float32(1.001)], [RIGHT, RIGHT], specs, "exact")
    assert found.error == pytest.approx(1e-3, rel=0.01)
    assert found.fault.startswith("output 'b'")
    assert fault(RIGHT * np.float32(1.00001), RIGHT) is None
    assert fault(RIGHT * np.float32(1.001), RIGHT, "tf32") is None


@pytest.mark.parametrize("precision", ["exact", "tf32", "f16", "bf16"])
def test_one_wrong_row_fails(precision):
    found = RIGHT.copy()
    found[77] = 0
    assert fault(found, RIGHT, precision)


def test_a_masked_score_hides_no_error():
    expected = np.float32([1, 2, np.finfo(np.float32).min])
    assert fault(expected, expected) is None
    assert fault(expected * np.float32([1, 1.1, 1]), expected)


def test_shapes_types_integers_and_special_values_must_match():
    assert "shape 64x2000" in fault(RIGHT.T, RIGHT)
    assert "float64" in fault(RIGHT.astype(np.float64), RIGHT)
    assert "at [1]" in fault(np.int64([1, 2**60]), np.int64([1, 2**60 + 1]), "bf16")
    assert fault(np.array([True]), np.array([False]))
    special = np.float32([np.nan, np.inf, -np.inf, 1])
    assert fault(special, special) is None
    assert all(fault(np.roll(special, shift), special) for shift in (1, 2, 3))
    assert fault(RIGHT[:0], RIGHT[:0]) is None


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_output_has_the_tolerance_of_its_type(dtype):
    assert fault((RIGHT * 1.002).astype(dtype), RIGHT.astype(dtype)) is None
    assert fault((RIGHT * 1.2).astype(dtype), RIGHT.astype(dtype))


def test_interpret_works_in_float64():
    signature = "(float[3, 4] x) => (float[12] y, float[3, 4] z)"
    body = "b = Add(x, big) c = Sub(b, big) y = Reshape(c, flat) z = Identity(x)"
    source = onnx_model(signature, body, big=np.float32(1e6), flat=np.int64([12]))
    model = after_fission(source)
    y, z = interpret(model.module.operation, model.samples)
    np.testing.assert_allclose(y, model.samples[0].ravel(), atol=1e-9)
    np.testing.assert_array_equal(z, model.samples[0])


def test_interpret_declines_what_is_left_to_iree():
    model = load_model(dense_layer())
    assert interpret(model.module.operation, model.samples) is None


def test_rounding_noise_is_no_fault_but_a_real_difference_is():
    x = np.random.default_rng(0).normal(30000, 1, (7, 96)).astype(np.float32)
    source = onnx_model(
        "(float[7, 96] x) => (float[7, 96] y)", "y = LayerNormalization(x, scale)", scale=np.ones(96, np.float32)
    )
    model = load_model(source, inputs={"x": x})
    centered = x - np.cumsum(x, 1)[:, -1:] / 96
    in_order = centered / np.sqrt(np.mean(centered**2, 1, keepdims=True) + 1e-5)
    judge = Judge(model)
    assert compare([in_order], judge.expected, model.outputs).fault
    assert judge([in_order]).fault is None
    assert judge([in_order * 1.5]).fault


def test_what_numpy_worked_out_is_kept_for_the_same_weights_and_inputs(tmp_path, monkeypatch):
    def judged(scale, x, precision="exact"):
        source = onnx_model("(float[2048] x) => (float[2048] y)", "y = Mul(x, w)", w=np.full(2048, scale, np.float32))
        model = replace(load_model(source, inputs={"x": np.full(2048, x, np.float32)}), reference=None)
        with Cache(tmp_path) as cache:
            return Judge(model, precision, cache)([np.full(2048, 6.01, np.float32)]).fault

    assert judged(2, 3) and not judged(2, 3.005) and not judged(2.00333, 3)
    monkeypatch.setattr(Judge, "_sample_noise", None)
    assert judged(2, 3) and not judged(2, 3, "f16")


def test_the_framework_overrules_the_imported_module():
    model = load_model(dense_layer())
    (imported,) = model.reference(model.samples)
    judge = Judge(replace(model, reference=lambda _: [imported * 1.01]))
    assert judge([imported]).fault
    assert "the imported model itself differs from onnxruntime" in judge.explain()


def test_a_model_with_no_framework_is_held_to_its_meaning():
    model = load_model(dense_layer())
    (right,) = model.reference(model.samples)
    judge = Judge(replace(model, reference=None))
    assert (judge([right]).fault, judge([right]).reference) == (None, "float64 NumPy")
    assert judge([right * 1.01]).fault


def test_the_first_overflow_is_named():
    w = np.arange(100, 164, dtype=np.float32).reshape(8, 8)
    source = onnx_model("(float[4, 8] x) => (float[4, 8] y)", "a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w)", w=w)
    for node, name in zip(source.graph.node, ("first", "second", "third")):
        node.name = name
    model = after_fission(source, x=np.ones((4, 8), np.float32))
    assert first_difference(model.module.operation, model.samples, "exact") is None
    assert first_difference(model.module.operation, model.samples, "bf16") is None
    found = first_difference(model.module.operation, model.samples, "f16")
    assert "second" in found and "overflow" in found
