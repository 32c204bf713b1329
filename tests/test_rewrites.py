"""Each rewrite keeps the meaning, on inputs that are chosen to break it."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_cases import make_model

from korch.dialects.evaluate import evaluate
from korch.dialects.graph import tensor_blocks
from korch.dialects.reader import read_graph
from korch.passes.fission import Fission
from korch.passes.rewrite import Rewrite
from korch.pipeline.check.meaning import Interpreter, interpret
from korch.pipeline.frontends import load_model

RNG = np.random.default_rng(0)
EPS = np.finfo(np.float32).eps
BOUND = 4  # Times eps * sum|terms|, where the terms are those of the model as it was written.


def weights(*shape):
    """Of very different sizes, and with a sum of nearly 0 along the last axis."""
    array = RNG.standard_normal(shape) * 10 ** RNG.uniform(-1, 1, shape)
    return np.float32(array - array.mean(-1, keepdims=True) * (shape[-1] > 1))


def doubled(mode):
    return f'big = Resize<mode="{mode}">(x, , scales)'


SCALES = np.float32([1, 1, 2, 2])
# By rule: nodes, the shapes of the inputs, and the constants. All are linear in `x`.
MODELS = {
    "concat": ("both = Concat<axis=1>(x, z)\ny = MatMul(both, w)", {"x": (7, 5), "z": (7, 11)}, {"w": weights(16, 9)}),
    "resize": (
        f"{doubled('linear')}\ny = Conv(big, w)",
        {"x": (1, 6, 5, 7)},
        {"w": weights(9, 6, 1, 1), "scales": SCALES},
    ),
    "in-a-row": (
        "h = MatMul(x, v)\nbiased = Add(h, b)\ny = MatMul(biased, w)",
        {"x": (7, 5)},
        {"v": weights(5, 40), "b": weights(40), "w": weights(40, 9)},
    ),
    "upsampling": (
        f"{doubled('nearest')}\ny = Conv<pads=[1, 1, 1, 1]>(big, w)",
        {"x": (1, 3, 5, 7)},
        {"w": weights(9, 3, 3, 3), "scales": SCALES},
    ),
    "phases": (
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 1, 2]>(x, w)",
        {"x": (1, 3, 5, 4)},
        {"w": weights(3, 9, 4, 6)},
    ),
    "phases, uneven": (
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 1, 0], output_padding=[1, 0], group=2>(x, w)",
        {"x": (2, 4, 5, 4)},
        {"w": weights(4, 9, 3, 4)},
    ),
    "winograd": ("y = Conv<pads=[1, 0, 1, 1]>(x, w)", {"x": (1, 16, 7, 9)}, {"w": weights(17, 16, 3, 3)}),
    "winograd, strided": (
        "y = Conv<pads=[1, 0, 1, 1], strides=[2, 2]>(x, w)",
        {"x": (1, 16, 8, 10)},
        {"w": weights(17, 16, 3, 3)},
    ),
    "few-channels": ("y = Conv<pads=[2, 2, 2, 2]>(x, w)", {"x": (1, 6, 7, 9)}, {"w": weights(3, 6, 5, 5)}),
}
INPUTS = {
    "large mean": lambda shape: RNG.normal(1e4, 1, shape),
    "wide range": lambda shape: RNG.standard_normal(shape) * 10 ** RNG.uniform(-6, 6, shape),
    "alternating": lambda shape: 1e3 * (-1.0) ** np.indices(shape).sum(0) + RNG.standard_normal(shape),
    "huge": lambda shape: RNG.normal(0, 1e33, shape),
    "tiny": lambda shape: RNG.normal(0, 1e-30, shape),
}


def rewritten(nodes, shapes, constants, rule):
    module = load_model(make_model(nodes, shapes, constants=constants)).module.operation
    Fission()(module)
    Rewrite(f"channels-last,{rule}" if rule else "")(module)
    return module


def rules_offered(module):
    with module.context:
        return {each.rule for block in tensor_blocks(module) for each in read_graph(block).primitives()} - {None}


class Rewritten(Interpreter):
    """Takes the last way to compute each tensor."""

    def _original_primitives(self):
        return replace(self._graph, producers={x: ways[-1:] for x, ways in self._graph.producers.items()}).primitives()


def by_rewrites(module, arrays):
    with module.context:
        return Rewritten(module, arrays, evaluate).run()[0]


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    nodes, shapes, constants = MODELS[request.param]
    rule = request.param.split(",")[0]
    module = rewritten(nodes, shapes, constants, rule)
    assert rules_offered(module) == {rule}
    return module, rewritten(nodes, shapes, {name: np.abs(x) for name, x in constants.items()}, None), shapes


@pytest.mark.parametrize("kind", INPUTS)
def test_the_error_is_bounded_by_the_terms(case, kind):
    module, with_positive_weights, shapes = case
    arrays = [np.float32(INPUTS[kind](shape)) for shape in shapes.values()]
    (exact,), (terms,) = interpret(module, arrays), interpret(with_positive_weights, list(map(np.abs, arrays)))
    # Winograd's transforms add each tap to the others, so a small weight does not hide the error of a large pixel.
    bound = BOUND * (4 if "winograd" in rules_offered(module) else 1)
    assert np.max(np.abs(by_rewrites(module, arrays) - exact) / (EPS * terms)) <= bound


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_same_outputs(case, value):
    module, _, shapes = case
    arrays = [np.ones(shape, np.float32) for shape in shapes.values()]
    for place in (0, arrays[0].size // 2, -1):
        arrays[0].fill(1)
        arrays[0].flat[place] = value
        assert np.array_equal(np.isfinite(by_rewrites(module, arrays)), np.isfinite(interpret(module, arrays)[0]))


@pytest.mark.parametrize(("size", "count"), [(2, 1), (4, 1), (3, 4)])
def test_phases_multiply_no_zero_and_are_one_convolution_where_the_stride_divides_the_filter(size, count):
    nodes, constants = "y = ConvTranspose<strides=[2, 2]>(x, w)", {"w": weights(4, 8, size, size)}
    module = rewritten(nodes, {"x": (1, 4, 40, 40)}, constants, "phases")
    with module.context:
        *phases, whole = (each for each in read_graph(next(tensor_blocks(module))).primitives() if each.contraction)
    assert len(phases) == count and sum(each.work for each in phases) < 0.27 * whole.work


def test_dividing_afterwards_survives_extreme_scores():
    module = rewritten("p = Softmax(x)\ny = MatMul(p, v)", {"x": (5, 300), "v": (300, 9)}, {}, "divide")
    assert rules_offered(module) == {"divide"}
    scores = np.float32(RNG.standard_normal((5, 300)) * [[0], [1], [1e30], [1], [1]] + [[0], [-1e4], [0], [0], [0]])
    scores[3, 1:] = scores[4] = -np.inf
    arrays = [scores, np.float32(RNG.normal(0, 1e33, (300, 9)))]
    (exact,), (terms,) = interpret(module, arrays), interpret(module, [scores, np.abs(arrays[1])])
    found = by_rewrites(module, arrays)
    assert np.isnan(found[4]).all() and (np.abs(found - exact) <= BOUND * EPS * terms)[:4].all()


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [
        ("divide", "e = Exp(x)\ns = ReduceSum(e, last)\np = Div(e, s)\ny = MatMul(p, w)"),
        ("in-a-row", "h = MatMul(x, w)\nr = Relu(h)\ny = MatMul(r, w)"),
        ("in-a-row", "h = MatMul(x, w)\nr = Cast<to=10>(h)\ns = Cast<to=1>(r)\ny = MatMul(s, w)"),
    ],
)
def test_a_rule_stays_away_where_it_would_be_wrong(rule, nodes):
    assert not rules_offered(rewritten(nodes, {"x": (7, 8)}, {"w": weights(8, 8), "last": [1]}, rule))
