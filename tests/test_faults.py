"""Whatever goes wrong, a run ends in a right module or a clear error, and leaves no partial file or stray process."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import faulty_jobs
import gurobipy
import numpy as np
import onnx
import pytest
from bare_kernels import elementwise
from faulty_jobs import COLUMNS
from onnx_cases import make_model
from small_models import dense_layer
from worker_jobs import wait_until, wait_until_gone

import korch
from korch.passes.codegen.generator import Implementation
from korch.pipeline import compiler, trial
from korch.pipeline.cache import Cache
from korch.pipeline.contest import Contest
from korch.pipeline.devices import find_device
from korch.pipeline.worker_process import WorkerProcess

OPTIMIZE = [sys.executable, "-m", "korch.pipeline.cli", "optimize", "dense.onnx", "--target", "cpu", "--budget", "0"]
X = np.random.default_rng(1).standard_normal((4, 8), np.float32)
PADS = [0, 2, 0, 3]
# For each fault, an op that can show it, and the op's meaning. Their inputs are `a` and `b`.
OPS = dict.fromkeys(COLUMNS, ("Sub({a}, {b})", np.subtract)) | {
    "wrong edge": ('Pad<mode="reflect">({a}, pads)', lambda a, _: np.pad(a, [(0, 0), PADS[1::2]], "reflect")),
    "dropped mask": ("Pad({a}, pads)", lambda a, _: np.pad(a, [(0, 0), PADS[1::2]])),
}


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    """One real run, in which each of our kernels meets another fault."""
    rng, inputs, nodes, answers = np.random.default_rng(0), {}, [], []
    for fault, size in COLUMNS.items():
        op, meaning = OPS[fault]
        shape = (3, size - sum(PADS) * op.startswith("Pad"))
        inputs |= {f"{letter}{size}": rng.standard_normal(shape, np.float32) for letter in "ab"}
        nodes.append(f"y{size} = {op.format(a=f'a{size}', b=f'b{size}')}")
        answers.append(meaning(inputs[f"a{size}"], inputs[f"b{size}"]))
    model = make_model("\n".join(nodes), inputs, [f"y{size}" for size in COLUMNS.values()], {"pads": PADS})

    def impatient(worker, function, job, timeout_s, *rest, run=WorkerProcess.run):
        hangs = isinstance(job, list) and any(faulty_jobs.stalls_the_compiler(each, ["hang"]) for each in job)
        return run(worker, function, job, 0.5 if hangs else timeout_s, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "build_together", faulty_jobs.faulty_build)
        patch.setattr(trial, "run", faulty_jobs.faulty_run)
        patch.setattr(WorkerProcess, "run", impatient)
        patch.setattr(Contest, "times_us", lambda *_: {"korch": 1.0, "stock": 2.0})
        module = korch.optimize(model, target="cpu", budget=0, cache=tmp_path_factory.mktemp("cache"))
    return module, inputs, answers


def test_the_run_goes_on_without_the_faulty_kernels(survivor):
    module, inputs, answers = survivor
    assert module.plan["shipped"] == "korch"
    assert [each["generator"] for each in module.plan["kernels"]] == ["iree"] * len(COLUMNS)
    np.testing.assert_equal(module(**inputs), tuple(answers))


@pytest.mark.parametrize(
    ("reason", "count"),
    [
        ("never written", 1),
        ("checked are wrong", 3),
        ("outside its output", 1),
        ("crashed", 1),
        ("timed out", 1),
        ("out of memory", 1),
    ],
)
def test_the_plan_says_why_each_was_dropped(survivor, reason, count):
    dropped = survivor[0].plan["dropped"]
    assert sum(times for text, times in dropped.items() if reason in text) == count, dropped


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    onnx.save(dense_layer(), "dense.onnx")
    Path("out.vmfb").write_text("older")
    return tmp_path


def assert_untouched():
    assert sorted(os.listdir()) == ["dense.onnx", "out.vmfb"] and Path("out.vmfb").read_text() == "older"


def assert_right(path):
    weights = onnx.numpy_helper.to_array(dense_layer().graph.initializer[0])
    np.testing.assert_allclose(korch.load(path)(X), np.tanh(X @ weights), atol=1e-5)


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()
    return [each for child in children for each in (child, *descendants(child))]


def test_after_kill_9_two_runs_at_once_share_its_cache(folder):
    with subprocess.Popen([*OPTIMIZE, "-o", "out.vmfb"], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Measuring") for line in process.stderr)
        wait_until(lambda: len(descendants(process.pid)) > 2)
        started = descendants(process.pid)
        process.kill()
    wait_until_gone(started)
    assert_untouched()

    runs = [subprocess.Popen([*OPTIMIZE, "-o", "out.vmfb"]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert sorted(os.listdir()) == ["dense.onnx", "out.vmfb"]
    assert_right("out.vmfb")


def test_a_full_disk_is_a_clear_error(folder, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would leave cut-off .pyc files for other tests.

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (256, 256))

    ended = subprocess.run([*OPTIMIZE, "-o", "out.vmfb"], capture_output=True, text=True, preexec_fn=fill_the_disk)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr and "disk" in ended.stderr.rpartition("korch: ")[2]
    assert_untouched()


@pytest.mark.parametrize(
    ("status", "said"), [(1, b"LLVM ERROR: IO failure: No space left on device"), (-signal.SIGKILL, b"")]
)
def test_a_compiler_that_the_machine_fails_is_not_held_against_the_kernel(monkeypatch, status, said):
    job = trial.Build(elementwise(lambda x: x, 8, "f32"), Implementation("iree"), find_device("cpu"), 1)
    monkeypatch.setattr(compiler.subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], status, b"", said))
    with pytest.raises(OSError, match=r"disk is full|out of memory"):  # Workers report it as transient.
        trial.build_together([job])


def test_a_corrupt_cache_and_an_expired_licence_only_cost_time(folder, monkeypatch):
    def expired(**_):
        raise gurobipy.GurobiError(gurobipy.GRB.Error.NO_LICENSE, "License expired 2020-01-01")

    with Cache(folder / "cache") as cache:
        cache.put_blob("code", b"machine code")
    files = [path for path in (folder / "cache").rglob("*") if path.is_file()]
    for path in files:
        path.write_bytes(b"?" * 4096)
        path.chmod(0o444)
    monkeypatch.setattr(gurobipy, "Env", expired)
    module = korch.optimize("dense.onnx", target="cpu", budget=0, cache=folder / "cache")
    module.save("out.vmfb")
    assert_right("out.vmfb")
    assert module.plan["solver"] == "ortools"
    assert files and all(path.read_bytes() == b"?" * 4096 for path in files)
