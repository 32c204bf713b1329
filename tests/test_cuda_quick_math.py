"""The approximations that a narrow result allows, and where they must not be used."""

import numpy as np
import pytest

pytest.importorskip("triton")

from cuda_emulation import emulate
from cuda_kernels import elementwise, number

from korch.dialects.evaluate import evaluate
from korch.dialects.scalar import apply, convert
from korch.passes.codegen.cuda.generator import TritonGenerator
from korch.passes.target import Target

TARGET = Target("cuda", "sm_90", 132, "bf16")
GENERATOR = TritonGenerator(TARGET)
VALUES = np.float32([*np.linspace(-12, 12, 4001), 0.0, -0.0, 1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan])
SMOOTH = {
    "erf": lambda x: apply("addf", apply("erf", apply("divf", x, number(2**0.5))), number(1)),
    "tanh": lambda x: apply("addf", number(1), apply("tanh", x)),
    "silu": lambda x: apply("divf", x, apply("addf", apply("exp", apply("negf", x)), number(1))),
    "root": lambda x: apply("mulf", apply("sqrt", x), apply("rsqrt", apply("addf", x, number(20)))),
}


def run(body, values):
    """The PTX, what it gives, and what it should give."""
    kernel = elementwise(body, "f32", shape=values.shape)
    config = GENERATOR.seeds(kernel)[0]
    (found,) = emulate(kernel, config, TARGET, [values])
    wanted = evaluate(kernel.primitives[0], lambda _: values)
    return GENERATOR.compile(kernel, config).ptx, found.astype("f4"), wanted.astype("f4")


@pytest.mark.parametrize("name", SMOOTH)
def test_a_narrow_result_is_quick_and_within_a_rounding(name):
    ptx, found, wanted = run(lambda x: convert(SMOOTH[name](x), "bf16"), VALUES)
    assert "div.rn" not in ptx and "sqrt.rn" not in ptx and "approx" in ptx
    np.testing.assert_allclose(found, wanted, rtol=2**-7, atol=2e-7)
    assert np.mean(found[wanted > 0.01] == wanted[wanted > 0.01]) > 0.99


def test_a_quotient_is_exact_where_it_is_stored_wide_or_rounded_to_a_whole_number():
    multiples = np.arange(256, dtype="f4") * 41  # Many of these fall short when multiplied by 1 / 41.

    def quotient(x):
        return apply("divf", x, number(41))

    for body in (quotient, lambda x: convert(apply("floor", quotient(x)), "bf16")):
        np.testing.assert_array_equal(run(body, multiples)[1], np.arange(256))


def test_scores_cancel_against_their_own_maximum():
    def weight(x, peak):
        return convert(apply("exp", apply("subf", apply("divf", x, number(41)), peak)), "bf16")

    scores = np.linspace(-3e38, -1e30, 256, dtype="f4")
    kernel = elementwise(weight, "f32", "f32", shape=scores.shape)
    (found,) = emulate(kernel, GENERATOR.seeds(kernel)[0], TARGET, [scores, scores / np.float32(41)])
    np.testing.assert_array_equal(found.astype("f4"), 1)
