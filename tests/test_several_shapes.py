import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import onnx_model

import korch
from korch.pipeline.scratch import reserve_scratch
from korch.pipeline.shapes.variants import variants

W = np.random.default_rng(0).standard_normal((256, 512), np.float32) / 16
SHAPES = {"x": [(3, 256), (8, 256)], "shift": [(3, 1), (8, 1)]}


def model():
    signature = "(float[n, 256] x, float[n, 1] shift) => (float[n, 512] y)"
    return onnx_model(signature, "h = MatMul(x, w) y = Add(h, shift)", w=W)


def arrays(rows):
    rng = np.random.default_rng(rows)
    return rng.standard_normal((rows, 256), np.float32), rng.standard_normal((rows, 1), np.float32)


def tool(name, *arguments):
    return subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, text=True)


def stock_run(vmfb, rows, *flags):
    paths = [vmfb.with_name(f"{name}.npy") for name in ("x", "shift", "y")]
    for path, array in zip(paths, arrays(rows)):
        np.save(path, array)
    files = f"--input=@{paths[0]}", f"--input=@{paths[1]}", f"--output=@{paths[2]}"
    done = tool("iree-run-module", f"--module={vmfb}", "--device=local-task", *files, *flags)
    return done.stderr if done.returncode else np.load(paths[2])


def assert_right(result, rows):
    x, shift = arrays(rows)
    np.testing.assert_allclose(result, x @ W + shift, atol=1e-4)


@pytest.fixture(scope="module")
def vmfb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    onnx.save(model(), folder / "model.onnx")
    shapes = "--shape=x=3x256", "--shape=x=8x256"
    files = f"--output={folder}/out.vmfb", f"--plan={folder}/plan.json", f"--cache={folder}/cache"
    done = tool("korch", "optimize", folder / "model.onnx", "--target=cpu", "--estimate", *shapes, *files)
    assert done.returncode == 0, done.stderr
    assert "x=3x256, shift=3x1" in done.stdout and "x=8x256, shift=8x1" in done.stdout
    return folder / "out.vmfb"


@pytest.mark.parametrize("rows", [3, 8])
def test_each_shape_runs_from_python_and_from_the_stock_tool(vmfb, rows):
    assert_right(korch.load(vmfb)(*arrays(rows)), rows)
    assert_right(stock_run(vmfb, rows), rows)


def test_the_plans_share_the_weights(vmfb):
    assert W.nbytes < vmfb.stat().st_size < 1.2 * W.nbytes


def test_another_size_is_an_error_that_lists_the_shapes(vmfb):
    listed = "It takes: x=3x256, shift=3x1; x=8x256, shift=8x1"
    with pytest.raises(korch.KorchError, match=f"no plan for x=3x256, shift=8x1. {listed}"):
        korch.load(vmfb)(arrays(3)[0], arrays(8)[1])
    assert listed in stock_run(vmfb, 5)


def test_the_plan_is_built_again_with_its_weights_in_an_archive(vmfb, tmp_path):
    saved = vmfb.with_name("plan.json")
    options = {"from_plan": saved, "cache": vmfb.with_name("cache")}
    with pytest.raises(korch.KorchError, match="made for 2 set"):
        korch.optimize(model(), shapes={"x": (3, 256)}, **options)
    module = korch.optimize(model(), shapes=SHAPES, max_embedded_bytes=0, **options)
    names = [plan["further_shapes"][0]["kernels"][0]["name"] for plan in (module.plan, json.loads(saved.read_text()))]
    assert names[0] == names[1]
    module.save(tmp_path / "out.vmfb")
    assert (tmp_path / "out.irpa").stat().st_size < 1.2 * W.nbytes
    for rows in 3, 8:
        assert_right(korch.load(tmp_path / "out.vmfb")(*arrays(rows)), rows)


def test_each_plan_may_have_a_scratch_buffer(vmfb, monkeypatch):
    monkeypatch.setattr(reserve_scratch, "__defaults__", (0,))
    module = korch.optimize(model(), shapes=SHAPES, target="cpu", estimate=True, cache=vmfb.with_name("cache"))
    assert str(module.source).count("hal.tensor.transients") == 2
    for rows in 3, 8:
        assert_right(module(*arrays(rows)), rows)


def test_shapes_pair_up_and_arrays_serve_the_shape_they_have():
    found = variants({"a": [(1,), (2,), (1,)], "b": (5,)}, {"a": np.zeros(2), "c": np.zeros(7)})
    assert [each.shapes for each in found] == [{"a": (1,), "b": (5,)}, {"a": (2,), "b": (5,)}]
    assert [sorted(each.arrays) for each in found] == [["c"], ["a", "c"]]


@pytest.mark.parametrize(
    ("shapes", "given", "cause"),
    [
        ({"a": [(1,), (2,)], "b": [(1,), (2,), (3,)]}, None, "'a' has 2, 'b' has 3"),
        ({"a": [(1,), (2,)]}, {"a": np.zeros(3)}, "none of its shapes"),
        ({"a": [(1,), 2]}, None, "malformed shape"),
    ],
)
def test_bad_lists_of_shapes(shapes, given, cause):
    with pytest.raises(korch.KorchError, match=cause):
        variants(shapes, given)
