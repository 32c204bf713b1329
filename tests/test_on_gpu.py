"""The whole route through IREE's CUDA driver. With no GPU, `test_simulated_gpu.py` runs these on a simulated one."""

import gc
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from bare_kernels import elementwise
from iree import _runtime_libs
from rewritten_models import normal
from simulated_gpu import arrays
from small_models import dense_layer, onnx_model, stock_vmfb
from test_replay import assert_right, inputs, model

import korch
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.selection.oracle import Trial
from korch.pipeline import hal, trial
from korch.pipeline.binding import BIND, RUN
from korch.pipeline.cache import Cache
from korch.pipeline.compiler import bytecode
from korch.pipeline.cuda.discovery import present_gpu
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.measure import DeviceOracle
from korch.pipeline.replay import compile_replayed
from korch.pipeline.runtime import Module, describe
from korch.pipeline.workers import LocalWorkers

pytestmark = pytest.mark.skipif(present_gpu() is None, reason="there is no CUDA device")
CALLS = os.environ.get("SIMULATED_GPU_CALLS")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    module = korch.optimize(model(), target="cuda", estimate=True, cache=folder)
    assert (module.plan["shipped"], module.plan["replay_note"]) == ("korch", None)
    module.save(folder / "model.vmfb")
    return folder / "model.vmfb"


@pytest.fixture(scope="module", params=["replayed", "plain"])
def either(request, saved):
    return korch.load(saved) if request.param == "replayed" else Module(stock_vmfb(model(), find_device("cuda")))


@pytest.fixture(params=["torch", "bare"])
def library(request, monkeypatch):
    """The package, and its ways to the GPU and back."""
    if request.param == "bare":
        monkeypatch.setitem(sys.modules, "cupy", arrays)
        return arrays, arrays.asarray, arrays.ndarray.get
    if CALLS:
        pytest.skip("PyTorch needs a real GPU")
    torch = pytest.importorskip("torch")
    return torch, lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu()


@contextmanager
def driver_calls():
    if not CALLS:
        pytest.skip("only the simulated driver lists its calls")
    names = Counter()
    gc.collect()
    with open(CALLS) as log:
        log.seek(0, os.SEEK_END)
        yield names
        names.update(line.split()[1] for line in log)


def test_calls_from_two_threads_give_fresh_outputs(either):
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda seed: either(*inputs(seed)), range(6)))
    for seed, outputs in enumerate(results):
        assert_right(outputs, inputs(seed)[0])


def test_a_call_on_resident_arrays_gives_fresh_ones(either, library):
    _, to_gpu, to_host = library
    results = [either(*map(to_gpu, inputs(seed))) for seed in range(2)]
    either(*inputs(9))
    for seed, outputs in enumerate(results):
        assert_right(map(to_host, outputs), inputs(seed)[0])


def test_a_bound_run_waits_for_another_librarys_writes(either, library):
    package, to_gpu, to_host = library
    bound = either.bind()
    x, outputs = package.from_dlpack(bound.inputs[0]), [package.from_dlpack(each) for each in bound.outputs]
    for seed in range(2):
        x[...] = to_gpu(inputs(seed)[0])
        bound.run()
        assert_right(map(to_host, outputs), inputs(seed)[0])
    del bound
    assert_right(map(to_host, outputs), inputs(1)[0])


def test_a_recording_is_a_chain_of_kernels_and_a_run_one_launch(saved):
    module = korch.load(saved)
    with driver_calls() as binding:
        bound = module.bind()
    assert {name for name in binding if name.startswith("cuGraphAdd")} == {"cuGraphAddKernelNode"}
    with driver_calls() as running:
        bound.run()
    assert set(running) == {"cuGraphLaunch", "cuEventRecord", "cuEventSynchronize"} and running["cuGraphLaunch"] == 1
    with driver_calls() as calling:
        module(*inputs(0))
    assert calling["cuGraphLaunch"] == 1 and not any("Alloc" in name or "CtxSync" in name for name in calling)


@pytest.mark.parametrize("uses_streams", ["true", "false"])
def test_irees_own_tool_runs_the_module(saved, tmp_path, uses_streams):
    command = [Path(_runtime_libs.library_path, "iree-run-module"), f"--module={saved}", "--device=cuda"]
    command += [f"--function={korch.load(saved)._entry}", f"--cuda_use_streams={uses_streams}"]
    for name, array in zip("xn", inputs(0)):
        np.save(tmp_path / name, array)
        command.append(f"--input=@{name}.npy")
    subprocess.run([*command, *(f"--output=@{name}.npy" for name in "abc")], cwd=tmp_path, check=True)
    assert_right([np.load(tmp_path / f"{name}.npy") for name in "abc"], inputs(0)[0])


def test_the_exported_functions_bind_and_run(saved):
    program = korch.load(saved)._program
    commands, x, _, *outputs = program.function(BIND)([])
    hal.copy(program.device, hal.upload(program.device, inputs(0)[0]), x)
    program.function(RUN)([commands])
    assert_right([hal.download(program.device, view, np.dtype("f4")) for view in outputs], inputs(0)[0])


def test_more_commands_abreast_than_iree_allows():
    names = [f"x{number}" for number in range(40)]
    signature = f"({', '.join(f'float[4] {name}' for name in names)}) => (float[160] y)"
    joined, device = load_model(onnx_model(signature, f"y = Concat<axis = 0>({', '.join(names)})")), find_device("cuda")
    describe(joined.module.operation, joined.inputs, joined.outputs, device)
    module = Module(compile_replayed(bytecode(joined.module.operation), device.flags))
    np.testing.assert_array_equal(module(*normal(40, 4)), normal(40, 4).ravel())


def test_measuring_with_weights_in_an_archive(tmp_path):
    module = korch.optimize(dense_layer(), target="cuda", budget=0, cache=tmp_path, max_embedded_bytes=0)
    assert module.plan["korch_note"] is None and module.plan["replay_note"] in (None, "it was slower")
    assert module.plan["measured_us"] > 0 and module.plan["stock_us"] > 0
    module.save(tmp_path / "dense.vmfb")
    x, weights = normal(4, 8), np.random.default_rng(0).standard_normal((8, 16), np.float32)
    np.testing.assert_allclose(korch.load(tmp_path / "dense.vmfb")(x), np.tanh(x @ weights), 1e-4, 1e-4)


def test_each_of_several_shapes_is_replayed(tmp_path, library):
    _, to_gpu, to_host = library
    source = onnx_model("(float[n, 8] x) => (float[n, 8] y)", "y = Tanh(x)")
    module = korch.optimize(source, shapes={"x": [(4, 8), (3, 8)]}, target="cuda", estimate=True, cache=tmp_path)
    assert module.plan["replay_note"] is None
    for x in (normal(3, 8), normal(4, 8)):
        found = module(x), to_host(module(to_gpu(x)))
        device, entry = module._program.device, module._program.function(module._entry)
        from_entry = hal.download(device, *entry([hal.upload(device, x)]), x.dtype)
        np.testing.assert_allclose([*found, from_entry], [np.tanh(x)] * 3, 1e-4, 1e-4)
    with pytest.raises(korch.KorchError, match="no plan for x=5x8"):
        module(to_gpu(normal(5, 8)))


def test_a_kernel_that_breaks_its_context_costs_no_other(tmp_path):
    device = find_device("cuda")
    kernels = [elementwise(lambda x: x, size, "f32") for size in (8, 16)]
    configs = [generators(device.target)["triton"].seeds(kernel)[0] for kernel in kernels]
    trials = [Trial(kernel, Implementation.of("triton", config), 1) for kernel, config in zip(kernels, configs)]
    with Cache(str(tmp_path)) as cache, LocalWorkers(1) as workers:
        oracle = DeviceOracle(device, workers, cache, 0, lambda *_: None)
        build = oracle._build_of(kernels[0], trials[0].implementation)
        code = trial.build_together([build])
        oracle._codes[build] = code.replace(b"\tret;", b"trap;")
        broken, sound = oracle.measure(trials, optional=False)
        assert "CUDA_ERROR" in broken.failure and sound.latency_us > 0
        assert oracle._recall(trials[0]) is None
