"""The values of the PTX of generated CUDA kernels, in the emulator, and the faults that the emulator must find."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("triton")

import cuda_kernels as kernels
from cuda_emulation import emulate, launch
from simulated_gpu.ptx import Fault

from korch.dialects.evaluate import evaluate
from korch.dialects.scalar import apply, const
from korch.dialects.scalar_ops import CASTS, SCALAR_OPS
from korch.dialects.tensor import NUMPY_TYPES
from korch.passes.codegen.cuda.emitter import ENTRY
from korch.passes.codegen.cuda.hardware import GPUS
from korch.passes.codegen.cuda.operations import TRITON_OPS
from korch.passes.codegen.cuda.ptx import compile_ptx, scratch_bytes
from korch.passes.codegen.registry import own_generator
from korch.passes.target import Target
from korch.pipeline.check.kernel import find_fault, make_inputs

PIPELINED = {"rows": 64, "columns": 64, "depth": 64, "stages": 3, "warps": 4}
REAL_SIZES = {
    "linear": (lambda: kernels.linear("f16", 197, 768, 768), "exact"),
    "bf16 linear": (lambda: kernels.linear("bf16", 128, 256, 520), "exact"),
    "tf32 linear": (lambda: kernels.linear("f32", 197, 128, 384), "tf32"),
    "transposed operands": (lambda: kernels.batched("f16", 2, 128, 192, 256), "exact"),
    "convolution": (lambda: kernels.convolution("f16", 28, 64, 64), "exact"),
    "causal attention": (lambda: kernels.attention("f16", 2, 300, 300, 64, "causal"), "exact"),
}
FLOATS = [0.0, -0.0, 0.3, -0.9, 1.5, -2.5, 100.25, 1e-40, 1e6, -3e12, np.inf, -np.inf, np.nan]
INTEGERS = [1, 2, 7, 31, -1, -7, -100, 2**31 - 1, 2**62 + 12345, -(2**55) - 3]


def target_of(arch="sm_90", precision="exact"):
    return Target("cuda", arch, GPUS[arch].processors, precision)


def first_seed(kernel, target):
    return dict(own_generator(target, kernel).seeds(kernel)[0])


def fault_of(kernel, target, config=None):
    inputs = make_inputs(kernel, np.random.default_rng(0))
    outputs = emulate(kernel, config or first_seed(kernel, target), target, inputs)
    return find_fault(kernel, inputs, outputs, target.precision)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", "f16"), ("sm_86", "f32")])
@pytest.mark.parametrize("example", kernels.EXAMPLES)
def test_every_form_is_right(example, arch, dtype):
    assert fault_of(example(dtype), target_of(arch)) is None


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90", "wgmma"), ("sm_80", "mma.sync")])
@pytest.mark.parametrize("name", REAL_SIZES)
def test_pipelined_kernels_on_tensor_cores_are_right(name, arch, instruction):
    make, precision = REAL_SIZES[name]
    kernel, target = make(), target_of(arch, precision)
    ptx = own_generator(target, kernel).compile(kernel, PIPELINED).ptx
    assert instruction in ptx and "cp.async" in ptx
    assert fault_of(kernel, target, PIPELINED) is None


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
def test_groups_are_right(arch):
    members = [kernels.linear("f16", 128, 256, 256), kernels.convolution("f16", 14, 64, 64)]
    members += [kernels.attention("f16"), kernels.matrix_vector("f16")]
    assert fault_of(kernels.group(*members), target_of(arch)) is None


@pytest.mark.parametrize("seed", range(10))
def test_random_layouts_are_right(seed):
    assert fault_of(kernels.random_layouts(np.random.default_rng(seed)), target_of()) is None


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("op", sorted(SCALAR_OPS.keys() - CASTS.keys() - {"select", "fma"}))
def test_scalar_ops_and_libdevice_keep_their_meaning_on_awkward_values(op, bits):
    values, dtype = (INTEGERS, f"i{bits}") if op.endswith("i") else (FLOATS, f"f{bits}")
    values, count = np.array(values).astype(NUMPY_TYPES[dtype]), 2 if "y}" in TRITON_OPS[op] else 1

    def body(x, *others):
        return apply(op, x, *(apply("andi", y, const(31, dtype)) if op.startswith("sh") else y for y in others))

    kernel = kernels.elementwise(body, *[dtype] * count, shape=(len(values), len(values)))
    inputs = [np.ascontiguousarray(each) for each in np.meshgrid(values, values)][:count]
    (found,) = emulate(kernel, first_seed(kernel, target_of()), target_of(), inputs)
    expected = evaluate(kernel.primitives[-1], dict(zip(kernel.inputs, inputs)).__getitem__)
    if op.endswith("i"):
        np.testing.assert_array_equal(found, expected)
    else:
        limits = np.finfo(values.dtype)
        np.testing.assert_allclose(found, expected, rtol=8 * limits.eps, atol=2 * limits.smallest_subnormal)


def test_tensor_cores_truncate_tf32_operands():
    build, target = kernels.Builder(), target_of(precision="tf32")
    x, y = build.input(64, 64), build.input(64, 64)
    kernel = build.kernel(
        build.total((64, 64), [64], lambda i, j, r: kernels.mul(kernels.at(x, i, r), kernels.at(y, j, r)))
    )
    inputs = [np.full((64, 64), 1 + 2**-10 + 2**-11 + 2**-12, "f4"), np.eye(64, dtype="f4")]
    (found,) = emulate(kernel, PIPELINED, target, inputs)
    assert (found == 1 + 2**-10).all()


def fault_after(damage):
    """What is wrong with a matmul whose compiled form has been damaged."""
    kernel, target = kernels.linear("f16", 100, 64, 256), target_of()
    generator = own_generator(target, kernel)
    damaged = damage(generator.compile(kernel, PIPELINED))
    with mock.patch.object(type(generator), "compile", return_value=damaged):
        try:
            return fault_of(kernel, target, PIPELINED)
        except Fault as fault:
            return str(fault)


def edit(pattern, replacement):
    def damage(compiled):
        ptx, count = re.subn(pattern, replacement, compiled.ptx)
        assert count
        return replace(compiled, ptx=ptx)

    return damage


DAMAGES = {
    "too little shared memory": (lambda each: replace(each, shared_bytes=each.shared_bytes - 16), "of shared memory"),
    "the wrong block": (lambda each: replace(each, threads=2 * each.threads), "reqntid"),
    "no wait for copies": (edit(r"cp\.async\.wait_group\s+[1-9]\d*;", ""), "is nan"),
    "no wait for the last product": (edit(r"wgmma\.wait_group\.sync\.aligned 0;", ""), "is nan"),
    "operands overwritten in flight": (edit(r"(wgmma\.wait_group\.sync\.aligned) 1;", r"\1 2;"), "is nan"),
    "an unmasked store": (edit(r"@%p\d+ st\.global", "st.global"), "outside every allocation"),
    "a misaligned vector": (edit(r"(st\.global\.v4\.b32 \[ %rd\d+) \+ 0", r"\1 + 4"), "misaligned"),
    "a barrier that some skip": (
        edit(r"ret;", "setp.eq.u32 %p1, %tid.x, 0; @%p1 bra L; bar.sync 0; L: bar.sync 1;"),
        "part of a block",
    ),
    "programs that write the same place": (
        edit(r"ret;", "st.global.b32 [korch_kernel_param_3], %ctaid.x;"),
        "different values",
    ),
    "an unknown instruction": (edit(r"ret;", "ret; brev.b32 %r1, %r1;"), "unknown instruction brev.b32"),
    "an unknown modifier": (edit(r"add\.s32", "add.sat.s32"), "unknown instruction add.sat.s32"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damaged_code_is_found_out(name):
    damage, complaint = DAMAGES[name]
    assert complaint in str(fault_after(damage))


def copy_box(width=32, stride=40, skipped=0, column=8, damage=lambda compiled: compiled):
    """A box that overhangs a matrix, loaded by TMA, and then stored by TMA so that it overhangs a larger one."""
    source = f"""
@jit
def {ENTRY}(x, y):
    box = tl.make_tensor_descriptor(x + {skipped}, [10, 24], [{stride}, 1], [16, {width}]).load([-2, {column}])
    tl.make_tensor_descriptor(y, [20, 40], [40, 1], [16, {width}]).store([6, 16], box + 1)
"""
    compiled = damage(compile_ptx(source, ("f16", "f16"), 90, 4, 1, has_scratch=True))
    x = np.arange(400, dtype="f2").reshape(10, 40)
    arrays = [x, np.zeros((20, 40), "f2"), np.zeros(scratch_bytes(1), "u1")]
    expected = np.zeros((20, 40), "f2")
    expected[6:, 16 : 16 + width] = 1
    expected[8:18, 16 : 16 + min(width, 16)] += x[:, 8:24][:, :width]
    return np.array_equal(launch(compiled.ptx, 1, compiled.threads, compiled.shared_bytes, arrays)[1], expected)


@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_tma_fills_and_clips_boxes_under_each_swizzle(width):
    assert copy_box(width)


def test_tma_stores_nothing_without_its_wait():
    assert not copy_box(damage=edit(r"cp\.async\.bulk\.wait_group[^;]*;", ""))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"stride": 36}, "not multiples of 16"),
        ({"skipped": 4}, "address of a tensor map"),
        ({"column": 4}, "starts at element 4"),
        ({"stride": 48}, "outside every allocation"),
        ({"damage": edit(r"mbarrier\.try_wait[^;]*;[^;]*;", "")}, "load in flight"),
        ({"damage": edit(r"(expect_tx[^;]*), \d+;", r"\1, 2048;")}, "expects 2048 bytes"),
    ],
)
def test_tma_refuses_what_the_hardware_would(change, complaint):
    with pytest.raises(Fault, match=complaint):
        copy_box(**change)
