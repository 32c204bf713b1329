"""Replay and bindings. The HAL is the same for every device, so these run on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from rewritten_models import Rewritten, normal
from small_models import dense_layer, onnx_model, stock_vmfb

import korch
from korch.dialects.errors import Unsupported
from korch.passes.candidates import Identify, read_candidates
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.pipeline import hal, trial
from korch.pipeline.binding import BIND
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest, Source
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.replay import compile_replayed
from korch.pipeline.runtime import Module, describe
from korch.pipeline.shipping import optimize_model
from korch.pipeline.tuner import Settings, open_tuner

W = normal(16, 16, scale=0.3)


def model():
    """It has an intermediate, two outputs in one allocation, an output that is an input, and an unused input."""
    body = "h = MatMul(x, w) t = Transpose(h) a = MatMul(h, t) b = Softmax<axis = 0>(h) c = Identity(x)"
    return onnx_model("(float[8, 16] x, int64[2] n) => (float[8, 8] a, float[8, 16] b, float[8, 16] c)", body, w=W)


def inputs(seed):
    return normal(8, 16, seed=seed), np.int64([1, 2])


def assert_right(outputs, x):
    h = x @ W
    for found, wanted in zip(outputs, (h @ h.T, np.exp(h) / np.exp(h).sum(0), x), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-4)


def replaying_cpu():
    return replace(find_device("cpu"), replays=True)


def optimized(source, cache, **settings):
    with open_tuner(replaying_cpu(), Settings(cache=str(cache), **settings)) as tuner:
        return optimize_model(load_model(source), tuner)


def is_replayed(module):
    module.open()
    return BIND in module._program.exports


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def replayed(cache):
    module = optimized(model(), cache, estimate=True)
    assert module.plan["replay_note"] is None and is_replayed(module)
    return module


@pytest.fixture(scope="module", params=["replayed", "plain"])
def either(request, replayed):
    return replayed if request.param == "replayed" else Module(stock_vmfb(model()))


def test_each_plain_call_gives_fresh_outputs(replayed):
    results = [replayed(*inputs(seed)) for seed in range(3)]
    for seed, outputs in enumerate(results):
        assert_right(outputs, inputs(seed)[0])


def test_the_exported_entry_gives_fresh_buffers_and_checks_shapes(replayed):
    replayed.open()
    device, entry = replayed._program.device, replayed._program.function(replayed._entry)
    results = [entry([hal.upload(device, array) for array in inputs(seed)]) for seed in range(2)]
    assert_right([hal.download(device, view, np.float32) for view in results[0]], inputs(0)[0])
    with pytest.raises(ValueError, match="shape"):
        entry([hal.upload(device, array) for array in (normal(4, 16), np.int64([1, 2]))])


def test_calls_from_two_threads_do_not_mix(replayed):
    with ThreadPoolExecutor(2) as threads:
        for seed, outputs in enumerate(threads.map(lambda seed: replayed(*inputs(seed)), range(60))):
            assert_right(outputs, inputs(seed)[0])


def test_bindings_keep_their_buffers_to_themselves(either):
    bindings = [either.bind(), either.bind()]
    for first_seed in (0, 2):
        for seed, bound in enumerate(bindings, first_seed):
            bound.inputs[0].write(inputs(seed)[0])
        for bound in bindings:
            bound.run()
        either(*inputs(9))
        for seed, bound in enumerate(bindings, first_seed):
            assert_right([each.read() for each in bound.outputs], inputs(seed)[0])


def test_pytorch_sees_the_resident_buffers(either):
    torch = pytest.importorskip("torch")
    bound = either.bind()
    x, outputs = torch.from_dlpack(bound.inputs[0]), [torch.from_dlpack(each) for each in bound.outputs]
    for seed in range(2):
        x.copy_(torch.from_numpy(inputs(seed)[0]))
        bound.run()
        assert_right(outputs, inputs(seed)[0])
    del bound
    assert_right(outputs, inputs(1)[0])


def test_a_call_on_tensors_gives_fresh_tensors(replayed):
    torch = pytest.importorskip("torch")
    bound, n = replayed.bind(), np.int64([1, 2])
    strided = torch.from_numpy(normal(16, 8)).T
    first = bound.run_on([strided, n], torch)
    bound.run_on([torch.zeros(8, 16), n], torch)
    assert all(isinstance(each, torch.Tensor) for each in first)
    assert_right(first, strided.numpy())
    for wrong in (torch.zeros(16), torch.zeros(8, 16, dtype=torch.int32)):
        with pytest.raises(korch.KorchError, match="input 'x' is torch"):
            bound.run_on([wrong, n], torch)


def test_a_module_with_a_dynamic_shape_is_neither_replayed_nor_bound(tmp_path):
    path = tmp_path / "open.mlir"
    path.write_text("""func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
      %y = arith.addf %x, %x : tensor<?xf32>
      return %y : tensor<?xf32> }""")
    model, device = load_model(path), find_device("cpu")
    describe(model.module.operation, model.inputs, model.outputs, device)
    with pytest.raises(Unsupported, match="dynamic shape"):
        compile_replayed(bytecode(model.module.operation), device.flags)
    with pytest.raises(korch.KorchError, match="dynamic shape"):
        Module(stock_vmfb(path)).bind()


def test_a_replayed_module_that_is_wrong_does_not_ship(cache, replayed, monkeypatch):
    right_outputs = Contest.outputs

    def outputs(contest, vmfb, *rest):
        found = right_outputs(contest, vmfb, *rest)
        return [each + 1 for each in found] if BIND.encode() in vmfb.path.read_bytes() else found

    monkeypatch.setattr(Contest, "outputs", outputs)
    module = optimized(model(), cache, estimate=True)
    assert module.plan["shipped"] == "korch" and "output 'a'" in module.plan["replay_note"]
    assert not is_replayed(module)


def test_a_replayed_module_that_is_slower_is_dropped(cache, replayed, monkeypatch):
    with open_tuner(replaying_cpu(), Settings(cache=str(cache))) as tuner:
        contest = Contest(tuner.device, tuner.workers, tuner.cache, inputs(0))
        source = Source(replayed.source)
        arguments = source, contest.compile(source), lambda _: None, True
        assert contest.times_us({"plain": arguments[1]})["plain"] > 0
        monkeypatch.setattr(Contest, "times_us", lambda *_: {"replayed": 2, "unreplayed": 1})
        assert contest.replay(*arguments) == "it was slower"


def test_a_replayed_module_is_the_same_from_any_files(replayed):
    source, flags = Source(replayed.source).bytecode(), replaying_cpu().flags
    code = compile_replayed(source.path, flags)
    assert b"/proc/" not in code and code == compile_replayed(bytecode(replayed.source), flags)


def test_a_kernel_is_checked_and_timed_as_a_recording_with_cold_weights(monkeypatch):
    device = replaying_cpu()
    source = onnx_model("(float[2, 256] x) => (float[2, 256] y)", "y = MatMul(x, w)", w=normal(256, 256))
    rewritten = Rewritten(source, device.target)
    Identify()(rewritten.module.operation)
    kernel = read_candidates(rewritten.graph)[0].placement.kernel
    generator = next(iter(generators(device.target).values()))
    code = trial.build_together(
        [trial.Build(kernel, Implementation.of(generator.name, generator.seeds(kernel)[0]), device, 4)]
    )
    job = trial.Run(kernel, device, 4, code, rival=(code, 10.0))
    assert trial.rehearse(job) and trial.run(job).latency_us > 0
    monkeypatch.setattr(trial, "find_fault", lambda *_: "it is off")
    assert not trial.rehearse(job) and trial.run(job).failure == "wrong result: it is off"


def test_a_cuda_module_is_replayed(tmp_path):
    pytest.importorskip("triton")
    module = korch.optimize(dense_layer(), target="cuda:sm_90", estimate=True, cache=tmp_path)
    assert module.plan["replay_note"] is None and BIND in module._module.function_names
