"""Shapes and data movement. With static shapes, most of these ops are a Reshape, a Slice or a Gather."""

import math

import numpy as np

from korch.pipeline.frontends.arrays import check_size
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
    view = np.broadcast_to(0, x.shape)
    if node.op_type == "Unsqueeze":
        return build.reshape(x, np.expand_dims(view, tuple(axes.flat)).shape)
    return build.reshape(x, view.squeeze(None if axes is None else tuple(axes.flat)).shape)


@rule("Pad")
def pad(build: Builder, node: Node) -> Value:
    x, mode = node.inputs[0], node.get("mode", "constant")
    widths = np.zeros((x.rank, 2), np.int64)
    widths[node.constant(3, slice(None))] = node.constant(1).reshape(2, -1).T
    added, removed = np.maximum(widths, 0), np.maximum(-widths, 0)
    if mode != "constant":
        for axis in np.flatnonzero(widths.any(axis=1)).tolist():
            kept = np.arange(removed[axis, 0], x.shape[axis] - removed[axis, 1])
            x = build.Gather(x, np.pad(kept, added[axis], mode), axis=axis)
        return x
    if added.any():
        fill = build.reshape(node.input(2) or build.constant(0, x.dtype), [])
        if x.size:
            x = build.emit(Node("Pad", [x, build.constant(added.T.ravel()), fill]))[0]
        else:
            x = build.Expand(fill, added.sum(axis=1) + x.shape)
    return build.Slice(x, removed[:, 0], np.maximum(x.shape - removed[:, 1], 0)) if removed.any() else x


@rule("Transpose")
def transpose(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    order = list(node.get("perm", reversed(range(x.rank))))
    return x if order == list(range(x.rank)) else build.emit(Node("Transpose", [x], {"perm": order}))[0]


@rule("Slice")
def slice_(build: Builder, node: Node) -> Value:
    x, starts, ends = node.inputs[0], node.constant(1), node.constant(2)
    axes, steps = node.constant(3, np.arange(len(starts))), node.constant(4, np.ones_like(starts))
    for axis, start, end, step in zip(axes.tolist(), starts.tolist(), ends.tolist(), steps.tolist(), strict=True):
        size = x.shape[axis]
        kept = range(size)[max(start, -size) : end : step]
        if step < 0:
            x = build.Gather(x, np.array(kept, np.int64), axis=axis)
        elif len(kept) < size:
            bounds = (kept.start, kept[-1] + 1 if kept else kept.start, axis % x.rank, min(step, size))
            x = build.emit(Node("Slice", [x, *(build.constant([bound]) for bound in bounds)]))[0]
    return x


@rule("Split")
def split(build: Builder, node: Node) -> list[Value]:
    x, axis = node.inputs[0], node.get("axis", 0)
    count = node.get("num_outputs", node.output_count)
    sizes = node.constant(1, [math.ceil(x.shape[axis] / count)] * count)
    if node.input(1) and sum(sizes) != x.shape[axis]:
        raise ValueError(f"its parts do not add up to {x.shape[axis]}")
    return [build.slice(x, axis, end - size, end) for size, end in zip(sizes, np.cumsum(sizes))]


@rule("Concat")
def concat(build: Builder, node: Node) -> Value:
    parts = [part for part in node.inputs if part.size] or node.inputs
    return parts[0] if len(parts) == 1 else build.emit(Node("Concat", parts, node.attributes))[0]


@rule("Expand")
def expand(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    target = np.broadcast_shapes(x.shape, tuple(node.constant(1)))
    if math.prod(target) == x.size:
        return build.reshape(x, target)
    return build.emit(Node("Expand", [x, build.constant(target, np.int64)]))[0]


@rule("ConstantOfShape")
def constant_of_shape(build: Builder, node: Node) -> Value:
    fill = node.get("value", np.zeros(1, np.float32))
    return build.Expand(fill.reshape(()), node.constant(0).tolist())


@rule("Tile")
def tile(build: Builder, node: Node) -> Value:
    x, repeats = node.inputs[0], node.constant(1).tolist()
    spaced = build.reshape(x, [size for old in x.shape for size in (1, old)])
    repeated = build.Expand(spaced, [size for pair in zip(repeats, x.shape, strict=True) for size in pair])
    return build.reshape(repeated, [count * old for count, old in zip(repeats, x.shape)])


@rule("Range")
def range_(build: Builder, node: Node) -> Value:
    start, limit, step = (node.constant(index).item() for index in range(3))
    count = max(math.ceil((limit - start) / step), 0)
    check_size("the result of Range", [count])
    return build.constant(start + np.arange(count) * step, node.inputs[0].dtype)


@rule("EyeLike")
def eye_like(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    rows, columns = x.shape
    eye = build.constant(np.eye(rows, columns, node.get("k", 0), bool))
    return build.Cast(eye, to=node.get("dtype")) if node.get("dtype") else build.cast(eye, x.dtype)


@rule("Trilu")
def trilu(build: Builder, node: Node) -> Value:
    x = node.inputs[0]
    rows, columns = x.shape[-2:]
    diagonal = build.Sub(np.arange(columns), np.arange(rows)[:, None])
    compare = build.GreaterOrEqual if node.get("upper", 1) else build.LessOrEqual
    return build.Where(compare(diagonal, node.input(1) or 0), x, 0)


@rule("Dropout")
def dropout(build: Builder, node: Node) -> list[Value]:
    x = node.inputs[0]
    if node.constant(2, False) and node.constant(1, 0.5):
        raise NotImplementedError("in training mode its result is random")
    return [x, build.Expand(np.array(True), x.shape)]
