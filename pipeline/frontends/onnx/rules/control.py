"""Control flow, sequences and optionals, resolved at compile time. A sequence is a Python list of values."""

import math
from typing import Any

import numpy as np

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule

MAX_UNROLLED_TRIPS = 4096


@rule("If")
def if_(build: Builder, node: Node) -> list[Any]:
    condition = node.inputs[0]
    if condition.array is not None:
        return build.inline(node.get("then_branch" if condition.array.item() else "else_branch"), [])
    # Branches have no side effects and cannot fault, so both run.
    pairs = list(zip(build.inline(node.get("then_branch"), []), build.inline(node.get("else_branch"), [])))
    if not all(isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape for a, b in pairs):
        raise NotImplementedError("the shape of its result depends on a run-time condition")
    return [build.Where(build.reshape(condition, []), a, b) for a, b in pairs]


@rule("Loop")
def loop(build: Builder, node: Node) -> list[Any]:
    state, trips = node.inputs[2:], node.constant(0, np.array(math.inf)).item()
    condition = node.input(1) or build.constant(True)
    collected: list[list[Value]] = []
    while len(collected) < trips:
        if node.input(1) and condition.array is None:
            raise NotImplementedError("its number of trips depends on run-time values")
        if node.input(1) and not condition.array:
            break
        if len(collected) == MAX_UNROLLED_TRIPS:
            raise NotImplementedError(f"it makes more than {MAX_UNROLLED_TRIPS} trips")
        condition, *results = build.inline(node.get("body"), [build.constant(len(collected)), condition, *state])
        collected.append(results[len(state) :])
        state = results[: len(state)]
    if not collected and node.output_count > len(state):
        raise NotImplementedError("it makes no trips, so its results have no known shape")
    return [*state, *(build.stack(parts, 0) for parts in zip(*collected))]


@rule("Scan")
def scan(build: Builder, node: Node) -> list[Any]:
    def setting(name: str, index: int) -> int:
        return node.get(name)[index] if node.get(name) else 0

    count = len(node.inputs) - node.get("num_scan_inputs")
    state, collected = node.inputs[:count], []
    streams = [
        build.unstack(x, setting("scan_input_axes", index))[:: -1 if setting("scan_input_directions", index) else 1]
        for index, x in enumerate(node.inputs[count:])
    ]
    for elements in zip(*streams, strict=True):
        results = build.inline(node.get("body"), [*state, *elements])
        state = results[:count]
        collected.append(results[count:])
    return state + [
        build.stack(parts[:: -1 if setting("scan_output_directions", index) else 1], setting("scan_output_axes", index))
        for index, parts in enumerate(zip(*collected))
    ]


@rule("SequenceConstruct", "SequenceEmpty")
def construct(build: Builder, node: Node) -> list[Any]:
    return [list(node.inputs)]


@rule("SequenceLength")
def length(build: Builder, node: Node) -> Value:
    return build.constant(len(node.inputs[0]))


@rule("SequenceAt")
def at(build: Builder, node: Node) -> Value:
    return node.inputs[0][node.constant(1).item()]


@rule("SequenceInsert")
def insert(build: Builder, node: Node) -> list[Any]:
    items = list(node.inputs[0])
    items.insert(node.constant(2, np.array(len(items))).item(), node.inputs[1])
    return [items]


@rule("SequenceErase")
def erase(build: Builder, node: Node) -> list[Any]:
    items = list(node.inputs[0])
    del items[node.constant(1, np.array(-1)).item()]
    return [items]


@rule("SplitToSequence")
def split_to_sequence(build: Builder, node: Node) -> list[Any]:
    x, axis = node.inputs[0], node.get("axis", 0)
    if node.input(1) is None and not node.get("keepdims", 1):
        return [build.unstack(x, axis)]
    sizes = node.constant(1, np.array(1))
    if sizes.ndim:
        return [build.apply(Node("Split", node.inputs, {"axis": axis}))]
    return [[build.slice(x, axis, start, start + int(sizes)) for start in range(0, x.shape[axis], sizes)]]


@rule("ConcatFromSequence")
def concat_from_sequence(build: Builder, node: Node) -> Value:
    parts, axis = node.inputs[0], node.get("axis")
    return build.stack(parts, axis) if node.get("new_axis") else build.Concat(*parts, axis=axis)


@rule("Optional", "OptionalGetElement")
def optional(build: Builder, node: Node) -> list[Any]:
    return [node.input(0)]


@rule("OptionalHasElement")
def has_element(build: Builder, node: Node) -> Value:
    return build.constant(node.input(0) is not None)
