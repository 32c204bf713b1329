"""The manual's examples run as they are written, on tiny models and by estimates."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from small_models import onnx_model

import korch
from korch.passes.fission.rules import FISSION_RULES
from korch.passes.rewrite import REWRITE_RULES
from korch.pipeline.cli import app
from korch.pipeline.frontends.onnx.graph import RULES
from korch.pipeline.tuner import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRANSCRIPTS = re.findall(r"```console\n\$ (.*?)\n(.*?)```", (ROOT / "docs/how-it-works.md").read_text(), re.S)

# An example that holds one of these is not run.
LEFT_OUT = {
    "pip install": "it downloads",
    "on the GPU that is here": "it needs a GPU",
    "torch.from_dlpack(bound": "it needs a GPU",
    "scripts/gpu_run.py": "it needs a GPU",
    "--parameters=model.irpa": "a model over 2 GB takes minutes",
    "scripts/ablation.py": "it takes minutes",
    "scripts/benchmark_cpu.py": "it takes minutes",
    "scripts/chart.py": "it needs the benchmark's results",
    "scripts/compare_searches.py": "it needs a table that takes minutes",
    "scripts/train_": "it needs measurements that take minutes",
    "scripts/tuning_": "it takes minutes",
    "scripts/onnx_node_tests.py": "it takes minutes",
}
TOOLS = "korch", "iree-", "pip ", "python ", "scripts/"
# What keeps the other processes from measuring, and `korch bench` from taking its time.
CHEAPER = {
    "budget=60": "estimate=true",
    "plugin-flags": "plugin-flags --estimate",
    "korch bench": "korch bench --seconds 0",
}
FLAGS = "--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu --iree-llvmcpu-target-cpu=host"
MLIR = """
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.map {math.tanh} ins(%x : tensor<8xf32>) outs(%x : tensor<8xf32>)
  return %y : tensor<8xf32>
}"""
X = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for language, text in fenced if language in languages]


def is_run(example):
    return not any(mark in example for mark in LEFT_OUT)


def commands(page):
    """The lines of the blocks that start with a tool's name."""
    texts = [text for text in blocks(page, "sh", "") if text.startswith(TOOLS)]
    return list(filter(is_run, "".join(texts).replace("\\\n", "").splitlines()))


@pytest.fixture
def files(tmp_path, tmp_path_factory, monkeypatch):
    """The files that the examples name. Each model is a hyperbolic tangent."""
    monkeypatch.setattr(Settings, "__post_init__", lambda settings: object.__setattr__(settings, "estimate", True))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAGS", FLAGS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "docs-cache"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("dialects", "docs", "scripts"):
        Path(name).symlink_to(ROOT / name)
    Path("model.mlir").write_text(MLIR)
    onnx.save(onnx_model("(float[1, 3, 224, 224] x) => (float[1, 3, 224, 224] y)", "y = Tanh(x)"), "model.onnx")


def write_inputs(script):
    """For a script that names tokens, the model becomes one that takes them. Gives what it should compute."""
    if "input_ids" not in script:
        np.savez("x.npz", x=X)
        return np.tanh(X)
    signature = "(int64[B, T] input_ids, int64[B, T] attention_mask) => (float[B, T] y)"
    onnx.save(onnx_model(signature, "k = Mul(input_ids, attention_mask) x = Cast<to=1>(k) y = Tanh(x)"), "model.onnx")
    ids, mask = np.arange(128)[None] % 3, np.arange(128)[None] % 2
    np.savez("x.npz", input_ids=ids, attention_mask=mask)
    np.save("ids.npy", ids)
    np.save("mask.npy", mask)
    return np.tanh(ids * mask)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, files):
    script = "\n".join(commands(page))
    for written, cheaper in CHEAPER.items():
        script = script.replace(written, cheaper)
    expected = write_inputs(script)
    for line in script.splitlines():
        if line.startswith("korch "):  # In this process, which has its libraries loaded.
            assert not app(shlex.split(line, comments=True)[1:], standalone_mode=False), line
        else:
            subprocess.run(["bash", "-c", line], check=True, timeout=600)
    assert all(Path(name).stat().st_size for name in re.findall(r"(?:-o|--plan|--report) (\S+)", script))
    if "y.npz" in script:
        np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=1e-6)


@pytest.mark.parametrize(
    "example",
    [pytest.param(text, id=page.name) for page in PAGES for text in blocks(page, "python") if is_run(text)],
)
def test_the_python_examples_run(example, files):
    net = torch.nn.Tanh()
    names = {"korch": korch, "torch": torch, "x": X, "net": net, "model": net, "inputs": {"input": torch.tensor(X)}}
    with mock.patch.dict(RULES), mock.patch.dict(FISSION_RULES), mock.patch.dict(REWRITE_RULES):
        exec(example, names)
    for result in names.keys() & {"y", "output"}:
        np.testing.assert_allclose(names[result], np.tanh(X), atol=1e-6)


@pytest.mark.parametrize(("command", "shown"), TRANSCRIPTS, ids=[command.split()[-1] for command, _ in TRANSCRIPTS])
def test_the_walkthrough_shows_real_output(command, shown):
    printed = subprocess.run(shlex.split(command), cwd=ROOT, capture_output=True, text=True, check=True).stdout
    lines = iter(printed.splitlines())
    for expected in shown.splitlines():
        pattern = ".*".join(map(re.escape, expected.strip().split("...")))
        assert any(re.fullmatch(pattern, line.strip()) for line in lines), expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
