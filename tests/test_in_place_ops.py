"""Ops that IREE runs in place must change neither the caller's arrays nor memory outside their tensor."""

import json

import jax
import numpy as np
import pytest
from small_models import onnx_model

import korch
from korch.pipeline import hal
from korch.pipeline.compiler import bytecode
from korch.pipeline.devices import find_device
from korch.pipeline.replay import compile_replayed
from korch.pipeline.runtime import Module

UPDATE = np.full((2, 4), 3, np.float32)
INSERTION = """
func.func @main(%x: tensor<8x4xf32>, %v: tensor<2x4xf32>) -> tensor<8x4xf32> {
  %y = tensor.insert_slice %v into %x[1, 0] [2, 4] [1, 1] : tensor<2x4xf32> into tensor<8x4xf32>
  return %y : tensor<8x4xf32>
}"""
DYNAMIC_SCATTER = """
func.func @main(%x: tensor<?x4xf32>, %at: tensor<?xi8>, %v: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)
      ins(%v, %at : tensor<?x4xf32>, tensor<?xi8>) outs(%x : tensor<?x4xf32>) {
    ^bb0(%new: f32, %old: f32):
      iree_linalg_ext.yield %new : f32
  } -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}"""


@pytest.fixture
def options(tmp_path):
    return {"target": "cpu", "estimate": True, "cache": tmp_path}


def zeros():
    """Aligned, so that the module is given this very memory."""
    array = hal.aligned_empty((8, 4), np.dtype(np.float32))
    array[:] = 0
    return array


def written_rows(y):
    return np.flatnonzero(np.any(y, 1)).tolist()


def test_a_scatter_leaves_its_input_as_it_was_also_when_replayed(options):
    signature = "(float[8, 4] x, int64[2, 1] at, float[2, 4] v) => (float[8, 4] y)"
    module = korch.optimize(onnx_model(signature, "y = ScatterND(x, at, v)"), **options)
    x, at = zeros(), np.int64([[1], [2]])
    assert written_rows(module(x, at, UPDATE)) == [1, 2] and not x.any()

    bound = Module(compile_replayed(bytecode(module.source), find_device("cpu").flags)).bind()
    for resident, array in zip(bound.inputs, (x, at, UPDATE)):
        resident.write(array)
    bound.run()
    assert written_rows(bound.outputs[0].read()) == [1, 2] and not bound.inputs[0].read().any()


def test_the_module_of_stock_iree_leaves_its_input_too(options, tmp_path):
    (source := tmp_path / "model.mlir").write_text(INSERTION)
    (plan := tmp_path / "plan.json").write_text(
        json.dumps(korch.optimize(source, **options).plan | {"shipped": "stock"})
    )
    module, x = korch.optimize(source, from_plan=plan, cache=tmp_path), zeros()
    assert module.plan["shipped"] == "stock"
    assert written_rows(module(x, UPDATE)) == [1, 2] and not x.any()


def test_jax_drops_an_update_that_lies_outside(options):
    def function(x, at):
        return x.at[at].set(3), x.at[at, at].add(3)

    exported = jax.export.export(jax.jit(function))(zeros(), np.zeros(4, np.int32))
    module = korch.optimize(exported, **options)
    at = np.int32([-1, 2**30, 5, 2])
    np.testing.assert_array_equal(module(zeros(), at), jax.jit(function)(zeros(), at))


def test_a_scatter_of_dynamic_shapes_drops_it_too(options, tmp_path):
    (source := tmp_path / "model.mlir").write_text(DYNAMIC_SCATTER)
    samples = {"input0": zeros(), "input1": np.int8([1, 2]), "input2": UPDATE}
    assert written_rows(korch.optimize(source, samples, **options)(zeros(), np.int8([-100, 7]), UPDATE)) == [7]
