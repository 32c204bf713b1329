"""Ops that read or write at computed positions. A bad index is clamped, so nothing outside a tensor is touched."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, along, rule
from korch.pipeline.frontends.onnx.rules.resize import cubic_pieces


def _checked(build: Builder, indices: Value, size: int) -> Value:
    """`indices` as int64 values from -size to size - 1."""
    if indices.array is None:
        return build.Clip(build.cast(indices, np.int64), -size, size - 1)
    if ((indices.array < -size) | (indices.array >= size)).any():
        raise IndexError(f"an index is outside an axis of size {size}")
    return build.constant(indices.array % max(size, 1), np.int64)


def _flat_index(build: Builder, coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    flat = build.constant(0, np.int64)
    for coordinate, size in zip(coordinates, shape, strict=True):
        coordinate = _checked(build, coordinate, size)
        coordinate = build.Where(build.Less(coordinate, 0), build.Add(coordinate, size), coordinate)
        flat = build.Add(build.Mul(flat, size), coordinate)
    return flat


def _positions(build: Builder, shape: Sequence[int]) -> list[Value]:
    return [build.constant(along(np.arange(size), axis, len(shape))) for axis, size in enumerate(shape)]


def _element_index(build: Builder, node: Node) -> Value:
    x, indices = node.inputs[:2]
    coordinates = _positions(build, indices.shape)
    coordinates[node.get("axis", 0)] = indices
    return _flat_index(build, coordinates, x.shape)


def _slice_index(build: Builder, node: Node) -> tuple[Value, Value]:
    """The data as a stack of the slices that GatherND or ScatterND addresses, and the index of each."""
    x, indices = node.inputs[:2]
    coordinates = _positions(build, indices.shape[:-1])[: node.get("batch_dims", 0)]
    coordinates += [build.Gather(indices, np.array(axis), axis=-1) for axis in range(indices.shape[-1])]
    outer, inner = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    return build.reshape(x, [math.prod(outer), *inner]), _flat_index(build, coordinates, outer)


@rule("Gather")
def gather(build: Builder, node: Node) -> Value:
    x, indices = node.inputs
    axis = range(x.rank)[node.get("axis", 0)]
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    indices = _checked(build, indices, x.shape[axis])
    if indices.array is not None and indices.size and (np.diff(indices.array.ravel()) == 1).all():
        first = indices.array.item(0)
        return build.reshape(build.slice(x, axis, first, first + indices.size), shape)
    return build.emit(Node("Gather", [x, indices], {"axis": axis}))[0]


@rule("GatherElements")
def gather_elements(build: Builder, node: Node) -> Value:
    return build.Gather(build.reshape(node.inputs[0], [-1]), _element_index(build, node))


@rule("GatherND")
def gather_nd(build: Builder, node: Node) -> Value:
    return build.Gather(*_slice_index(build, node))


@rule("ScatterElements")
def scatter_elements(build: Builder, node: Node) -> Value:
    return _scatter(build, node, build.reshape(node.inputs[0], [-1]), _element_index(build, node))


@rule("ScatterND")
def scatter_nd(build: Builder, node: Node) -> Value:
    return _scatter(build, node, *_slice_index(build, node))


def _scatter(build: Builder, node: Node, rows: Value, index: Value) -> Value:
    x, reduction = node.inputs[0], node.get("reduction", "none")
    if not node.inputs[2].size:
        return x
    rows = build.reshape(rows, [rows.shape[0], -1])
    updates = build.reshape(node.inputs[2], [index.size, rows.shape[1]])
    return build.reshape(_scatter_rows(build, rows, build.reshape(index, [-1, 1]), updates, reduction), x.shape)


def _scatter_rows(build: Builder, rows: Value, index: Value, updates: Value, reduction: str) -> Value:
    if index.array is not None and reduction == "none":  # A Gather, which fuses with its neighbours.
        source = np.full(rows.shape[0], -1)
        source[index.array[:, 0]] = np.arange(index.size)
        return build.Where(source[:, None] >= 0, build.Gather(updates, source.clip(0)), rows)
    if reduction in ("max", "min"):  # IREE has no such scatter, so every row looks at every update.
        hits = build.Equal(np.arange(rows.shape[0]).reshape(-1, 1, 1), index)
        own = build.Unsqueeze(rows, [1])
        extreme = build.ReduceMax if reduction == "max" else build.ReduceMin
        return extreme(build.Concat(own, build.Where(hits, updates, own), axis=1), [1], keepdims=0)
    if reduction == "mean":
        total = _scatter_rows(build, rows, index, updates, "add")
        old_ones, new_ones = (build.Expand(build.constant(1, rows.dtype), like.shape) for like in (rows, updates))
        count = _scatter_rows(build, old_ones, index, new_ones, "add")
        return build.Div(total if is_float(rows.dtype) else build.Sub(total, build.Mod(total, count)), count)
    everywhere = build.Expand(index, updates.shape)
    return build.emit(Node("ScatterElements", [rows, everywhere, updates], {"reduction": reduction}))[0]


@rule("TensorScatter")
def tensor_scatter(build: Builder, node: Node) -> Value:
    cache, update = node.inputs[:2]
    axis = range(cache.rank)[node.get("axis", -2)]
    positions = _positions(build, cache.shape)[axis]
    starts = build.reshape(node.input(2) or build.constant([0]), [-1] + [1] * (cache.rank - 1))
    offsets = build.Sub(positions, starts)
    if node.get("mode") == "circular":
        offsets = build.Mod(offsets, cache.shape[axis])
    written = build.And(build.GreaterOrEqual(offsets, 0), build.Less(offsets, update.shape[axis]))
    indices = build.Expand(build.Clip(offsets, 0, update.shape[axis] - 1), cache.shape)
    return build.Where(written, build.GatherElements(update, indices, axis=axis), cache)


@rule("ReverseSequence")
def reverse_sequence(build: Builder, node: Node) -> Value:
    x, axis = node.inputs[0], node.get("time_axis", 0)
    lengths = build.reshape(node.inputs[1], [-1] + [1] * (x.rank - 1 - node.get("batch_axis", 1)))
    times = _positions(build, x.shape)[axis]
    sources = build.Where(build.Less(times, lengths), build.Sub(build.Sub(lengths, 1), times), times)
    return build.GatherElements(x, build.Expand(sources, x.shape), axis=axis)


@rule("OneHot")
def one_hot(build: Builder, node: Node) -> Value:
    depth, axis = int(node.constant(1).item()), node.get("axis", -1)
    indices = build.Unsqueeze(build.cast(node.inputs[0], np.int64), [axis])
    classes = along(np.arange(depth), axis % indices.rank, indices.rank)
    hot = build.Or(build.Equal(indices, classes), build.Equal(indices, classes - depth))
    off, on = (build.Gather(node.inputs[2], np.array(index)) for index in range(2))
    return build.Where(hot, on, off)


@rule("MaxUnpool")
def max_unpool(build: Builder, node: Node) -> Value:
    x, indices = node.inputs[:2]
    rank = x.rank - 2
    kernel, strides = np.array(node.get("kernel_shape")), np.array(node.get("strides", [1] * rank))
    padding = np.reshape(node.get("pads", [0] * 2 * rank), (2, -1)).sum(axis=0)
    shape = [*x.shape[:2], *((np.array(x.shape[2:]) - 1) * strides + kernel - padding).tolist()]
    shape = node.constant(2, np.array(shape)).tolist()
    zeros = build.Expand(build.constant(0, x.dtype), [math.prod(shape)])
    return build.reshape(build.ScatterElements(zeros, build.reshape(indices, [-1]), build.reshape(x, [-1])), shape)


@rule("GridSample")
def grid_sample(build: Builder, node: Node) -> Value:
    x, grid = map(build.widen, node.inputs)
    batch, channels, *sizes = x.shape
    points = build.reshape(grid, [batch, 1, -1, len(sizes)])
    # The grid lists its coordinates from the last axis to the first.
    coordinates = [build.Gather(points, np.array(axis), axis=3) for axis in reversed(range(len(sizes)))]
    axis_taps = [_sample_taps(build, node, at, size) for at, size in zip(coordinates, sizes)]
    planes = build.constant(np.arange(batch * channels).reshape(batch, channels, 1))
    terms = []
    for corner in itertools.product(*axis_taps):
        indices, weights = zip(*corner)
        flat = _flat_index(build, [planes, *indices], [batch * channels, *sizes])
        terms.append(build.Mul(build.Gather(build.reshape(x, [-1]), flat), functools.reduce(build.Mul, weights)))
    return build.cast(build.reshape(build.Sum(*terms), [batch, channels, *grid.shape[1:-1]]), node.inputs[0].dtype)


def _sample_taps(build: Builder, node: Node, at: Value, size: int) -> list[tuple[Value, Value]]:
    """The indices and weights that sampling one axis at the coordinates `at`, from -1 to 1, reads."""
    mode, padding = node.get("mode", "linear"), node.get("padding_mode", "zeros")
    low, extent = (0, size - 1) if node.get("align_corners") else (-0.5, size)
    at = build.Add(build.Mul(build.Add(at, 1), extent / 2), low)
    base = build.Round(at) if mode == "nearest" else build.Floor(at)
    after = build.Sub(at, base)
    before = build.Sub(1, after)
    if mode == "nearest":
        weights = {0: build.constant(1, at.dtype)}
    elif mode == "linear":
        weights = {0: before, 1: after}
    else:
        near, far = (functools.partial(_polynomial, build, piece) for piece in cubic_pieces(-0.75))
        weights = {-1: far(build.Add(after, 1)), 0: near(after), 1: near(before), 2: far(build.Add(before, 1))}
    taps = []
    for offset, weight in weights.items():
        index = build.Add(build.cast(build.Clip(base, -(2**30), 2**30), np.int64), offset)
        if padding == "reflection" and extent:
            index = build.Mod(index, 2 * extent)
            index = build.Min(index, build.Sub(extent + size - 1, index))
        inside = build.Clip(index, 0, size - 1)
        taps.append((inside, build.Where(build.Equal(index, inside), weight, 0) if padding == "zeros" else weight))
    return taps


def _polynomial(build: Builder, coefficients: Sequence[float], x: Value) -> Value:
    y = build.constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        y = build.Add(build.Mul(y, x), coefficient)
    return y
