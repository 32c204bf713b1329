"""The values of generated CUDA kernels, in Triton's interpreter."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("triton")

import cuda_kernels
from cuda_interpreter import interpret
from cuda_kernels import EXAMPLES, FORMS, attention, elementwise

from korch.dialects.evaluate import evaluate
from korch.dialects.scalar import all_of, apply, const, load, within
from korch.dialects.scalar_ops import CASTS, COMBINERS, PREDICATES, SCALAR_OPS
from korch.passes.codegen.cuda.generator import TritonGenerator
from korch.passes.codegen.cuda.nest import nest_of
from korch.passes.codegen.cuda.operations import TRITON_OPS, TRITON_PREDICATES
from korch.passes.target import Target
from korch.pipeline.check.kernel import find_fault, make_inputs

TARGET = Target("cuda", "sm_90", 132)
GENERATOR = TritonGenerator(TARGET)
FLOATS = np.array([0.0, -0.0, 0.5, -0.5, 1.5, -2.5, 3.0, 100.25, np.inf, -np.inf, np.nan], "f4")
INTEGERS = np.array([1, 2, 3, 7, 31, -1, -2, -7, -100, 2**31 - 1, -(2**31) + 1], "i4")


def smallest_tiles(kernel):
    """So that each loop takes several steps, and the grid has several programs."""
    if nest_of(kernel).dots:
        return {"rows": 16, "columns": 16, "depth": 16, "stages": 2, "warps": 4}
    return {"rows": min(2, GENERATOR.space(kernel)["rows"][-1]), "columns": 16, "warps": 1}


def assert_right(kernel, config):
    inputs = make_inputs(kernel, np.random.default_rng(0))
    assert find_fault(kernel, inputs, interpret(kernel, config, TARGET, inputs)) is None


def reference(kernel, inputs):
    arrays = dict(zip(kernel.inputs, inputs))
    for primitive in kernel.primitives:
        arrays[primitive.output] = evaluate(primitive, arrays.__getitem__)
    return arrays[kernel.outputs[-1]]


def assert_same_on_all_pairs(body, values, dtype, count):
    kernel = elementwise(body, *[dtype] * count, shape=(len(values), len(values)))
    inputs = [np.ascontiguousarray(each) for each in np.meshgrid(values, values)][:count]
    (found,) = interpret(kernel, GENERATOR.seeds(kernel)[0], TARGET, inputs)
    np.testing.assert_array_equal(found, reference(kernel, inputs), strict=True)
    return found


@pytest.mark.parametrize("form", FORMS)
def test_the_examples_have_their_forms(form):
    assert {example("f32").form for example in FORMS[form]} == {form}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_first_seed_and_the_smallest_tiles_are_right(example, dtype):
    kernel = example(dtype)
    assert_right(kernel, GENERATOR.seeds(kernel)[0])
    assert_right(kernel, smallest_tiles(kernel))


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_random_configuration_is_right_in_bf16(example):
    kernel, rng = example("bf16"), np.random.default_rng(1)
    config = {name: int(rng.choice(values[-3:])) for name, values in GENERATOR.space(kernel).items()}
    assert_right(kernel, config)


@pytest.mark.parametrize("seed", range(20))
def test_random_layouts_are_right(seed):
    kernel = cuda_kernels.random_layouts(np.random.default_rng(seed))
    assert_right(kernel, GENERATOR.seeds(kernel)[0])


def test_every_scalar_op_has_a_spelling():
    assert TRITON_OPS.keys() == SCALAR_OPS.keys()
    assert all(TRITON_PREDICATES[op].keys() == PREDICATES[op].keys() for op in PREDICATES)


@pytest.mark.parametrize("op", sorted(SCALAR_OPS.keys() - CASTS.keys() - {"select", "fma"}))
def test_scalar_ops_keep_their_meaning_on_awkward_values(op):
    is_integer = op.endswith("i") and op != "ceil"
    values, count = INTEGERS if is_integer else FLOATS, 2 if "y}" in TRITON_OPS[op] else 1
    values = np.abs(values) % 32 if op == "shli" else values
    amount = (lambda x, y: (x, apply("andi", y, const(31, "i32")))) if op.startswith("sh") else (lambda *xs: xs)
    assert_same_on_all_pairs(lambda *xs: apply(op, *amount(*xs)), values, "i32" if is_integer else "f32", count)


@pytest.mark.parametrize(("op", "predicate"), [(op, name) for op in PREDICATES for name in PREDICATES[op]])
def test_comparisons_keep_their_meaning(op, predicate):
    values, dtype = (FLOATS, "f32") if op == "cmpf" else (INTEGERS, "i32")
    assert_same_on_all_pairs(lambda x, y: apply(op, x, y, data=predicate), values, dtype, 2)


@pytest.mark.parametrize(
    ("op", "source", "result"),
    [
        *[(op, "i1", "i32") for op in ("extsi", "extui")],
        *[(op, source, "f32") for op in ("sitofp", "uitofp") for source in ("i1", "i32")],
        *[("trunci", "i32", result) for result in ("i1", "i8")],
        ("bitcast", "i32", "f32"),
        *[(op, "i32", "i64") for op in ("extsi", "extui")],
    ],
)
def test_casts_keep_their_meaning(op, source, result):
    values = INTEGERS > 0 if source == "i1" else INTEGERS
    assert_same_on_all_pairs(lambda x: apply(op, x, dtype=result), values, source, 1)


def test_the_sign_of_zero_survives():
    negated = assert_same_on_all_pairs(lambda x: apply("negf", x), FLOATS, "f32", 1)
    assert list(np.signbit(negated[0, :2])) == [True, False]
    copied = assert_same_on_all_pairs(lambda x: apply("copysign", x, const(-0.0, "f32")), FLOATS, "f32", 1)
    assert np.signbit(copied[0, :-1]).all()


@pytest.mark.parametrize("count", [5, 37])
@pytest.mark.parametrize("combiner", sorted(COMBINERS))
def test_every_combiner_reduces_a_ragged_row(combiner, count):
    build = cuda_kernels.Builder("i32" if combiner.endswith("i") else "f32")
    x = build.input(3, count)
    kernel = build.kernel(build.total((3,), [count], lambda i, r: cuda_kernels.at(x, i, r), combiner))
    assert_right(kernel, smallest_tiles(kernel))


def test_a_loop_stays_inside_the_one_that_only_its_mask_depends_on():
    build = cuda_kernels.Builder()
    x = build.input(2, 3, 44)
    sums = build.total((2, 3), [44], lambda b, i, r: cuda_kernels.at(x, b, i, r))
    peaks = build.total((3,), [3, 2], lambda i, copy, b: cuda_kernels.at(sums, b, i), "maximumf")
    kernel = build.kernel(build.define((2, 3), lambda b, i: apply("subf", load(sums, (b, i)), load(peaks, (i,)))))
    assert_right(kernel, {"rows": 1, "columns": 4, "warps": 1})


def test_a_softmax_is_estimated_whether_its_sum_comes_before_its_contraction_or_after():
    build = cuda_kernels.Builder()
    weights, total = build.exponentials(build.linear(build.input(20, 16), 24))
    mixed = build.linear(weights, 16)
    means = build.total(
        (20,), [16], lambda i, r: apply("divf", cuda_kernels.at(mixed, i, r), cuda_kernels.at(total, i))
    )
    kernel = build.kernel(means)
    assert nest_of(kernel).softmax
    assert_right(kernel, GENERATOR.seeds(kernel)[0])


@pytest.mark.parametrize(("divide_after", "zero_nan"), [(False, False), (True, False), (False, True)])
def test_attention_survives_masked_blocks_and_large_scores(divide_after, zero_nan):
    kernel = attention("f32", mask="input", divide_after=divide_after, zero_nan=zero_nan)
    assert nest_of(kernel).softmax
    rng = np.random.default_rng(0)
    visible = np.ones((19, 45), bool)
    visible[0], visible[1, :32], visible[2, 16:] = False, False, False
    inputs = [visible if each.dtype == "i1" else rng.normal(0, 8, each.shape).astype("f4") for each in kernel.inputs]
    (found,) = interpret(kernel, smallest_tiles(kernel), TARGET, inputs)
    assert np.isnan(found[:, 0]).all() != zero_nan
    np.testing.assert_allclose(found, reference(kernel, inputs), atol=2e-3)


@pytest.mark.parametrize(
    ("mask", "steps"),
    [
        ("none", 4 * 4),
        ("causal", 1 + 2 + 3 + 4),
        (lambda i, j: within(j - i, -99, 2), 2 + 3 + 4 + 4),
        (lambda i, j: within(i - j, 0, 17), 1 + 2 + 2 + 2),
        (lambda i, j: all_of([within(i - j, 20, 99), within(j, 0, 20)]), 0 + 1 + 2 + 2),
    ],
)
def test_attention_skips_the_blocks_of_keys_that_their_position_hides(mask, steps):
    kernel = attention("f32", queries=64, keys=59, mask=mask)
    inputs = make_inputs(kernel, np.random.default_rng(0))
    # Each step of each head takes two exponentials: of its scores, and of the change in their maximum.
    exp = mock.Mock(wraps=SCALAR_OPS["exp"].function)
    with mock.patch.dict(SCALAR_OPS, exp=replace(SCALAR_OPS["exp"], function=exp)):
        (found,) = interpret(kernel, smallest_tiles(kernel), TARGET, inputs)
    assert exp.call_count == 2 * 2 * steps
    np.testing.assert_allclose(found, reference(kernel, inputs), atol=1e-5)
