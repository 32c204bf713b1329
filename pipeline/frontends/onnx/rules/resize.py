"""Resize, one axis at a time: a sum of Gathers with constant indices, each times constant weights."""

import functools
from dataclasses import dataclass

import numpy as np

from korch.pipeline.frontends.arrays import check_size, is_float
from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, along, rule


@dataclass(frozen=True)
class Axis:
    index: int
    old_size: int
    new_size: int
    scale: float
    region: tuple[float, float]  # The part of the input that is kept, as fractions of its size.


@rule("Resize")
def resize(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    nearest = node.get("mode", "nearest") == "nearest"
    coordinate_mode = node.get("coordinate_transformation_mode", "half_pixel")
    y = x if nearest else build.widen(x)
    outside = np.zeros((), bool)
    for axis in _axes(node):
        at = _source_coordinates(axis, coordinate_mode)
        if np.array_equal(at, np.arange(axis.old_size)):
            continue
        if coordinate_mode == "tf_crop_and_resize":
            outside = outside | along((at < 0) | (at > axis.old_size - 1), axis.index, x.rank)
        if nearest:
            indices = _round(at, node.get("nearest_mode", "round_prefer_floor"), axis.scale)
            y = build.Gather(y, indices.clip(0, axis.old_size - 1).astype(np.int64), axis=axis.index)
        else:
            y = _interpolate(build, y, axis, *_taps(at, axis, node))
    if outside.any():
        y = build.Where(outside, node.get("extrapolation_value", 0.0), y)
    if y.dtype != x.dtype and not is_float(x.dtype):
        y = build.Clip(build.Round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return build.cast(y, x.dtype)


def _axes(node: Node) -> list[Axis]:
    x = node.inputs[0]
    indices = [range(x.rank)[axis] for axis in node.get("axes", range(x.rank))]
    old = np.array([x.shape[index] for index in indices])
    new = node.constant(3, np.empty(0))
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if not new.size:
        scales = node.constant(2)
        new = (old.astype(np.float32) * scales).astype(np.int64)
    elif policy == "stretch":
        scales = new / old
    else:
        scales = np.full(len(old), {"not_larger": min, "not_smaller": max}[policy](new / old))
        new = np.floor(scales * old + 0.5).astype(np.int64)
    check_size("the result of Resize", new)
    regions = [(0.0, 1.0)] * len(old)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and node.input(1):
        regions = node.constant(1).reshape(2, -1).T.tolist()
    return [Axis(*fields) for fields in zip(indices, old.tolist(), new.tolist(), scales.tolist(), regions, strict=True)]


def _source_coordinates(axis: Axis, mode: str) -> np.ndarray:
    """Where in the input each output position lies."""
    position = np.arange(axis.new_size, dtype=np.float64)
    exact_size = axis.scale * axis.old_size
    last = axis.old_size - 1
    start, end = axis.region
    match mode:
        case "asymmetric":
            at = position / axis.scale
        case "tf_half_pixel_for_nn (opset 11)":
            at = (position + 0.5) / axis.scale
        case "pytorch_half_pixel" | "align_corners" if axis.new_size == 1:
            at = position
        case "half_pixel" | "pytorch_half_pixel":
            at = (position + 0.5) / axis.scale - 0.5
        case "half_pixel_symmetric":
            at = axis.old_size / 2 * (1 - axis.new_size / exact_size) + (position + 0.5) / axis.scale - 0.5
        case "tf_crop_and_resize" if axis.new_size == 1:
            at = position + (start + end) / 2 * last
        case "align_corners" | "tf_crop_and_resize":
            at = start * last + position * (end - start) * last / (axis.new_size - 1)
        case _:
            raise NotImplementedError(f"coordinate mode {mode!r} is unknown")
    # A coordinate that is whole or half in exact arithmetic must not round to the wrong side.
    halves = np.round(at * 2) / 2
    return np.where(np.abs(at - halves) < 1e-9, halves, at)


def _round(at: np.ndarray, mode: str, scale: float) -> np.ndarray:
    return {
        "opset 10": np.ceil(at) if scale < 1 else np.floor(at),
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "round_prefer_floor": np.ceil(at - 0.5),
        "round_prefer_ceil": np.floor(at + 0.5),
    }[mode]


def _taps(at: np.ndarray, axis: Axis, node: Node) -> tuple[np.ndarray, np.ndarray]:
    """The input positions that each output reads, and their weights, both as [tap, output]."""
    radius = {"linear": 1, "cubic": 2}[node.get("mode")]
    shrink = min(axis.scale, 1.0) if node.get("antialias") else 1.0
    reach = int(np.ceil(radius / shrink))
    indices = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - at) * shrink
    weights = _cubic(distance, node.get("cubic_coeff_a", -0.75)) if radius == 2 else np.maximum(1 - distance, 0)
    if node.get("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < axis.old_size))
    total = weights.sum(axis=0)
    return indices.clip(0, axis.old_size - 1), weights / np.where(total == 0, 1, total)


def cubic_pieces(a: float) -> tuple[list[float], list[float]]:
    """The polynomials, highest power first, that give the cubic weight at distances up to 1 and up to 2."""
    return [a + 2, -(a + 3), 0, 1], [a, -5 * a, 8 * a, -4 * a]


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near, far = (np.polyval(piece, distance) for piece in cubic_pieces(a))
    return np.select([distance <= 1, distance < 2], [near, far])


def _interpolate(build: Builder, x: Value, axis: Axis, indices: np.ndarray, weights: np.ndarray) -> Value:
    terms = [
        build.Mul(build.Gather(x, tap, axis=axis.index), along(weight.astype(x.dtype), axis.index, x.rank))
        for tap, weight in zip(indices, weights)
        if weight.any()
    ]
    return functools.reduce(build.Add, terms)
