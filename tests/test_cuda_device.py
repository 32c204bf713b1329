"""Finding a CUDA device, and running each kernel form on it."""

import pytest

pytest.importorskip("triton")

from cuda_kernels import EXAMPLES, attention, convolution, linear

from korch.dialects.errors import KorchError
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.pipeline import devices, trial
from korch.pipeline.cuda import discovery
from korch.pipeline.cuda.discovery import PresentGpu, present_gpu
from korch.pipeline.devices import find_device

needs_gpu = pytest.mark.skipif(present_gpu() is None, reason="there is no CUDA device")


@pytest.fixture
def pretend(monkeypatch):
    def set_gpu(gpu):
        for module in (devices, discovery):
            monkeypatch.setattr(module, "present_gpu", lambda: gpu)

    return set_gpu


def test_the_default_is_the_gpu_that_is_here(pretend):
    pretend(PresentGpu("H100 PCIe", "sm_90", 114, 80 << 30))
    device = find_device(precision="f16")
    assert (device.driver, device.target.arch, device.target.processors) == ("cuda", "sm_90", 114)
    assert device.is_present and device == find_device("cuda", "f16") == find_device("cuda:sm_90", "f16")
    assert not find_device("cuda:sm_80").is_present
    assert find_device("cpu").target.backend == "cpu"


def test_with_no_gpu_only_a_named_architecture_is_a_target(pretend):
    pretend(None)
    assert find_device().target.backend == "cpu"
    device = find_device("cuda:sm_90")
    assert (device.is_present, device.target.processors) == (False, 132)
    with pytest.raises(KorchError, match="no CUDA device"):
        find_device("cuda")


@pytest.mark.parametrize("name", ["cuda:sm_50", "cuda:", "cuda:90"])
def test_an_unknown_architecture_is_refused(name):
    with pytest.raises(KorchError, match="choose from sm_80"):
        find_device(name)


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setattr(discovery, "find_spec", lambda name: None)
    with pytest.raises(KorchError, match="needs Triton: pip install 'triton"):
        find_device("cuda:sm_90")


def assert_right_on_the_gpu(kernel, precision="exact", generator="triton", config=None):
    device = find_device("cuda", precision)
    implementation = Implementation.of(generator, config or generators(device.target)[generator].seeds(kernel)[0])
    code = trial.build_together([trial.Build(kernel, implementation, device, 2)])
    assert isinstance(code, bytes), code
    outcome = trial.run(trial.Run(kernel, device, 2, code))
    assert outcome.latency_us is not None, outcome


@needs_gpu
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_each_form_is_right_on_the_gpu(example, dtype):
    assert_right_on_the_gpu(example(dtype))


@needs_gpu
def test_pipelined_tensor_core_kernels_are_right_on_the_gpu():
    assert_right_on_the_gpu(linear("f16", 197, 2304, 768))
    assert_right_on_the_gpu(linear("f32", 197, 768, 768), "tf32")
    assert_right_on_the_gpu(convolution("f16", 56, 64, 64))
    assert_right_on_the_gpu(attention("f16", 8, 1000, 1000, 64, "causal"))


@needs_gpu
@pytest.mark.parametrize("rows", [200, 20_000], ids=["one_tile_each", "many_tiles_each"])
def test_tma_kernels_are_right_on_the_gpu(rows):
    if present_gpu().arch != "sm_90":
        pytest.skip("TMA needs sm_90")
    config = {"rows": 64, "columns": 64, "depth": 64, "stages": 3, "warps": 4, "together": 1, "tma": 1}
    assert_right_on_the_gpu(linear("f16", rows, 136, 200), generator="persistent", config=config)
