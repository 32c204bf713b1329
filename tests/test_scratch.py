import numpy as np
import pytest
from small_models import onnx_model

import korch
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.runtime import Module
from korch.pipeline.scratch import reserve_scratch

W = np.random.default_rng(0).standard_normal((32, 32), np.float32) / 6
ROWS = "float[1024, 32]"
MODEL = onnx_model(
    f"({ROWS} x) => ({ROWS} b, {ROWS} d, {ROWS} same)",
    "a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) d = MatMul(c, w) same = Identity(x)",
    w=W,
)


@pytest.fixture
def lowered(tmp_path):
    return korch.optimize(MODEL, target="cpu", estimate=True, cache=tmp_path).source


def test_outputs_stay_out_of_the_scratch_buffer(lowered):
    reserve_scratch(lowered)
    assert "korch_scratch" not in str(lowered)
    reserve_scratch(lowered, pooled_bytes=0)
    assert str(lowered).count("hal.tensor.transients") == 2
    module = Module(iree_compile(bytecode(lowered), find_device("cpu").flags))
    inputs = np.random.default_rng(1).standard_normal((3, 1024, 32), np.float32)
    for x, outputs in [(x, module(x)) for x in inputs]:
        np.testing.assert_allclose(outputs, [x @ W @ W, x @ W @ W @ W @ W, x], atol=1e-4)


def test_ops_of_unknown_appetite_get_no_buffer():
    module = load_model(MODEL).module.operation
    reserve_scratch(module, pooled_bytes=0)
    assert "korch_scratch" not in str(module)
