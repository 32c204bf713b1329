"""Reductions, scans and norms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, along, rule
from korch.pipeline.frontends.onnx.rules.elementwise import log1p


def lowest(dtype: np.dtype) -> float:
    return -np.inf if is_float(dtype) else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> float:
    return np.inf if is_float(dtype) else np.iinfo(dtype).max


def _axes(node: Node) -> list[int]:
    every = range(node.inputs[0].rank)
    given = sorted({every[axis] for axis in node.constant(1, np.empty(0)).flat})
    return given if given or node.get("noop_with_empty_axes") else list(every)


def _reduced_shape(x: Value, axes: Sequence[int], keep: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]


@rule("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
def reduce(build: Builder, node: Node) -> Value:
    x, axes, keep = node.inputs[0], _axes(node), node.get("keepdims", 1)
    shape = _reduced_shape(x, axes, keep)
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        return build.reshape(x, shape)
    if x.dtype == np.bool_:
        numbers = Node(node.op_type, [build.cast(x, np.int32), *node.inputs[1:]], node.attributes)
        return build.Greater(reduce(build, numbers), 0)
    if count == 0:
        neutral = {"ReduceMax": lowest(x.dtype), "ReduceMin": highest(x.dtype), "ReduceProd": 1, "ReduceMean": np.nan}
        return build.Expand(build.constant(neutral.get(node.op_type, 0), x.dtype), shape)
    if node.op_type == "ReduceMean" and not is_float(x.dtype):
        return build.Div(build.ReduceSum(x, axes, keepdims=keep), count)
    if node.op_type == "ReduceMean" and x.dtype.itemsize < 4:  # Neither the sum nor the count may fit.
        return build.cast(build.ReduceMean(build.widen(x), axes, keepdims=keep), x.dtype)
    return build.emit(Node(node.op_type, [x, build.constant(axes)], {"keepdims": keep}))[0]


@rule("ReduceLogSumExp")
def log_sum_exp(build: Builder, node: Node) -> Value:
    x, axes = build.widen(node.inputs[0]), _axes(node)
    peak = build.ReduceMax(x, axes, noop_with_empty_axes=1)
    shift = build.Where(build.IsInf(peak), 0, peak)
    total = build.ReduceSum(build.Exp(build.Sub(x, shift)), axes, noop_with_empty_axes=1)
    result = build.cast(build.Add(build.Log(total), shift), node.inputs[0].dtype)
    return build.reshape(result, _reduced_shape(x, axes, node.get("keepdims", 1)))


@rule("LogSoftmax")
def log_softmax(build: Builder, node: Node) -> Value:
    """The largest term is left out of the sum, so that a confident result near zero keeps its digits."""
    x, axes = build.widen(node.inputs[0]), [node.get("axis", -1)]
    shifted = build.Sub(x, build.ReduceMax(x, axes))
    is_peak = build.Equal(shifted, 0)
    other_peaks = build.Sub(build.ReduceSum(build.cast(is_peak, x.dtype), axes), 1)
    rest = build.Add(build.ReduceSum(build.Where(is_peak, 0, build.Exp(shifted)), axes), other_peaks)
    return build.cast(build.Sub(shifted, log1p(build, rest)), node.inputs[0].dtype)


@rule("ArgMax", "ArgMin")
def arg_extreme(build: Builder, node: Node) -> Value:
    """The first or last position that holds the extreme. As in NumPy, a NaN beats every number."""
    x = node.inputs[0]
    if x.dtype in (np.int16, np.uint16):  # ReduceMax takes neither.
        x = build.cast(x, np.int32)
    axis = range(x.rank)[node.get("axis", 0)]
    extreme = build.ReduceMax if node.op_type == "ArgMax" else build.ReduceMin
    wins = build.Equal(x, extreme(x, [axis]))
    if is_float(x.dtype):  # The extreme of a row with a NaN is NaN, which equals nothing.
        wins = build.Or(wins, build.IsNaN(x))
    pick, loser = (build.ReduceMax, -1) if node.get("select_last_index") else (build.ReduceMin, x.shape[axis])
    positions = build.constant(along(np.arange(x.shape[axis]), axis, x.rank))
    return pick(build.Where(wins, positions, loser), [axis], keepdims=node.get("keepdims", 1))


@rule("Hardmax")
def hardmax(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    axis = range(x.rank)[node.get("axis", -1)]
    return build.cast(build.Equal(build.ArgMax(x, axis=axis), along(np.arange(x.shape[axis]), axis, x.rank)), x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    axes = list(range(2, x.rank))
    if node.op_type == "GlobalLpPool":
        return build.cast(_lp_norm(build, x, axes, node.get("p", 2)), x.dtype)
    return (build.ReduceMax if node.op_type == "GlobalMaxPool" else build.ReduceMean)(x, axes)


def _lp_norm(build: Builder, x: Value, axes: list[int], p: int) -> Value:
    total = build.ReduceSum(build.Pow(build.Abs(build.widen(x)), p), axes)
    return build.Sqrt(total) if p == 2 else build.Pow(total, 1 / p)


@rule("LpNormalization")
def lp_normalization(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    norm = _lp_norm(build, x, [node.get("axis", -1)], node.get("p", 2))
    return build.cast(build.Where(build.Equal(norm, 0), 0, build.Div(build.widen(x), norm)), x.dtype)


@rule("CumSum", "CumProd", "LogCumSumExp")
def scan(build: Builder, node: Node) -> Value:
    """By doubling: after each step, every element covers twice as many of those before it."""

    def log_add_exp(a: Value, b: Value) -> Value:
        gap = build.Where(build.Equal(a, b), 0, build.Abs(build.Sub(a, b)))
        return build.Add(build.Max(a, b), log1p(build, build.Exp(build.Neg(gap))))

    def shifted(value: Value, distance: int) -> Value:
        sources = np.arange(x.shape[axis]) + (distance if node.get("reverse") else -distance)
        inside = sources.clip(0, x.shape[axis] - 1)
        moved = build.Gather(value, inside, axis=axis)
        return build.Where(along(sources == inside, axis % x.rank, x.rank), moved, neutral)

    monoids: dict[str, tuple[Callable[..., Value], float]] = {
        "CumSum": (build.Add, 0),
        "CumProd": (build.Mul, 1),
        "LogCumSumExp": (log_add_exp, -np.inf),
    }
    combine, neutral = monoids[node.op_type]
    x, axis = node.inputs[0], node.constant(1).item() if node.input(1) else node.get("axis", 0)
    y = build.widen(x) if is_float(x.dtype) else x
    if node.get("exclusive") and x.size:
        y = shifted(y, 1)
    for step in range(max(x.shape[axis] - 1, 0).bit_length()):
        y = combine(y, shifted(y, 1 << step))
    return build.cast(y, x.dtype)


def _moments(build: Builder, x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the variance. ONNX's own E[x^2] - E[x]^2 cancels when the mean is large."""
    x = build.widen(x)
    mean = build.ReduceMean(x, axes)
    centered = build.Sub(x, mean)
    return centered, mean, build.ReduceMean(build.Mul(centered, centered), axes)


def _inverse_deviation(build: Builder, variance: Value, node: Node) -> Value:
    return build.Reciprocal(build.Sqrt(build.Add(variance, node.get("epsilon", 1e-5))))


def _scale_channels(build: Builder, y: Value, node: Node) -> Value:
    scale, bias = (_per_channel(build, value, y) for value in node.inputs[1:3])
    return build.cast(build.Add(build.Mul(y, scale), bias), node.inputs[0].dtype)


def _per_channel(build: Builder, vector: Value, like: Value) -> Value:
    return build.reshape(build.cast(vector, like.dtype), [-1] + [1] * (like.rank - 2))


@rule("LayerNormalization")
def layer_norm(build: Builder, node: Node) -> list[Value]:
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    centered, mean, variance = _moments(build, x, list(range(x.rank)[node.get("axis", -1) :]))
    inverse = _inverse_deviation(build, variance, node)
    y = build.Mul(build.Mul(centered, inverse), build.widen(scale))
    y = build.Add(y, build.widen(bias)) if bias else y
    return [build.cast(y, x.dtype), *(build.Cast(value, to=node.get("stash_type", 1)) for value in (mean, inverse))]


@rule("InstanceNormalization")
def instance_norm(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    centered, _, variance = _moments(build, x, list(range(2, x.rank)))
    return _scale_channels(build, build.Mul(centered, _inverse_deviation(build, variance, node)), node)


@rule("GroupNormalization")
def group_norm(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    grouped = build.reshape(x, [x.shape[0], node.get("num_groups"), -1])
    centered, _, variance = _moments(build, grouped, [2])
    y = build.Mul(centered, _inverse_deviation(build, variance, node))
    if build.opset < 21:  # Scales were per group then, and are per channel now.
        return build.reshape(_scale_channels(build, y, node), x.shape)
    return _scale_channels(build, build.reshape(y, x.shape), node)


@rule("MeanVarianceNormalization")
def mean_variance_norm(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    centered, _, variance = _moments(build, x, node.get("axes", [0, 2, 3]))
    return build.cast(build.Div(centered, build.Add(build.Sqrt(variance), node.get("epsilon", 1e-9))), x.dtype)


@rule("BatchNormalization")
def batch_norm(build: Builder, node: Node) -> list[Value]:
    x, running = build.widen(node.inputs[0]), node.inputs[3:]
    if node.get("training_mode"):
        centered, mean, variance = _moments(build, x, [0, *range(2, x.rank)])
        momentum = node.get("momentum", 0.9)
        running = [
            build.Add(build.Mul(old, momentum), build.Mul(build.CastLike(build.reshape(new, [-1]), old), 1 - momentum))
            for old, new in zip(running, (mean, variance))
        ]
    else:
        mean, variance = (_per_channel(build, value, x) for value in running)
        centered = build.Sub(x, mean)
    return [_scale_channels(build, build.Mul(centered, _inverse_deviation(build, variance, node)), node), *running]
