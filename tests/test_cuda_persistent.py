"""Persistent tiles and TMA loads: their values in the emulator, and their PTX at real sizes."""

import numpy as np
import pytest

pytest.importorskip("triton")

import cuda_kernels as kernels
from cuda_emulation import emulate
from test_cuda_ptx import spilled_bytes

from korch.dialects.errors import Unsupported
from korch.passes.codegen.cuda.generator import TritonGenerator
from korch.passes.codegen.cuda.persistent import PersistentGenerator
from korch.passes.target import Target
from korch.pipeline.check.kernel import find_fault, make_inputs

SMALL_GPU, H100 = Target("cuda", "sm_90", 2, "tf32"), Target("cuda", "sm_90", 132, "f16")
CONFIG = {"rows": 64, "columns": 64, "depth": 64, "stages": 3, "warps": 4, "together": 1}


def scaled_then_linear():
    build = kernels.Builder("f16")
    x, scales = build.input(74, 192), build.input(74, dtype="f32")
    scaled = build.define(x.shape, lambda i, j: kernels.mul(kernels.at(x, i, j), kernels.at(scales, i)))
    return build.kernel(build.linear(scaled, 128))


# Each with how many of its operands are boxes of a matrix.
EXAMPLES = {
    "ragged": (lambda: kernels.linear("f16", 200, 136, 200), 2),
    "tf32": (lambda: kernels.linear("f32", 130, 70, 68), 2),
    "rows that are not aligned": (lambda: kernels.linear("bf16", 130, 70, 68), 0),
    "convolution": (lambda: kernels.convolution("f16", 14, 64, 64), 1),
    "gate": (lambda: kernels.gated("f16", 100, 128, 128), 2),
    "statistics of channels": (lambda: kernels.block_statistics("f16", 3, 60, 64, 128), 2),
    "statistics of tiles": (lambda: kernels.tile_statistics("f16", 100, 3, 64, 128), 2),
    "computed operand": (lambda: kernels.norm_then_linear("f16", 130, 128, 128), 1),
    "computed on each load": (scaled_then_linear, 1),
    "transposed operands": (lambda: kernels.batched("f16", 3, 64, 64, 72), 0),
}


@pytest.mark.parametrize(("name", "tma"), [("ragged", 0), *((name, 1) for name in EXAMPLES)])
def test_programs_that_take_several_tiles_are_right(name, tma):
    make, boxes = EXAMPLES[name]
    kernel, generator, config = make(), PersistentGenerator(SMALL_GPU), CONFIG | {"tma": tma}
    assert generator.tiling(kernel, config).tiles > generator.programs(kernel, config) == 2
    assert generator.source(kernel, config).count("make_tensor_descriptor") == boxes * tma
    inputs = make_inputs(kernel, np.random.default_rng(0))
    assert find_fault(kernel, inputs, emulate(kernel, config, SMALL_GPU, inputs, generator), "tf32") is None


def test_a_large_matmul_loads_only_by_tma_and_does_not_spill(tmp_path):
    kernel, generator = kernels.linear("f16", 8192, 3072, 768), PersistentGenerator(H100)
    config = generator.seeds(kernel)[0]
    ptx = generator.compile(kernel, config).ptx
    assert generator.programs(kernel, config) in (132, 264)
    assert "cp.async.bulk.tensor" in ptx and "wgmma" in ptx and "cp.async.cg" not in ptx
    assert "flatten=True" in generator.source(kernel, config)
    assert spilled_bytes(ptx, "sm_90a", tmp_path) == 0


def test_older_architectures_get_no_tma():
    kernel, generator = kernels.linear("f16", 8192, 3072, 768), PersistentGenerator(Target("cuda", "sm_80", 108))
    assert [each["tma"] for each in generator.seeds(kernel)] == [0] * 3 and generator.space(kernel)["tma"] == [0]


def test_only_large_matmuls_are_offered_and_only_a_measurement_picks_them():
    large, generator = kernels.linear("f16", 8192, 3072, 768), PersistentGenerator(H100)
    assert generator.estimate_us(large) > TritonGenerator(H100).estimate_us(large)
    for kernel in (kernels.linear("f16", 128, 768, 768), kernels.attention("f16", 8, 2048, 2048, 64)):
        with pytest.raises(Unsupported):
            generator.estimate_us(kernel)
