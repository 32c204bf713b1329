"""The baselines of the ablations cut a graph as their rules say."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from small_models import onnx_model

from korch.passes.candidates import Identify
from korch.passes.codegen.registry import generators
from korch.passes.fission import Fission
from korch.passes.selection.select import Select
from korch.passes.target import Target
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import run_passes
from korch.pipeline.plan import op_name

OURS = generators(Target("cpu"))["vector"]
WEIGHTS = np.random.default_rng(0).standard_normal((32, 32), np.float32)


@pytest.fixture
def baselines(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "scripts")
    import baselines

    return baselines


def plan(baselines, body, identify, results="float[64, 32] y"):
    """The primitives of each kernel."""
    model, decisions = load_model(onnx_model(f"(float[64, 32] x) => ({results})", body, w=WEIGHTS)), []
    select = Select(generator=OURS.name, groups=False, observer=decisions.append)
    run_passes(model.module.operation, [Fission(), baselines.LayOut(), identify, select])
    return [choice.candidate.primitives for choice in decisions[0].plan]


def ops(kernels):
    return [{op_name(origin) for each in kernel for origin in each.origins} for kernel in kernels]


@pytest.mark.parametrize("whole_operators", [True, False])
def test_a_contraction_takes_work_after_it_and_none_before(baselines, whole_operators):
    body = "a = Exp(x) b = MatMul(a, w) c = Tanh(b) y = MatMul(c, w)"
    assert ops(plan(baselines, body, baselines.FuseGreedily(OURS, whole_operators))) == [{"a"}, {"b", "c"}, {"y"}]


class WithoutSoftmaxKernels:
    """A generator that takes one reduction of a softmax at a time."""

    def estimate_us(self, kernel):
        return float("inf") if sum(each.kind == "reduce" for each in kernel.primitives) > 1 else 1.0


def test_only_fission_lets_a_part_of_an_operator_join_another(baselines):
    body = "s = Softmax(x) m = MatMul(x, w) y = Add(s, m)"
    whole, split = (plan(baselines, body, baselines.FuseGreedily(WithoutSoftmaxKernels(), w)) for w in (True, False))
    assert {"m"} in ops(whole)
    assert {"m", "s", "y"} in ops(split)


def test_only_the_full_search_computes_a_primitive_twice(baselines):
    body, results = "a = Neg(x) y = MatMul(a, w) z = ReduceMax<keepdims=0>(a)", "float[64, 32] y, float z"
    for identify, most in (baselines.IdentifyWithoutRecomputation(), 1), (Identify(), 2):
        uses = Counter(each for kernel in plan(baselines, body, identify, results) for each in kernel)
        assert max(uses.values()) == most
