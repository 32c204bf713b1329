"""The PyTorch routes, each against PyTorch itself."""

import zipfile

import numpy as np
import pytest
import torch
from hugging_face_models import build
from torch import nn

import korch
from korch.dialects.errors import KorchError
from korch.pipeline import torch_backend
from korch.pipeline.frontends import load_model
from korch.pipeline.frontends.pytorch.call import Call
from korch.pipeline.torch_weights import WatchedWeights, own_memory


@pytest.fixture
def options(tmp_path):
    torch.manual_seed(0)
    torch.compiler.reset()
    return {"target": "cpu", "estimate": True, "cache": tmp_path}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 6)
        self.register_buffer("shift", torch.randn(6), persistent=False)

    def forward(self, x, scale=1.0):
        with torch.no_grad():
            shift = self.shift.cos()
        first, second = (self.layer(x) * scale + shift).split(3, 1)
        return {"flat": first.reshape(x.shape[0] * 3), "clamped": second.clamp(min=0.0, max=float("inf"))}


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit", "resnet"])
def test_hugging_face_models_work_as_they_are(name, options):
    model, inputs = build(name)
    fast = korch.optimize(model, inputs, **options)
    assert (fast.plan["shipped"], fast.plan["left_to_iree"]) == ("korch", [])
    others = {key: value.flip(0) for key, value in inputs.items()}
    found, expected = fast(**others), model(**others)
    assert type(found) is type(expected)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-5)
    if cache := expected.get("past_key_values"):
        torch.testing.assert_close(found.past_key_values.layers[0].keys, cache.layers[0].keys)


def test_the_peer_gives_arrays_that_a_benchmark_can_judge():
    model = load_model(Net(), inputs={"x": np.ones((2, 4), np.float32)})
    found = model.peers["pytorch"](torch.get_num_threads())()
    for array, expected in zip(found, model.reference(model.samples), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_an_exported_program_is_called_as_its_model_is(options):
    model, x = Net(), torch.randn(2, 4)
    fast = korch.optimize(torch.export.export(model, (x,), {"scale": 2.0}), **options)
    torch.testing.assert_close(fast(x, scale=2.0), model(x, 2.0))
    assert [spec.name for spec in (*fast.inputs, *fast.outputs)] == ["x", "flat", "clamped"]
    assert isinstance(fast(x.numpy())[0], np.ndarray)
    with pytest.raises(KorchError, match=r"optimized for scale=2\.0"):
        fast(x, scale=3.0)
    with pytest.raises(KorchError, match="needs gradients"):
        fast(x.requires_grad_(), scale=2.0)


@pytest.fixture
def saved(tmp_path):
    model, path = Net(), tmp_path / "net.pt2"
    program = torch.export.export(model, (torch.randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, path)
    return model, path


def test_a_pt2_file_takes_a_pinned_shape(saved, options):
    model, path = saved
    with pytest.raises(KorchError, match="--shape x=1x4"):
        load_model(path)
    x = torch.randn(5, 4)
    for found, expected in zip(korch.optimize(path, shapes={"x": (5, 4)}, **options)(x.numpy()), model(x).values()):
        torch.testing.assert_close(torch.from_numpy(found), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "pickled weight"),
        (b"torch.ops.aten.linear.default", b"torch.load", "calls 'torch.load'"),
        (b"torch.ops.aten.linear.default", b"torch.ops.aten.from_file.default", "from_file"),
        (b'"graph_module"', b'"other"', "not a whole .pt2 file"),
    ],
)
def test_a_pt2_file_is_only_data(saved, tmp_path, old, new, message):
    with zipfile.ZipFile(saved[1]) as source, zipfile.ZipFile(tmp_path / "changed.pt2", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(old, new))
    with pytest.raises(KorchError, match=message):
        load_model(tmp_path / "changed.pt2", {"x": (2, 4)})


def test_torch_compile_follows_weights_shapes_and_numbers(options, monkeypatch):
    runs = []
    monkeypatch.setattr(
        torch_backend.CompiledGraph, "_optimize", _counting(torch_backend.CompiledGraph._optimize, runs)
    )
    model = Net()
    compiled = torch.compile(model, backend="korch", options=options)

    def check(rows, scale, optimizations):
        x = torch.randn(rows, 4)
        with torch.inference_mode():
            torch.testing.assert_close(compiled(x, scale), model(x, scale))
        assert len(runs) == optimizations

    check(2, 1.0, 1)
    check(2, 1.0, 1)
    model.layer.weight.data[1, 2] = 5.0
    check(2, 1.0, 2)
    check(3, 0.5, 3)
    for optimizations, strides in enumerate([(1, 6), (2, 1), (1, 2)], 4):  # The same memory, read another way.
        model.layer.weight.data = model.layer.weight.data.as_strided((6, 4), strides)
        check(3, 0.5, optimizations)
    with pytest.raises(KorchError, match="needs gradients"):
        compiled(torch.randn(2, 4))


def _counting(function, runs):
    return lambda *arguments: runs.append(None) or function(*arguments)


@pytest.mark.parametrize("memory", ["own", "numpy", "file"])
def test_any_write_to_a_weight_is_noticed(memory, tmp_path):
    array = np.ones(8, np.float32)
    array.tofile(tmp_path / "weight")
    makers = {
        "own": lambda: torch.ones(8),
        "numpy": lambda: torch.from_numpy(array),
        "file": lambda: torch.from_file(str(tmp_path / "weight"), size=8),
    }
    weight = nn.Parameter(makers[memory]())
    own_memory([weight])
    first = WatchedWeights([weight])
    assert torch._C._is_cow_tensor(weight) == (memory != "numpy")
    assert first.are_unchanged([weight])
    (array if memory == "numpy" else weight.data)[3] = 2
    second = WatchedWeights([weight])
    assert not first.are_unchanged([weight])
    assert second.are_unchanged([weight])


def test_a_weight_that_is_given_other_watched_memory_is_noticed():
    memory, other = torch.arange(8.0), torch.zeros(4)
    weight = nn.Parameter(memory[:4])
    WatchedWeights([other])
    watched = WatchedWeights([weight])
    for replacement in (memory[4:], other):
        weight.data = replacement
        assert not watched.are_unchanged([weight])


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Dropout(), "random numbers"), (nn.BatchNorm1d(4), "changes its state"), (nn.ReLU(True), "changes an input")],
)
def test_a_model_with_effects_is_refused(model, message):
    with pytest.raises(KorchError, match=message):
        load_model(Call(model, torch.randn(2, 4)))
