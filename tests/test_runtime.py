import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from small_models import dense_layer, onnx_model, stock_vmfb

import korch
from korch.pipeline import hal, runtime
from korch.pipeline.compiler import iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.runtime import Module

SIZE = 40_000  # Large enough for outputs to be handed over with no copy.
WEIGHTS = np.arange(SIZE, dtype=np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    vector = f"float[{SIZE}]"
    signature = f"({vector} a, {vector} self) => ({vector} gap, {vector} again, {vector} same, {vector} weights)"
    body = "gap = Sub(a, self) again = Identity(gap) same = Identity(a) weights = Identity(w)"
    path = tmp_path_factory.mktemp("runtime") / "modèle 1.vmfb"
    Module(stock_vmfb(onnx_model(signature, body, w=WEIGHTS))).save(path)
    return path


def full(value):
    array = hal.aligned_empty((SIZE,), np.dtype(np.float32))
    array[:] = value
    return array


def test_inputs_go_by_position_or_by_name(path):
    module = korch.load(path)
    assert [spec.name for spec in module.outputs] == ["gap", "again", "same", "weights"]
    for outputs in (module(full(5), full(2)), module(self=full(2), a=full(5)), module(full(5), self=full(2))):
        np.testing.assert_array_equal(outputs, [full(3), full(3), full(5), WEIGHTS])


def test_inputs_as_people_have_them(path):
    module, frozen = korch.load(path), full(5)
    frozen.flags.writeable = False
    unaligned, strided = np.full(SIZE + 1, 5, np.float32)[1:], np.full((SIZE, 2), 5, np.float32)[:, 0]
    for a in (frozen, unaligned, strided, np.full(SIZE, 5.0), [5] * SIZE):
        np.testing.assert_array_equal(module(a, full(2))[0], full(3))


def test_outputs_share_no_memory(path):
    module, a = korch.load(path), full(5)
    first = module(a, full(2))
    for number, output in enumerate(first):
        output[:] = -number
    second = module(a, full(1))
    np.testing.assert_array_equal(second, [full(4), full(4), full(5), WEIGHTS])
    del module, second
    np.testing.assert_array_equal(first, [full(-number) for number in range(4)])


def test_calls_from_several_threads(path):
    module = Module(path, threads=3)
    with ThreadPoolExecutor(4) as threads:
        gaps = list(threads.map(lambda value: module(full(value), full(1))[0], range(60)))
    np.testing.assert_array_equal(gaps, [full(value - 1) for value in range(60)])


def test_every_kind_of_element():
    types = {"bool": bool, "uint8": np.uint8, "int64": np.int64, "bfloat16": ml_dtypes.bfloat16, "double": np.float64}
    inputs, outputs = (", ".join(f"{name}[2, 3] {side}_{name}" for name in types) for side in ("x", "y"))
    body = " ".join(f"y_{name} = Identity(x_{name})" for name in types)
    signature = f"({inputs}, float s, float[0, 2] e) => ({outputs}, float t, float[0, 2] f)"
    module = Module(stock_vmfb(onnx_model(signature, f"{body} t = Neg(s) f = Neg(e)")))
    arrays = [(np.arange(6).reshape(2, 3) * 50).astype(dtype) for dtype in types.values()]
    *same, scalar, empty = module(*arrays, 2.0, np.zeros((0, 2)))
    assert [(x.dtype, x.tolist()) for x in same] == [(x.dtype, x.tolist()) for x in arrays]
    assert (scalar.shape, scalar, empty.shape) == ((), -2, (0, 2))


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        (1, [], "lacks an array for 'self'"),
        (3, [], "was given 3 arrays"),
        (2, ["b"], "no input named 'b'"),
        (1, ["a"], "'a' was given twice"),
    ],
)
def test_wrong_arguments(path, arrays, named, message):
    with pytest.raises(korch.KorchError, match=message):
        korch.load(path)(*[WEIGHTS] * arrays, **dict.fromkeys(named, WEIGHTS))


def test_damaged_files(path, tmp_path):
    data, damaged = path.read_bytes(), tmp_path / "damaged.vmfb"
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (200, len(data) // 2)]
    for contents in (data[:-30], data[:500], b"no module", *flipped):
        damaged.write_bytes(contents)
        with pytest.raises(korch.KorchError, match="damaged"):
            korch.load(damaged)


def test_a_module_from_elsewhere():
    with pytest.raises(korch.KorchError, match="not made by korch"):
        Module(iree_compile("func.func @main() { return }", find_device("cpu").flags))


def test_a_cpu_that_lacks_instructions(path, monkeypatch):
    feature = Module(path).signature.features[0]
    assert runtime.absent_cpu_features().isdisjoint(find_device("cpu").features)
    monkeypatch.setattr(runtime, "absent_cpu_features", lambda: frozenset([feature]))
    with pytest.raises(korch.KorchError, match=f"lacks \\({feature}\\)"):
        korch.load(path)


def test_a_module_for_an_absent_device_saves_but_does_not_run(tmp_path):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a CUDA device")
    Module(stock_vmfb(dense_layer(), replace(find_device("cpu"), driver="cuda"))).save(tmp_path / "cuda.vmfb")
    with pytest.raises(korch.KorchError, match="no CUDA device"):
        korch.load(tmp_path / "cuda.vmfb")


def test_each_thread_count_has_its_own_workers():
    tasks = Path("/proc/self/task")
    for threads in (5, 7):
        before = {task.name for task in tasks.iterdir()}
        device = hal.get_device("local-task", threads)
        assert len({task.name for task in tasks.iterdir()} - before) in (threads, threads + 1)
        assert hal.get_device("local-task", threads) is device


def test_running_loads_no_compiler_and_exits_cleanly(path):
    program = (
        "import sys, korch, numpy\n"
        f"kept = korch.load(sys.argv[1])(*numpy.ones((2, {SIZE})))\n"
        "print([name for name in ('iree.compiler', 'onnx', 'scipy', 'ortools', 'gurobipy') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_the_stock_runner_takes_the_module(path):
    tool = Path(sys.executable).with_name("iree-run-module")
    command = [tool, f"--module={path}", "--device=local-task", f"--input={SIZE}xf32=5", f"--input={SIZE}xf32=2"]
    assert f"{SIZE}xf32=3 3 3" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
