"""Properties of the PTX of generated CUDA kernels, at real sizes, and of their estimates."""

import re
import subprocess
from functools import partial, reduce
from pathlib import Path

import pytest

pytest.importorskip("triton")

import cuda_kernels as kernels
import triton
from cuda_kernels import Builder, at, elementwise

from korch.dialects.errors import Unsupported
from korch.dialects.scalar import apply
from korch.dialects.scalar_ops import CASTS, SCALAR_OPS
from korch.passes.codegen.cuda.generator import TritonGenerator
from korch.passes.codegen.cuda.hardware import GPUS
from korch.passes.codegen.cuda.operations import TRITON_OPS
from korch.passes.codegen.generator import Implementation
from korch.passes.target import Target
from korch.pipeline import trial
from korch.pipeline.devices import find_device

PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
WGMMA = ["wgmma.mma_async", "cp.async.cg", "st.global.v4"]
VECTORS = ["ld.global.v4", "st.global.v4"]
FAST_PATHS = {
    "matmul": (lambda: kernels.linear("f16", 128, 2304, 768), WGMMA),
    "bf16 matmul": (lambda: kernels.linear("bf16", 1576, 768, 768), WGMMA),
    "padded convolution": (lambda: kernels.convolution("f16", 56, 64, 64), WGMMA),
    "reflected convolution": (lambda: kernels.convolution("f16", 56, 128, 128, fill=None), WGMMA),
    "eight channels": (lambda: kernels.convolution("f16", 112, 8, 64), WGMMA),
    "block statistics": (lambda: kernels.block_statistics("f16", 196, 64, 128, 256), WGMMA),
    "tile statistics": (lambda: kernels.tile_statistics("f16", 1576, 12, 64, 768), WGMMA),
    "gate": (lambda: kernels.gated("f16", 128, 1536, 576), WGMMA),
    "attention": (lambda: kernels.attention("f16", 8, 2048, 2000, 64, "causal"), WGMMA),
    "norm": (lambda: kernels.norm("f16", 128, 768), VECTORS),
    "depthwise": (lambda: kernels.depthwise("f16", 128, 128, 3), VECTORS),
    "concat": (lambda: kernels.concat("f16", 4096, 256, 768), VECTORS),
    "gather": (lambda: kernels.gather("f32", 128, 768), VECTORS),
}


def generator(arch="sm_90", precision="exact"):
    return TritonGenerator(Target("cuda", arch, GPUS[arch].processors, precision))


def ptx_of(kernel, precision="exact"):
    chosen = generator(precision=precision)
    return chosen.compile(kernel, chosen.seeds(kernel)[0]).ptx


def spilled_bytes(ptx, arch, folder):
    (folder / "kernel.ptx").write_text(ptx)
    command = [PTXAS, "-v", f"--gpu-name={arch}", folder / "kernel.ptx", "-o", folder / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize("name", FAST_PATHS)
def test_kernels_take_the_fast_paths_and_assemble_with_no_spills(name, tmp_path):
    make, instructions = FAST_PATHS[name]
    ptx = ptx_of(make())
    assert [each for each in instructions if each not in ptx] == []
    assert not re.search(r"\b(atom|red)\.", ptx)
    assert spilled_bytes(ptx, "sm_90a", tmp_path) == 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
def test_older_architectures_keep_to_their_shared_memory(arch, tmp_path):
    kernel, chosen = kernels.linear("f16", 128, 3072, 768), generator(arch)
    compiled = chosen.compile(kernel, chosen.seeds(kernel)[0])
    assert 0 < compiled.shared_bytes <= GPUS[arch].shared_bytes
    assert "mma.sync" in compiled.ptx and "wgmma" not in compiled.ptx
    assert spilled_bytes(compiled.ptx, arch, tmp_path) == 0


def test_too_much_shared_memory_is_invalid_and_never_compiled_in():
    kernel, config = kernels.linear("f16", 128, 128, 1024), {"rows": 64, "columns": 64, "depth": 128, "warps": 4}
    deep = config | {"stages": 6}
    assert generator().is_valid(kernel, deep) and not generator("sm_86").is_valid(kernel, deep)
    assert generator("sm_86").compile(kernel, deep).shared_bytes <= GPUS["sm_86"].shared_bytes


def test_f32_products_are_exact_unless_tf32_is_asked_for():
    kernel = kernels.linear("f32", 64, 64, 32)
    exact = ptx_of(kernel)
    assert "fma.rn.f32" in exact and "mma" not in exact
    assert "tf32" in ptx_of(kernel, "tf32")


def test_loose_defaults_are_pinned():
    def body(x, y):
        ratio = apply("divf", apply("addf", apply("mulf", x, y), y), apply("sqrt", x))
        return apply("maximumf", ratio, apply("rsqrt", y))

    ptx = ptx_of(elementwise(body, "f32", "f32"))
    assert all(each in ptx for each in ("mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32", "max.NaN.f32"))
    assert not re.search(r"fma|approx|ftz|div\.full", ptx)


@pytest.mark.parametrize("dtype", ["f32", "f64", "i8", "i64"])
def test_every_scalar_op_compiles(dtype):
    def body(x, y):
        for op in sorted(SCALAR_OPS.keys() - CASTS.keys() - {"select", "fma"}):
            if op.endswith("i") == dtype.startswith("i"):
                x = apply(op, x, y) if "y}" in TRITON_OPS[op] else apply(op, x)
        return x

    assert "st.global" in ptx_of(elementwise(body, dtype, dtype, shape=(32,)))


def test_offsets_are_wide_only_where_they_must_be():
    small, large = kernels.transpose("f16", 64, 64), kernels.transpose("f16", 1 << 15, 1 << 15)
    sources = [generator().source(each, generator().seeds(each)[0]) for each in (small, large)]
    assert ["tl.int64" in source for source in sources] == [False, True]
    assert "st.global" in ptx_of(large)


def test_a_padded_convolution_has_no_clamps_and_divides_only_scalars_in_its_loop():
    kernel = kernels.convolution("f16", 56, 64, 64)
    config = {"rows": 64, "columns": 64, "depth": 64, "stages": 3, "warps": 4}
    source = generator().source(kernel, config)
    loop = [line for line in source.splitlines() if line.startswith(" " * 8)]
    step = loop[0].split()[0]
    assert all(f"= {step} " in line for line in loop if re.search("//|%", line))
    assert not any(re.search(r"imum|where", line) for line in loop)


def test_a_gate_shares_its_loop_and_its_operand():
    config = {"rows": 64, "columns": 32, "depth": 64, "stages": 3, "warps": 4}
    lines = generator().source(kernels.gated("f16", 128, 256, 256), config).splitlines()
    loop = "\n".join(line for line in lines if line.startswith(" " * 8))
    assert (sum(" for " in line for line in lines), loop.count("tl.dot"), loop.count("tl.load")) == (1, 2, 3)


def test_a_kernel_has_no_more_buffers_than_the_driver_binds():
    def total(count):
        return elementwise(lambda *xs: reduce(partial(apply, "addf"), xs), *["f32"] * count)

    assert generator().estimate_us(total(15)) > 0
    with pytest.raises(Unsupported, match="at most 16 buffers"):
        generator().estimate_us(total(16))


def test_iree_takes_the_executable_with_only_its_buffers_as_parameters():
    kernel, device = kernels.two_outputs("f16"), find_device("cuda:sm_90")
    implementation = Implementation.of("triton", generator().seeds(kernel)[0])
    code = trial.build_together([trial.Build(kernel, implementation, device, 1)])
    assert isinstance(code, bytes), code
    assert b".target sm_90a" in code and b".file" not in code
    assert len(re.findall(rb"\.param \.u64", code)) == len(kernel.inputs) + len(kernel.outputs)


def test_a_product_that_is_read_twice_must_fit_in_a_tile():
    with pytest.raises(Unsupported, match="does not fit in one tile"):
        generator().estimate_us(kernels.linear_then_norm("f16", 128, 4096, 64))


def test_the_estimate_fuses_a_norm_only_where_rows_are_plenty():
    def gain(m, n, k):
        apart = [kernels.linear("f16", m, n, k), kernels.norm("f16", m, n)]
        return sum(map(generator().estimate_us, apart)) - generator().estimate_us(
            kernels.linear_then_norm("f16", m, n, k)
        )

    assert gain(16384, 32, 128) > 0 > gain(128, 768, 3072)


def test_the_estimate_knows_that_one_program_is_slow():
    def total(rows, count):
        build = Builder()
        x = build.input(rows, count)
        return build.kernel(build.total((rows,), [count], lambda i, r: at(x, i, r)))

    assert generator().estimate_us(total(1, 1 << 22)) > 10 * generator().estimate_us(total(1024, 1 << 12))
