"""Reading ONNX models as people have them, and refusing bad ones clearly."""

import numpy as np
import onnx
import onnx.parser
import pytest
from frontend_support import run_stock
from onnx import numpy_helper
from onnx_cases import make_model, single

from korch import KorchError
from korch.pipeline.compiler import CompileError
from korch.pipeline.frontends import TensorSpec, load_model
from korch.pipeline.frontends.onnx import emit

WEIGHTS = single(np.random.default_rng(0).normal(size=(40, 40)))


def linear_model():
    return make_model("y = MatMul(x, w)", {"x": ("batch", 40)}, constants={"w": WEIGHTS})


def assert_agrees_with_reference(model):
    for result, answer in zip(run_stock(model), model.reference(model.samples), strict=True):
        np.testing.assert_allclose(result, answer, rtol=1e-4, atol=1e-4, strict=True)


def test_an_old_opset_with_shape_arithmetic_becomes_one_static_function():
    nodes = """
        [embed] rows = Gather(table, ids)
        shape = Shape(rows)
        batch = Gather(shape, zero)
        leading = Unsqueeze<axes=[0]>(batch)
        flat = Concat<axis=0>(leading, rest)
        scores = Softmax<axis=1>(rows)
        real = Cast<to=1>(mask)
        column = Unsqueeze<axes=[2]>(real)
        kept = Mul(scores, column)
        y = Reshape(kept, flat)
    """
    constants = {"table": WEIGHTS, "zero": 0, "rest": [-1]}
    proto = make_model(nodes, {"ids": ("batch", "length"), "mask": ("batch", "length")}, ["y"], constants, opset=11)
    for value in proto.graph.input:
        value.type.tensor_type.elem_type = onnx.TensorProto.INT64
    model = load_model(proto, {"ids": (2, 30)})
    text = model.module.operation.get_asm(enable_debug_info=True)
    assert "@main(%arg0: tensor<2x30xi64>" in text.replace(' loc("v1")', "")
    assert text.count("util.func") == 1
    assert "hal." not in text and "?x" not in text
    assert "dense_resource" in text and 'loc("embed")' in text
    assert model.outputs == (TensorSpec("y", (2, 1200), np.dtype(np.float32)),)
    ids, mask = model.samples
    assert ids.min() >= 0 and 20 < ids.max() < 40
    assert set(mask.flat) == {0, 1} and mask[:, 0].all()
    assert_agrees_with_reference(model)
    np.testing.assert_allclose(model.peers["onnxruntime"](1)()[0], model.reference(model.samples)[0], atol=1e-6)


def test_functions_and_control_flow_are_resolved():
    text = """
        <ir_version: 9, opset_import: ["": 18, "local": 1]>
        model (float[3] x, bool flag) => (float[3] y, float[4, 3] history) <int64 trips = {4}, bool go = {1}> {
            total, history = Loop<body = step (int64 i, bool more, float[3] old) => (bool again, float[3] new, float[3] seen) {
                again = Identity(more)
                new = local.Twice(old)
                seen = Add(new, x)
            }>(trips, go, x)
            y = If<then_branch = a () => (float[3] p) { p = Neg(total) }, else_branch = b () => (float[3] q) { q = Abs(x) }>(flag)
        }
        <opset_import: ["": 18], domain: "local">
        Twice (a) => (b) { b = Add(a, a) }
    """  # noqa: E501
    assert_agrees_with_reference(load_model(onnx.parser.parse_model(text)))


def test_odd_names_unused_inputs_and_initializers_listed_as_inputs(tmp_path):
    proto = make_model("y = MatMul(x, w)", {"x": (1, 40), "unused": (2,), "w": (40, 40)}, constants={"w": WEIGHTS})
    proto.graph.input[0].name = proto.graph.node[0].input[0] = 'a "b"/é:0\n'
    proto.graph.node[0].name = '") { %x\n'
    path = tmp_path / "modèle final.ONNX"
    path.write_bytes(proto.SerializeToString())
    model = load_model(str(path))
    assert [spec.name for spec in model.inputs] == ['a "b"/é:0\n', "unused"]
    assert_agrees_with_reference(model)


def save_with_external_data(folder, location="weights.bin"):
    proto = linear_model()
    tensor = proto.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, offset=3, length=WEIGHTS.nbytes)
    tensor.ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    (folder / location).write_bytes(b"pad" + WEIGHTS.tobytes())
    return folder / "model.onnx"


def test_external_data(tmp_path):
    assert_agrees_with_reference(load_model(save_with_external_data(tmp_path), {"x": (2, 40)}))


def test_external_data_in_a_cache_of_links(tmp_path):
    save_with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_agrees_with_reference(load_model(tmp_path / "snapshot/model.onnx", {"x": (2, 40)}))


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_external_data_stays_inside_the_folder(tmp_path, route):
    location = {"parent": "../outside.bin", "absolute": str(tmp_path / "outside.bin"), "link": "weights.bin"}[route]
    path = save_with_external_data(tmp_path / "model", location)
    if route == "link":
        (path.parent / location).rename(tmp_path / "outside.bin")
        (path.parent / location).symlink_to(tmp_path / "outside.bin")
    with pytest.raises(KorchError, match="outside the model's folder"):
        load_model(path, {"x": (2, 40)})


def test_external_data_that_is_cut_off_or_missing(tmp_path):
    path = save_with_external_data(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(KorchError, match="tensor 'w' is cut off"):
        load_model(path, {"x": (2, 40)})
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(KorchError, match=r"weights\.bin: No such file"):
        load_model(path, {"x": (2, 40)})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (linear_model().SerializeToString()[:3000], "cut off"),
        (linear_model().SerializeToString()[:-6], "cut off"),
    ],
    ids=["missing", "empty", "pointer", "page", "half", "nearly whole"],
)
def test_bad_files(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(KorchError, match=message):
        load_model(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("shapes", "inputs", "message"),
    [
        ({}, {}, r"x: batch x 40\n.*--shape x=1x40"),
        ({"z": (1, 40)}, {}, "no input named 'z'; its inputs are: 'x'"),
        ({"x": (1, 41)}, {}, r"1x41 does not fit input 'x', which is \?x40"),
        ({"x": (-1, 40)}, {}, "malformed shape"),
        ({"x": (2, 40)}, {"x": np.zeros((3, 40))}, "has shape 3x40, but the model takes 2x40"),
        ({"x": (2**40, 40)}, {}, "over the limit"),
    ],
)
def test_bad_shapes(shapes, inputs, message):
    with pytest.raises(KorchError, match=message):
        load_model(linear_model(), shapes, inputs)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[odd] y = com.example.Mystery(x)", r"com.example.Mystery \(node 'odd'\)"),
        ("y = NonZero(x)", "NonZero.*depends on run-time values"),
        ("y = RandomUniformLike(x)", "RandomUniformLike.*random"),
        ("y = Add(x, missing)", "no earlier node computes its input 'missing'"),
        ("y = MatMul(x, x)", "cannot import MatMul"),
        ("y = Expand(x, huge)", "Expand.*over the limit"),
        ("y = Gather(x, huge)", "Gather.*outside an axis of size 2"),
        ("y = Cast<to=17>(x)", "Cast.*float8e4m3fn is not supported"),
        ("z = Neg(x)", "no node computes output 'y'"),
    ],
)
def test_refusals_name_the_op(nodes, message):
    with pytest.raises(KorchError, match=message):
        load_model(make_model(nodes, {"x": (2, 3)}, constants={"huge": [2**31, 2, 3]}))


def test_a_damaged_tensor():
    proto = linear_model()
    proto.graph.initializer[0].raw_data = numpy_helper.from_array(WEIGHTS[:7]).raw_data
    with pytest.raises(KorchError, match="tensor 'w' is cut off or damaged"):
        load_model(proto, {"x": (1, 40)})


def test_a_crash_of_the_importer_is_traced_to_its_op(monkeypatch):
    lower = emit.lower_to_linalg

    def crash_on_cosine(module):
        if "onnx.Cos" in str(module):
            raise CompileError("it ended with status -11")
        return lower(module)

    monkeypatch.setattr(emit, "lower_to_linalg", crash_on_cosine)
    nodes = "a = Neg(x)\nb = Exp(a)\n[culprit] c = Cos(b)\nd = Abs(c)\ny = Sin(d)"
    with pytest.raises(KorchError, match=r"Cos \(node 'culprit'\).*status -11"):
        load_model(make_model(nodes, {"x": (4,)}))
