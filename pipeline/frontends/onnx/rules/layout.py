"""Shapes and data movement. With static shapes, most of these ops are a Reshape, a Slice or a Gather."""

import math

import numpy as np

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule


@rule("Constant")
def constant(build: Builder, node: Node) -> Value | None:
    return build.constant(node.get("value")) if "value" in node.attributes else None


@rule("Identity")
def identity(build: Builder, node: Node) -> list[Value]:
    return node.inputs


@rule("Shape")
def shape(build: Builder, node: Node) -> Value:
    return build.constant(node.inputs[0].shape[node.get("start") : node.get("end")], np.int64)


@rule("Size")
def size(build: Builder, node: Node) -> Value:
    return build.constant(node.inputs[0].size, np.int64)


@rule("Reshape")
def reshape(build: Builder, node: Node) -> Value:
    x, sizes = node.inputs[0], node.constant(1).tolist()
    if not node.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    # A broadcast view checks the sizes and works out a -1, without memory.
    target = np.broadcast_to(0, x.shape).reshape(sizes).shape
    if target == x.shape:
        return x
    if x.array is not None:
        return build.constant(x.array.reshape(target))
    return build.emit(Node("Reshape", [x, build.constant(target, np.int64)], {"allowzero": int(0 in target)}))[0]


@rule("Flatten")
def flatten(build: Builder, node: Node) -> Value:
    x, axis = node.inputs[0], node.get("axis", 1)
    return build.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze", "Unsqueeze")
def squeeze(build: Builder, node: Node) -> Value:
    x, axes = node.inputs[0], node.constant(1)
    change = np.squeeze if node.op_type == "Squeeze" else np.expand_dims
    return build.reshape(x, change(np.broadcast_to(0, x.shape), None if axes is None else tuple(axes.flat)).shape)


@rule("Pad")
def pad(build: Builder, node: Node) -> Value:
    x, mode = node.inputs[0], node.get("mode", "constant")
    widths = np.zeros((x.rank, 2), np.int64)
    widths[node.constant(3, slice(None))] = node.constant(1).reshape(2, -1).T
    for axis, (before, after) in enumerate(np.minimum(widths, 0).tolist()):
        x = build.slice(x, axis, -before, x.shape[axis] + after) if before or after else x
    widths = np.maximum(widths, 0)
    if mode != "constant":
        for axis in np.flatnonzero(widths.any(axis=1)).tolist():
            x = build.Gather(x, np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis=axis)
        return x
    if not widths.any():
        return x
    fill = build.reshape(node.input(2) or build.constant(0, x.dtype), [])
    return build.emit(Node("Pad", [x, build.constant(widths.T.ravel()), fill]))[0]
