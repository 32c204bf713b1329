"""Kernels that go by lines, by channels or by Winograd's tiles, checked as a trial checks them."""

import numpy as np
import pytest
from onnx_cases import make_model
from rewritten_models import Rewritten, normal

from korch.dialects.errors import Unsupported
from korch.passes.candidates.growth import CandidateGrower
from korch.passes.codegen.cpu.schedule import schedule
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.pipeline import trial
from korch.pipeline.devices import find_device

SAME = "pads=[1, 1, 1, 1]"
WEIGHTS = {
    "deep3": normal(20, 1, 3, 3),
    "deep5": normal(20, 1, 5, 5),
    "point": normal(20, 20, 1, 1),
    "full": normal(18, 20, 3, 3),
    "grouped": normal(32, 10, 3, 3),
    "pads": np.array([0, 0, 2, 2, 0, 0, 2, 2]),
}
# The nodes, the image's size, and what the schedule of the kernel that holds them all must show.
CASES = {
    "depthwise": (f"y = Conv<group=20, {SAME}>(x, deep3)", (5, 29), "goes_by_lines"),
    "strided": ("y = Conv<group=20, pads=[1, 2, 2, 1], strides=[2, 2]>(x, deep5)", (9, 37), "goes_by_lines"),
    "dilated": ("y = Conv<group=20, pads=[4, 4, 4, 4], dilations=[2, 2]>(x, deep5)", (6, 27), "goes_by_lines"),
    "all edge": ("y = Conv<group=20, pads=[2, 2, 2, 2]>(x, deep5)", (3, 3), "goes_by_lines"),
    "only pad": ("y = Conv<group=20, pads=[4, 1, 4, 1]>(x, deep3)", (3, 19), "goes_by_lines"),
    "mirror": ('p = Pad<mode="reflect">(x, pads)\ny = Conv<group=20>(p, deep5)', (5, 21), "goes_by_lines"),
    "pool": (f"y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], {SAME}>(x)", (8, 35), "goes_by_lines"),
    "grouped": (f"y = Conv<group=2, strides=[2, 2], {SAME}>(x, grouped)", (7, 40), "goes_by_lines"),
    "then pointwise": (f"d = Conv<group=20, {SAME}>(x, deep3)\ny = Conv(d, point)", (5, 23), "goes_by_lines"),
    "after pointwise": (f"p = Conv(x, point)\ny = Conv<group=20, {SAME}>(p, deep3)", (7, 13), "goes_by_channels"),
    "winograd": (f"y = Conv<{SAME}>(x, full)", (10, 14), "scratch"),
    "strided winograd": (f"y = Conv<{SAME}, strides=[2, 2]>(x, full)", (12, 19), "scratch"),
}


def largest_kernel(nodes, size, trait, generator):
    model = make_model(nodes, {"x": (2, 20, *size)}, constants=WEIGHTS)
    graph = Rewritten(model, generator.target).graph
    kernels = [candidate.placement.kernel for candidate in CandidateGrower(graph, 10)]

    def fits(kernel):
        try:
            return getattr(schedule(kernel, generator.target.vector_bytes // 4), trait) and generator.seeds(kernel)
        except Unsupported:
            return False

    return max(filter(fits, kernels), key=lambda kernel: (len(kernel.stages), len(kernel.primitives)))


@pytest.fixture(scope="module")
def compiled():
    device = find_device("cpu", threads=2)
    generator, builds = generators(device.target)["vector"], {}
    for name, (nodes, size, trait) in CASES.items():
        # Images come channels first, and a contraction ahead of the case turns them.
        kernel = largest_kernel(f"turned = Conv(x, point)\n{nodes.replace('(x', '(turned')}", size, trait, generator)
        seed = generator.seeds(kernel)[0]
        configs = seed, {**seed, "row_blocks": 3}
        builds[name] = [trial.Build(kernel, Implementation.of("vector", each), device, 1) for each in configs]
    return builds, trial.build_together(list(dict.fromkeys(build for each in builds.values() for build in each)))


@pytest.mark.parametrize("name", CASES)
def test_a_window_is_right_at_every_edge(compiled, name):
    builds, code = compiled
    for build in builds[name]:
        assert trial.run(trial.Run(build.kernel, build.device, 1, code, entries=(build.entry,))).failure is None
