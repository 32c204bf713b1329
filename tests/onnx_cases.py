"""Small ONNX models of the kinds that compilers get wrong, each with its right answers."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper, parser
from scipy import special

CASES = {}


def make_model(nodes, inputs, outputs=("y",), constants=None, opset=20):
    """A model from nodes in ONNX's text form, one a line. `inputs` maps names to arrays, or to float32 shapes."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else helper.make_tensor_value_info(name, 1, x)
        for name, x in inputs.items()
    ]
    graph = helper.make_graph(
        [parser.parse_node(line) for line in nodes.strip().splitlines()],
        "case",
        declared,
        [ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


@dataclass
class Case:
    nodes: str
    inputs: dict
    answers: dict  # By output name, in the outputs' types.
    constants: dict = field(default_factory=dict)
    rtol: float = 1e-5
    atol: float = 1e-5

    @property
    def model(self):
        return make_model(self.nodes, self.inputs, self.answers, self.constants)

    def check(self, results):
        for (name, answer), result in zip(self.answers.items(), results, strict=True):
            assert (result.shape, result.dtype) == (answer.shape, answer.dtype), name
            if answer.dtype.kind in "biu":
                np.testing.assert_array_equal(result, answer, name)
            else:
                np.testing.assert_allclose(double(result), double(answer), self.rtol, self.atol, err_msg=name)


def case(make):
    """`CASES[name]()` gives a Case."""
    CASES[make.__name__] = lambda: make(np.random.default_rng(7))
    return make


def single(x):
    return np.asarray(x, np.float32)


def double(x):
    return np.asarray(x).astype(np.float64)


@case
def narrow_means(rng):
    a = rng.uniform(8, 12, (3, 9000)).astype(np.float16)
    b = rng.uniform(1, 2, (1, 2, 40, 50)).astype(ml_dtypes.bfloat16)
    nodes = """
        y = ReduceMean<keepdims=0>(a, last)
        z = GlobalAveragePool(b)
    """
    answers = {"y": double(a).mean(1).astype(a.dtype), "z": double(b).mean((2, 3), keepdims=True).astype(b.dtype)}
    return Case(nodes, {"a": a, "b": b}, answers, {"last": [-1]}, rtol=8e-3)


@case
def exponentials_that_overflow(rng):
    x = single(rng.normal(size=(5, 19)) + np.array([[0], [95], [-30], [-120], [5000]]))
    nodes = """
        total = ReduceLogSumExp(x, last)
        logs = LogSoftmax(x)
        soft = Softplus(x)
        mish = Mish(x)
    """
    wide, soft = double(x), np.logaddexp(double(x), 0)
    answers = {
        "total": special.logsumexp(wide, 1, keepdims=True),
        "logs": special.log_softmax(wide, 1),
        "soft": soft,
        "mish": wide * np.tanh(soft),
    }
    return Case(nodes, {"x": x}, {name: single(y) for name, y in answers.items()}, {"last": [1]}, 2e-5, 1e-30)


@case
def infinities_in_log_sum_exp(rng):
    x = single([[-np.inf, -np.inf], [np.inf, 1], [-np.inf, 2]])
    return Case(
        "y = ReduceLogSumExp<keepdims=0>(x, last)", {"x": x}, {"y": single([-np.inf, np.inf, 2])}, {"last": [1]}
    )


@case
def extremes_with_nan(rng):
    x = single(rng.integers(0, 5, (4, 23)))
    x[0, 0] = x[1, 22] = x[2, 4] = x[2, 15] = np.nan
    nodes = """
        first = ArgMax<axis=1, keepdims=0>(x)
        last = ArgMin<axis=-1, keepdims=0, select_last_index=1>(x)
        left = Max(x, two)
        right = Min(two, x)
    """
    answers = {
        "first": x.argmax(1),
        "last": 22 - x[:, ::-1].argmin(1),
        "left": np.maximum(x, 2),
        "right": np.minimum(2, x),
    }
    return Case(nodes, {"x": x}, answers, {"two": single(2)})


@case
def activations_of_special_values(rng):
    x = single([np.nan, np.inf, -np.inf, -0.5, 0, 7])
    nodes = """
        relu = Relu(x)
        clipped = Clip(x, zero, six)
        leaky = LeakyRelu<alpha=0.5>(x)
        hard = HardSigmoid<alpha=1.0, beta=0.0>(x)
        sign = Sign(x)
        sigmoid = Sigmoid(x)
        tanh = Tanh(x)
        inverse = Pow(x, minus_three)
    """
    answers = {"relu": np.maximum(x, 0), "clipped": x.clip(0, 6), "leaky": np.maximum(x, x / 2), "hard": x.clip(0, 1)}
    answers |= {"sign": np.sign(x), "sigmoid": special.expit(x), "tanh": np.tanh(x)}
    answers |= {"inverse": single([np.nan, 0, 0, -8, np.inf, 7.0**-3])}
    constants = {"zero": single(0), "six": single(6), "minus_three": single(-3)}
    return Case(nodes, {"x": x}, answers, constants)


@case
def one_reduction_along_two_axes(rng):
    x = single(rng.normal(size=(48, 16)))
    nodes = """
        column = ReduceSumSquare(x, last)
        row = Transpose(column)
        norms = Add(column, row)
        y = Gemm<transB=1, alpha=-2.0>(x, x, norms)
    """
    distances = np.square(double(x)[:, None] - x).sum(2)
    return Case(nodes, {"x": x}, {"y": single(distances)}, {"last": [1]}, atol=1e-4)


@case
def softmax_of_a_huge_scale(rng):
    x, scale = single(rng.normal(size=(9, 33))), single(7.1e10)
    nodes = """
        scores = Mul(x, scale)
        y = Softmax(scores)
    """
    return Case(nodes, {"x": x}, {"y": single(x == x.max(1, keepdims=True))}, {"scale": scale})


@case
def output_that_is_also_sliced(rng):
    x = single(rng.normal(size=(13, 21)))
    nodes = """
        y = Sigmoid(x)
        part = Slice(y, starts, ends)
        z = ReduceSum<keepdims=0>(part, last)
    """
    y = special.expit(double(x))
    constants = {"starts": [3, 2], "ends": [11, -4], "last": [1]}
    return Case(nodes, {"x": x}, {"y": single(y), "z": single(y[3:11, 2:-4].sum(1))}, constants)


@case
def fully_masked_rows(rng):
    x, values = single(rng.normal(size=(4, 70))), single(rng.normal(size=(70, 6)))
    x[0] = x[1, :66] = x[2, 2:] = -np.inf
    nodes = """
        raw = Softmax(x)
        masked = IsNaN(raw)
        weights = Where(masked, zero, raw)
        y = MatMul(weights, values)
    """
    weights = np.vstack([np.zeros(70), special.softmax(double(x[1:]), 1)])
    return Case(nodes, {"x": x, "values": values}, {"y": single(weights @ values)}, {"zero": single(0)})


@case
def norms_of_a_large_mean(rng):
    x = single(rng.normal(2000, 1, (2, 4, 48)))
    nodes = """
        layer = LayerNormalization(x, ones)
        instance = InstanceNormalization(x, scale, bias)
        plain = MeanVarianceNormalization<axes=[2]>(x)
    """
    y = single((double(x) - double(x).mean(2, keepdims=True)) / double(x).std(2, keepdims=True))
    constants = {"ones": single(np.ones(48)), "scale": single([2] * 4), "bias": single([1] * 4)}
    return Case(nodes, {"x": x}, {"layer": y, "instance": 2 * y + 1, "plain": y}, constants, atol=1e-2)


def pool(x, combine, size, stride):
    return combine(np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride], (4, 5))


def pad(x, before, after, fill):
    return np.pad(double(x), [(0, 0), (0, 0), (before, after), (before, after)], constant_values=fill)


@case
def padding_before_a_max_pool(rng):
    x = single(-1 - rng.random((1, 2, 7, 9)))
    nodes = """
        zeros_around = Pad(x, pads)
        y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(zeros_around)
        z = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
    """
    y, z = (single(pool(pad(x, 1, 1, fill), np.max, 3, 2)) for fill in (0, -np.inf))
    return Case(nodes, {"x": x}, {"y": y, "z": z}, {"pads": [0, 0, 1, 1] * 2})


@case
def average_pool_divisors(rng):
    x = single(rng.normal(3, 1, (1, 2, 8, 6)))
    nodes = """
        y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)
        z = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)
    """
    y, z = (single(pool(pad(pad(x, 1, 1, fill), 0, 1, np.nan), np.nanmean, 3, 2)) for fill in (0, np.nan))
    return Case(nodes, {"x": x}, {"y": y, "z": z})


@case
def resize_coordinate_modes(rng):
    x = single(rng.normal(size=(1, 7)))
    nodes = """
        near = Resize<mode="nearest", nearest_mode="floor">(x, , , sizes)
        half = Resize<mode="linear">(x, , , sizes)
        corners = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)
        narrow = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(h, , , sizes)
    """
    h, centers = x.round().astype(np.float16), (np.arange(28) + 0.5) / 4 - 0.5

    def sample(row, at):
        return np.interp(at, np.arange(7), row[0])[None].astype(row.dtype)

    answers = {
        "near": sample(x, np.floor(centers)),
        "half": sample(x, centers),
        "corners": sample(x, np.linspace(0, 6, 28)),
        "narrow": sample(h, np.arange(28) / 4),
    }
    return Case(nodes, {"x": x, "h": h}, answers, {"sizes": [1, 28]})


@case
def uneven_pads_that_copy(rng):
    x, weights = single(rng.normal(size=(1, 2, 6, 9))), single(rng.normal(size=(3, 2, 3, 3)))
    nodes = """
        mirrored = Pad<mode="reflect">(x, pads)
        y = Conv(mirrored, weights)
        edge = Pad<mode="edge">(x, pads)
        wrap = Pad<mode="wrap">(x, pads)
    """
    mirrored, edge, wrap = (np.pad(x, [(0, 0), (0, 0), (2, 1), (0, 4)], mode) for mode in ("reflect", "edge", "wrap"))
    y = np.einsum("nchwij,ocij->nohw", pool(double(mirrored), lambda windows, _: windows, 3, 1), weights)
    constants = {"pads": [0, 0, 2, 0, 0, 0, 1, 4], "weights": weights}
    return Case(nodes, {"x": x}, {"y": single(y), "edge": edge, "wrap": wrap}, constants)


@case
def signed_division(rng):
    a, b = np.array([7, -7, 7, -7, 0, -6, 2**53 + 3, -(2**62) - 1]), np.array([2, 2, -2, -2, -5, 3, 2, 7])
    nodes = """
        quotient = Div(a, b)
        like_divisor = Mod(a, b)
        like_dividend = Mod<fmod=1>(a, b)
    """
    answers = {"quotient": (a - np.fmod(a, b)) // b, "like_divisor": a % b, "like_dividend": np.fmod(a, b)}
    return Case(nodes, {"a": a, "b": b}, answers)


@case
def unsigned_values_with_the_top_bit(rng):
    a = np.array([2**64 - 1, 2**63 + 5, 9, 2**63, 2**64 - 2], np.uint64)
    b = np.array([3, 2**63 + 1, 2**63, 1, 2**64 - 1], np.uint64)
    c = np.array([255, 128, 127, 0, 200], np.uint8)
    nodes = """
        quotient = Div(a, b)
        larger = Max(a, b)
        real = Cast<to=1>(a)
        bright = Greater(c, limit)
        pixels = Cast<to=1>(c)
        back = Cast<to=2>(pixels)
    """
    answers = {"quotient": a // b, "larger": np.maximum(a, b), "real": single(a)}
    answers |= {"bright": c > 100, "pixels": single(c), "back": c}
    return Case(nodes, {"a": a, "b": b, "c": c}, answers, {"limit": np.uint8(100)})


@case
def division_by_zero(rng):
    return Case("y = Reciprocal(x)", {"x": single([0, -0.0, 4])}, {"y": single([np.inf, -np.inf, 0.25])})


@case
def indices_outside_a_table(rng):
    table = single(rng.normal(size=(5, 3)))
    ids = np.array([4, -1, -5, 5, 2**40, -(2**40)])
    return Case("y = Gather(table, ids)", {"ids": ids}, {"y": table[[4, 4, 0, 4, 4, 0]]}, {"table": table})


@case
def outputs_that_repeat(rng):
    x = single(rng.normal(size=(2, 5)))
    nodes = """
        y = Neg(x)
        same_as_input = Identity(x)
        same_as_y = Identity(y)
        known = Shape(x)
    """
    return Case(nodes, {"x": x}, {"y": -x, "same_as_input": x, "same_as_y": -x, "known": np.array([2, 5])})
