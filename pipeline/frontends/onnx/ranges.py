"""Finds which values are valid for a model's inputs, from the ops that read them."""

from collections.abc import Iterator, Sequence

from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.frontends.onnx.graph import Node, Step, Value
from korch.pipeline.frontends.samples import Range

# Their results hold the values of their operands.
CARRIERS = frozenset({"CastLike", "Concat", "Expand", "Gather", "Max", "Min", "Reshape", "Slice", "Transpose"})
POSITIVE: Range = (1, 8)


def valid_ranges(steps: Sequence[Step]) -> dict[Value, Range]:
    ranges: dict[Value, Range] = {}
    for step in reversed(steps):
        needs = list(_needs(step.node))
        if step.node.op_type in CARRIERS and step.outputs[0] in ranges:
            carried = step.node.inputs[:1] if step.node.op_type == "Gather" else step.node.inputs
            needs += [(value, ranges[step.outputs[0]]) for value in carried]
        for value, (low, high) in needs:
            old_low, old_high = ranges.get(value, (low, high))
            if max(low, old_low) < min(high, old_high):
                ranges[value] = (max(low, old_low), min(high, old_high))
    return ranges


def _needs(node: Node) -> Iterator[tuple[Value, Range]]:
    match node.op_type:
        case "Gather" | "GatherElements" | "ScatterElements":
            yield node.inputs[1], (0, node.inputs[0].shape[node.get("axis", 0)])
        case "Div" | "Mod":
            yield node.inputs[1], POSITIVE
        case "Log" | "Sqrt" | "Reciprocal" | "Acosh":
            yield node.inputs[0], POSITIVE
        case "Asin" | "Acos" | "Atanh" if is_float(node.inputs[0].dtype):
            yield node.inputs[0], (-0.9, 0.9)
