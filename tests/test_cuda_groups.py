"""Groups on CUDA: their values in Triton's interpreter, their PTX, and when the estimates ask for them."""

import numpy as np
import pytest

pytest.importorskip("triton")

import cuda_kernels as kernels
from cuda_interpreter import interpret

from korch.passes.codegen.registry import group_generator
from korch.passes.target import Target
from korch.pipeline.check.kernel import find_fault, make_inputs

TARGET = Target("cuda", "sm_90", 132)
GENERATOR = group_generator(TARGET)


@pytest.mark.parametrize(
    "members",
    [
        (kernels.linear, kernels.convolution),
        (kernels.matrix_vector, kernels.linear_then_norm, kernels.attention, kernels.batched),
    ],
)
def test_each_member_is_right_on_its_own_programs(members):
    group = kernels.group(*(member("f16") for member in members))
    smallest = {name: values[0] for name, values in GENERATOR.space(group).items()}
    for config in GENERATOR.seeds(group)[0], smallest:
        inputs = make_inputs(group, np.random.default_rng(0))
        assert find_fault(group, inputs, interpret(group, config, TARGET, inputs)) is None


def test_members_keep_their_fast_paths_and_take_turns_with_shared_memory():
    group = kernels.group(kernels.linear("f16", 128, 768, 768), kernels.convolution("f16", 14, 128, 128))
    config = GENERATOR.seeds(group)[0]
    together = GENERATOR.compile(group, config)
    apart = [GENERATOR.alone.compile(*part) for part in GENERATOR.parts(group, config)]
    assert together.ptx.count(".entry") == 1 and "call" not in together.ptx
    for instruction in "mma", "cp.async.cg":
        assert together.ptx.count(instruction) > max(each.ptx.count(instruction) for each in apart)
    assert together.shared_bytes == max(each.shared_bytes for each in apart)


def test_only_kernels_that_leave_the_device_idle_are_expected_to_gain():
    def gain(member):
        return 2 * GENERATOR.alone.estimate_us(member) / GENERATOR.estimate_us(kernels.group(member, member))

    small, large = kernels.linear("f16", 64, 256, 256), kernels.linear("f16", 8192, 4096, 1024)
    assert GENERATOR.idle_share(small) > 0.5 and gain(small) > 1.5
    assert GENERATOR.idle_share(large) < 0.05 and gain(large) < 1.05
