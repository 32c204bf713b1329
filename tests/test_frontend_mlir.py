"""Importing MLIR: linalg, torch, TOSA, and StableHLO from JAX."""

import codecs
import sys

import numpy as np
import pytest
from frontend_support import run_stock
from iree.compiler import ir

from korch import KorchError
from korch.pipeline.compiler import bytecode
from korch.pipeline.frontends import TensorSpec, load_model

FLOAT = np.dtype(np.float32)
LINALG = """
func.func private @helper(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = linalg.map { arith.addf } ins(%x, %x : tensor<?x4xf32>, tensor<?x4xf32>) outs(%x : tensor<?x4xf32>)
  return %y : tensor<?x4xf32>
}
func.func @twice(%x: tensor<?x4xf32> {iree.abi.name = "rows"}) -> tensor<?x4xf32> {
  %y = linalg.map { arith.addf } ins(%x, %x : tensor<?x4xf32>, tensor<?x4xf32>) outs(%x : tensor<?x4xf32>)
  return %y : tensor<?x4xf32>
}
func.func @other(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = call @helper(%x) : (tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
"""
TORCH = """
func.func @forward(%x: !torch.vtensor<[5],ui8>) -> !torch.vtensor<[5],ui8> {
  %y = torch.aten.bitwise_not %x : !torch.vtensor<[5],ui8> -> !torch.vtensor<[5],ui8>
  return %y : !torch.vtensor<[5],ui8>
}
"""
TOSA = """
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x1xf32> {
  %t = tosa.tanh %x : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %y = tosa.reduce_sum %t axis(1) : (tensor<2x3xf32>) -> tensor<2x1xf32>
  return %y : tensor<2x1xf32>
}
"""


def load(tmp_path, contents, **options):
    path = tmp_path / "mon modèle.mlir"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return load_model(path, **options)


def test_functions_names_locations_and_dynamic_sizes_are_kept(tmp_path):
    model = load(tmp_path, LINALG)
    text = model.module.operation.get_asm(enable_debug_info=True)
    assert "@twice" in text and "@other" in text and 'le.mlir":7:8' in text
    assert model.inputs == (TensorSpec("rows", (-1, 4), FLOAT),)
    assert model.reference is None
    np.testing.assert_array_equal(run_stock(model)[0], 2 * model.samples[0])


def test_shapes_are_pinned_through_the_body(tmp_path):
    model = load(tmp_path, LINALG, shapes={"rows": (3, 4)})
    assert model.outputs == (TensorSpec("output0", (3, 4), FLOAT),)
    assert "?" not in str(model.module).partition("@twice")[2].partition("util.func")[0]
    np.testing.assert_array_equal(run_stock(model)[0], 2 * model.samples[0])


def test_torch_gets_a_plain_signature_and_keeps_its_signs(tmp_path):
    model = load(tmp_path, TORCH)
    assert "hal." not in str(model.module) and "$async" not in str(model.module)
    assert model.inputs[0].dtype == model.outputs[0].dtype == np.uint8
    np.testing.assert_array_equal(run_stock(model)[0], ~model.samples[0])


@pytest.mark.parametrize("form", ["windows", "bytecode"])
def test_tosa(tmp_path, form):
    if form == "bytecode":
        contents = bytecode(ir.Module.parse(TOSA, ir.Context()).operation)
    else:
        contents = codecs.BOM_UTF8 + TOSA.replace("\n", "\r\n").encode()
    model = load(tmp_path, contents)
    np.testing.assert_allclose(run_stock(model)[0], np.tanh(model.samples[0]).sum(1, keepdims=True), atol=1e-5)


def test_a_jax_export(tmp_path):
    jax = pytest.importorskip("jax")
    weights = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)

    def layer(x, ids):
        return {"scores": jax.nn.softmax(x @ weights)[ids], "next": ids + 1}

    exported = jax.export.export(jax.jit(layer))(np.zeros((4, 6), np.float32), np.zeros(3, np.uint32))
    direct, from_text = load_model(exported), load(tmp_path, exported.mlir_module())
    assert [spec.name for spec in from_text.inputs] == ["x", "ids"]
    assert [spec.name for spec in from_text.outputs] == ["result['next']", "result['scores']"]
    assert direct.inputs == from_text.inputs
    for result, answer in zip(run_stock(direct), direct.reference(direct.samples), strict=True):
        np.testing.assert_allclose(result, answer, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TOSA[:150], "not valid MLIR: line 4"),
        (b"ML\xefR\x0d", "not valid MLIR"),
        (b"\xff\xfe\x00\x01", "not valid MLIR"),
        ("// Only a comment.", "no public function"),
        (TOSA.replace("func.func", "func.func private"), "no public function"),
        ("func.func @f(%x: f32) -> f32 { return %x : f32 }", "must be a ranked tensor"),
        (TOSA.replace("f32", "f64"), r"\.mlir.*tosa"),
    ],
)
def test_bad_modules(tmp_path, contents, message):
    with pytest.raises(KorchError, match=message):
        load(tmp_path, contents)


def test_a_pt2_file_without_pytorch_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model.pt2").write_text("any")
    with pytest.raises(KorchError, match="needs PyTorch"):
        load_model(tmp_path / "model.pt2")
