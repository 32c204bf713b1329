"""Convolutions and pools. Padding is worked out here, so IREE sees only explicit pads and whole windows."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, along, rule
from korch.pipeline.frontends.onnx.rules.reductions import lowest


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int  # Of the input.
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int  # Of outputs.

    def positions(self) -> np.ndarray:
        """What each output reads in the unpadded input, as [output, tap]."""
        return np.arange(self.count)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input."""
        return max((self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.size, 0)


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _windows(node: Node, kernel: Sequence[int], sizes: Sequence[int] = ()) -> list[Window]:
    sizes = sizes or node.inputs[0].shape[2:]
    rank, auto_pad = len(sizes), node.get("auto_pad", "NOTSET")
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    pads = node.get("pads", [0] * 2 * rank)
    windows = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        span = (taps - 1) * dilation + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            before, after = _split_padding(max((math.ceil(size / stride) - 1) * stride + span - size, 0), auto_pad)
        count = (size + before + after - span) // stride + 1
        if node.get("ceil_mode") and auto_pad == "NOTSET":
            count = math.ceil((size + before + after - span) / stride) + 1
            if (count - 1) * stride >= size + before:  # No window starts in the padding at the end.
                count -= 1
        if count < 1:
            raise ValueError(f"its window of {span} is larger than its padded input")
        windows.append(Window(size, taps, stride, dilation, before, after, count))
    return windows


def _pad(build: Builder, x: Value, windows: list[Window], fill: float) -> Value:
    return build.Pad(x, [0, 0, *(w.before for w in windows), 0, 0, *(w.overhang for w in windows)], fill)


def _geometry(windows: list[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [w.taps for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
    }


def _taps(build: Builder, padded: Value, windows: list[Window]) -> list[Value]:
    """For each position in the window, what every output reads there."""
    axes, strides = list(range(2, padded.rank)), [w.stride for w in windows]
    return [
        build.Slice(padded, starts, [start + w.count * w.stride for start, w in zip(starts, windows)], axes, strides)
        for starts in itertools.product(*(range(0, w.taps * w.dilation, w.dilation) for w in windows))
    ]


def _window_mean(build: Builder, x: Value, windows: list[Window]) -> Value:
    """The mean of each window, with zeros for all that lies outside the input."""
    padded = _pad(build, x, windows, 0)
    if len(windows) <= 3 and all(w.dilation == 1 for w in windows):
        return build.emit(Node("AveragePool", [padded], _geometry(windows) | {"count_include_pad": 1}))[0]
    return build.Mean(*_taps(build, padded, windows))


@rule("AveragePool")
def average_pool(build: Builder, node: Node) -> Value:
    x, windows = node.inputs[0], _windows(node, node.get("kernel_shape"))
    correction = np.ones(())
    for axis, window in enumerate(windows, 2):
        # Padding counts only on request. What ceil_mode adds to it does not, as in PyTorch, except in dilated
        # pools, which only ONNX has.
        after = window.overhang if any(w.dilation > 1 for w in windows) else window.after
        low, high = (-window.before, window.size + after) if node.get("count_include_pad") else (0, window.size)
        counted = ((window.positions() >= low) & (window.positions() < high)).sum(axis=1)
        correction = correction * along(window.taps / np.maximum(counted, 1), axis, x.rank)
    y = _window_mean(build, build.widen(x), windows)
    if (correction != 1).any():
        y = build.Mul(y, correction.astype(y.dtype))
    return build.cast(y, x.dtype)


@rule("LpPool")
def lp_pool(build: Builder, node: Node) -> Value:
    x, p, kernel = node.inputs[0], node.get("p", 2), node.get("kernel_shape")
    mean = _window_mean(build, build.Pow(build.Abs(build.widen(x)), p), _windows(node, kernel))
    return build.cast(build.Pow(build.Mul(mean, math.prod(kernel)), 1 / p), x.dtype)


@rule("MaxPool")
def max_pool(build: Builder, node: Node) -> list[Value]:
    x, windows = node.inputs[0], _windows(node, node.get("kernel_shape"))
    padded = _pad(build, build.widen(x) if x.dtype.kind in "iu" else x, windows, lowest(x.dtype))
    y = build.emit(Node("MaxPool", [padded], _geometry(windows)))[0]
    if node.output_count == 1:
        return [build.cast(y, x.dtype)]
    numbers = np.arange(x.size).reshape(x.shape)
    if node.get("storage_order"):
        numbers = numbers.reshape(x.shape[:2] + x.shape[:1:-1]).transpose(0, 1, *range(x.rank - 1, 1, -1))
    places = _taps(build, _pad(build, build.constant(numbers), windows, -1), windows)
    winner = places[-1]
    for tap, place in reversed(list(zip(_taps(build, padded, windows), places))):
        wins = build.And(build.Or(build.Equal(tap, y), build.IsNaN(tap)), build.GreaterOrEqual(place, 0))
        winner = build.Where(wins, place, winner)
    return [build.cast(y, x.dtype), winner]


@rule("LRN")
def local_response_norm(build: Builder, node: Node) -> Value:
    x, size = build.widen(node.inputs[0]), node.get("size")
    squares = build.Pad(build.Mul(x, x), [(size - 1) // 2, size // 2], None, [1])
    total = functools.reduce(build.Add, (build.slice(squares, 1, start, start + x.shape[1]) for start in range(size)))
    base = build.Add(build.Mul(total, node.get("alpha", 1e-4) / size), node.get("bias", 1.0))
    return build.cast(build.Div(x, build.Pow(base, node.get("beta", 0.75))), node.inputs[0].dtype)


@rule("Conv")
def conv(build: Builder, node: Node) -> Value:
    x, weights = node.inputs[:2]
    groups = node.get("group", 1)
    if x.shape[1] != weights.shape[1] * groups:
        raise ValueError(f"its input has {x.shape[1]} channels, but its weights take {weights.shape[1] * groups}")
    windows = _windows(node, weights.shape[2:])
    pads = [w.before for w in windows] + [w.after for w in windows]
    return build.emit(Node("Conv", node.inputs, _geometry(windows) | {"pads": pads, "group": groups}))[0]


@rule("ConvTranspose")
def conv_transpose(build: Builder, node: Node) -> Value:
    """A plain convolution with zeros between the pixels, which the `phases` rewrite then skips."""
    x, weights, bias = node.inputs[0], node.inputs[1], node.input(2)
    rank, groups, auto_pad = x.rank - 2, node.get("group", 1), node.get("auto_pad", "NOTSET")
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    inputs, outputs, *taps = weights.shape
    weights = build.reshape(weights, [groups, inputs // groups, outputs, -1])
    weights = build.reshape(build.Transpose(build.flip(weights, 3), perm=[0, 2, 1, 3]), [-1, inputs // groups, *taps])
    for index, (size, stride) in enumerate(zip(x.shape[2:], strides)):
        reach, extra = dilations[index] * (taps[index] - 1), node.get("output_padding", [0] * rank)[index]
        full = (size - 1) * stride + reach + 1 + extra
        before, after = node.get("pads", [0] * 2 * rank)[index::rank]
        if node.get("output_shape"):
            total = full - node.get("output_shape")[index - rank]
            before, after = _split_padding(total, auto_pad) if total > 0 else (0, total)
        elif auto_pad.startswith("SAME"):
            before, after = _split_padding(full - size * stride, auto_pad)
        x = build.Pad(_dilate(build, x, index + 2, stride), [reach - before, reach + extra - after], None, [index + 2])
    return build.Conv(x, weights, bias, group=groups, dilations=dilations)


def _dilate(build: Builder, x: Value, axis: int, dilation: int) -> Value:
    spaced = build.Pad(build.Unsqueeze(x, [axis + 1]), [0, dilation - 1], None, [axis + 1])
    merged = build.reshape(spaced, [*x.shape[:axis], -1, *x.shape[axis + 1 :]])
    return build.slice(merged, axis, 0, (x.shape[axis] - 1) * dilation + 1)


@rule("Col2Im")
def columns_to_image(build: Builder, node: Node) -> Value:
    """Axis by axis, the sum of each tap's columns, spread out and moved to that tap's place."""
    x, image, block = node.inputs[0], node.constant(1).tolist(), node.constant(2).tolist()
    windows = _windows(node, block, image)
    y = build.reshape(x, [-1, *block, *(w.count for w in windows)])
    for window in windows:
        axis, placed = len(windows), []  # As the axes of taps go, each axis of the image comes to stand here.
        for start, columns in zip(window.positions()[0].tolist(), build.unstack(y, 1)):
            spread = _dilate(build, columns, axis, window.stride)
            placed.append(build.Pad(spread, [start, window.size - start - spread.shape[axis]], None, [axis]))
        y = functools.reduce(build.Add, placed)
    return build.reshape(y, [x.shape[0], -1, *image])


def conv_as_matmul(build: Builder, node: Node, x: Value, weights: Value) -> Value:
    """For integers, which ONNX's Conv does not take."""
    windows, groups = _windows(node, weights.shape[2:]), node.get("group", 1)
    counts = [w.count for w in windows]
    columns = build.stack(_taps(build, _pad(build, x, windows, 0), windows), 2)
    columns = build.reshape(columns, [x.shape[0], groups, -1, math.prod(counts)])
    rows = build.reshape(weights, [groups, -1, columns.shape[2]])
    return build.reshape(build.MatMul(rows, columns), [x.shape[0], -1, *counts])
