import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import dense_layer, onnx_model, stock_vmfb

import korch
from korch.pipeline import cli

KORCH = [sys.executable, "-m", "korch.pipeline.cli"]
X = np.random.default_rng(1).standard_normal((4, 8), np.float32)


@pytest.fixture(scope="module")
def vmfb():
    return stock_vmfb(dense_layer())


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch, vmfb):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cli-cache"))
    monkeypatch.setenv("COLUMNS", "200")
    onnx.save(dense_layer(), "dense.onnx")
    onnx.save(dense_layer("batch"), "open.onnx")
    Path("dense.vmfb").write_bytes(vmfb)
    Path("cut.vmfb").write_bytes(vmfb[:-100])
    Path("cut.onnx").write_bytes(Path("dense.onnx").read_bytes()[:300])
    Path("empty.onnx").touch()
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    Path("broken.mlir").write_text("func.func @main( {")
    np.savez("x.npz", x=X)
    np.savez("misnamed.npz", z=X)
    np.savez("short.npz", x=X[:3])
    np.savez("objects.npz", x=np.array([{}], object))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `korch` in this process, and gives what `sys.exit` got and the standard output."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["korch", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return run


def expected():
    return np.tanh(X @ onnx.numpy_helper.to_array(dense_layer().graph.initializer[0]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("optimize missing.onnx -o out", "cannot read missing.onnx"),
        ("optimize empty.onnx -o out", "empty.onnx is empty"),
        ("optimize cut.onnx -o out", "cut.onnx"),
        ("optimize pointer.onnx -o out", "Git LFS pointer"),
        ("optimize broken.mlir -o out", "broken.mlir"),
        ("optimize x.npz -o out", "a model is an"),
        ("optimize dense.onnx -o out --shape z=4x8", "no input named 'z'"),
        ("optimize dense.onnx -o out --inputs misnamed.npz", "no input named 'z'"),
        ("optimize dense.onnx -o out --shape x=4,8", "malformed shape 'x=4,8'"),
        ("optimize dense.onnx -o out --shape x=4x9", "does not fit"),
        ("bench open.onnx --shape x=4x8 --shape x=2x8", "two shapes"),
        ("optimize open.onnx -o out", "batch"),
        ("optimize open.onnx -o out", "--shape x="),
        ("optimize dense.onnx -o out --target tpu", "unknown target 'tpu'"),
        ("optimize dense.onnx -o out --precision f8", "unknown precision 'f8'"),
        ("optimize dense.onnx -o out --solver guess", "guess"),
        ("optimize dense.onnx -o out --threads 0", "at least 1"),
        ("optimize dense.onnx -o nowhere/out", "no directory"),
        ("optimize dense.onnx -o out --plan nowhere/plan.json", "no directory"),
        ("optimize dense.onnx -o out --plan out", "also uses it"),
        ("optimize dense.onnx -o dense.onnx", "also uses it"),
        pytest.param(
            "optimize dense.onnx -o out --target cuda",
            "CUDA",
            marks=pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a CUDA device"),
        ),
        ("run missing.vmfb --inputs x.npz -o out", "cannot read missing.vmfb"),
        ("run cut.vmfb --inputs x.npz -o out", "damaged"),
        ("run dense.onnx --inputs x.npz -o out", "not a .vmfb"),
        ("run dense.vmfb -o out", "--inputs X.npz, with arrays named 'x'"),
        ("run dense.vmfb --inputs misnamed.npz -o out", "no input named 'z'"),
        ("run dense.vmfb --inputs short.npz -o out", "has shape 3x8"),
        ("run dense.vmfb --inputs objects.npz -o out", "cannot read the arrays"),
        ("run dense.vmfb --inputs dense.onnx -o out", "not a whole .npz"),
        ("bench open.onnx --module dense.vmfb --shape x=2x8", "was not made from"),
    ],
)
def test_bad_input_gets_a_few_lines_and_changes_no_file(command, line, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    message, printed = command(line)
    assert cause.lower() in message.lower() and message.count("\n") < 5 and not printed
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_error_is_status_1_with_no_traceback():
    done = subprocess.run([*KORCH, "run", "cut.vmfb", "-o", "out"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "korch: cut.vmfb is damaged, cut off, or not a .vmfb module\n")


def test_help_loads_no_heavy_library():
    done = subprocess.run([sys.executable, "-X", "importtime", *KORCH[1:], "--help"], capture_output=True, text=True)
    assert all(name in done.stdout for name in ("optimize", "run", "bench", "cache"))
    assert not any(name in done.stderr for name in ("numpy", "iree", "onnx"))


def test_run_keeps_odd_output_names(command):
    model = onnx_model("(float[4, 8] x) => (float[4, 8] file, float[4, 8] y)", "file = Neg(x) y = Abs(x)")
    model.graph.output[1].name = model.graph.node[1].output[0] = "[/red] é:0"
    Path("odd.vmfb").write_bytes(stock_vmfb(model))
    np.savez("x.npz", x=np.asfortranarray(X, np.float64))
    status, printed = command("run odd.vmfb --inputs x.npz -o y.npz")
    assert not status and "[/red] é:0 (4x8 float32)" in printed
    np.testing.assert_equal(dict(np.load("y.npz")), {"file": -X, "[/red] é:0": np.abs(X)})


def test_optimize_writes_a_module_a_plan_and_the_table(command):
    status, printed = command("optimize open.onnx --inputs x.npz -o out.vmfb --plan plan.json --target cpu --budget 1")
    assert not status
    assert all(row in printed for row in ("primitives", "candidates", "kernels", "stock IREE", "relative L2"))
    assert "estimate" not in printed
    assert json.loads(Path("plan.json").read_text())["kernels"]
    np.testing.assert_allclose(korch.load("out.vmfb")(X), expected(), atol=1e-5)


def test_an_estimate_says_so(command):
    status, printed = command("optimize dense.onnx -o out.mlir --target cpu --estimate")
    assert not status and "an estimate" in printed
    assert "flow.dispatch" in Path("out.mlir").read_text()


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_the_older_output(interruption):
    Path("out.vmfb").write_text("older")
    before = set(Path().iterdir())
    line = [*KORCH, "optimize", "dense.onnx", "-o", "out.vmfb", "--target", "cpu", "--threads", "3"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=hear_interrupts) as process:
        assert process.stderr.readline().endswith("...\n")
        process.send_signal(interruption)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert set(Path().iterdir()) == before and Path("out.vmfb").read_text() == "older"


def hear_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A test run in the background passes on that it ignores them.


def test_bench_reports_each_rival_with_its_error(command):
    status, printed = command("bench open.onnx --module dense.vmfb --seconds 0 --json")
    results = json.loads(printed)["results"]
    assert not status
    assert [each["name"] for each in results] == ["korch", "stock IREE", "stock IREE, best flags", "onnxruntime"]
    assert all(each["latency_us"] > 0 and each["error"] < 1e-5 and each["fault"] is None for each in results)


def test_bench_fails_for_a_wrong_module(command):
    wrong = dense_layer()
    wrong.graph.node[1].op_type = "Relu"
    Path("wrong.vmfb").write_bytes(stock_vmfb(wrong))
    message, printed = command("bench open.onnx --module wrong.vmfb --seconds 0")
    assert "the module is wrong" in message and printed.count("WRONG") == 1
