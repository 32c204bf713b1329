"""The one writer: from a primitive graph back into its block."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from iree.compiler import ir

from korch.dialects.graph import Graph
from korch.dialects.ops import EITHER, attribute_text
from korch.dialects.primitive_text import location_text, primitive_text
from korch.dialects.tensor import Tensor

_MARK = "korch.mark"


def value_name(tensor: Tensor) -> str:
    return f"%{tensor}"


def splice(sources: Mapping[Tensor, ir.Value], pieces: Sequence[tuple[ir.Operation, str, ir.Value, str]]) -> None:
    """Insert text into a block. A piece is the op to precede, its text, an old value and the name of its successor."""
    arguments = ", ".join(f"{value_name(tensor)}: {value.type}" for tensor, value in sources.items())
    body = "\n".join(f'{text}\n"{_MARK}"({name}) : ({old.type}) -> ()' for _, text, old, name in pieces)
    parsed = ir.Operation.parse(f'"{_MARK}"() ({{ ^bb0({arguments}):\n{body}\n"{_MARK}"() : () -> () }}) : () -> ()')
    block = parsed.regions[0].blocks[0]
    for argument, value in zip(block.arguments, sources.values()):
        argument.replace_all_uses_with(value)
    ops = iter([op.operation for op in block.operations])
    replacements = []
    for user, _, old, _ in pieces:
        while (op := next(ops)).name != _MARK:
            op.move_before(user)
        replacements.append((old, op))
    for old, mark in replacements:
        old.replace_all_uses_with(mark.operands[0])
        mark.erase()


def erase(ops: Iterable[ir.Operation], block: ir.Block) -> None:
    """Erase ops that are given in order, and then the constants and empty tensors that nothing reads."""
    for op in reversed(list(ops)):
        op.erase()
    for op in [each.operation for each in block.operations]:
        if op.name in ("arith.constant", "tensor.empty") and not any(True for _ in op.result.uses):
            op.erase()


def rewrite_block(graph: Graph, text_for: Callable[[Tensor], str]) -> None:
    """Replace the ops that the graph covers. `text_for` gives what is still missing to define a result."""
    pieces = []
    for number, sink in enumerate(graph.sinks):
        text, name = text_for(sink.tensor), value_name(sink.tensor)
        if sink.tensor.type != str(sink.value.type):
            text += (
                f"\n%sink{number} = flow.tensor.reshape {name} : {sink.tensor.type} -> {sink.value.type} loc(unknown)"
            )
            name = f"%sink{number}"
        pieces.append((sink.user, text, sink.value, name))
    splice(graph.sources, pieces)
    erase(graph.covered, graph.block)


class PrimitiveWriter:
    """Gives the text of each primitive once, just before it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._written: set[Tensor] = set()
        self.numbers = itertools.count()

    def __call__(self, result: Tensor) -> str:
        missing = self._graph.needed_for([result], self._written)
        self._written.update(missing)
        return "\n".join(map(self._define, self._with_companions_together(missing)))

    def _with_companions_together(self, order: Sequence[Tensor]) -> list[Tensor]:
        """A second pass over a reduction's operand goes before other readers of the first, to share its kernel."""
        places = {tensor: (place, 0) for place, tensor in enumerate(order)}
        for tensor in order:
            second, *others = self._graph.producers[tensor]
            for first in (self._graph.producers[each][0] for each in second.inputs if each in places):
                if (
                    second.reduced
                    and first.reduced
                    and not others
                    and {*second.inputs} == {first.output, *first.inputs}
                ):
                    places[tensor] = places[first.output][0], places[first.output][1] + 1
        return sorted(order, key=places.__getitem__)

    def _define(self, tensor: Tensor) -> str:
        choices, name = self._graph.producers[tensor], value_name(tensor)
        if len(choices) == 1:
            return primitive_text(choices[0], name, value_name, next(self.numbers))
        names = [f"{name}_way{position}" for position in range(len(choices))]
        texts = [primitive_text(choice, each, value_name, next(self.numbers)) for choice, each in zip(choices, names)]
        rules = attribute_text({"rules": [choice.rule for choice in choices[1:]]})
        signature = f"({', '.join([tensor.type] * len(choices))}) -> {tensor.type}"
        either = f'{name} = "{EITHER}"({", ".join(names)}) {rules} : {signature} {location_text(choices[0].origins)}'
        return "\n".join([*texts, either])


def write_graph(graph: Graph) -> None:
    """Make the block say what the graph says. The graph is stale afterwards."""
    rewrite_block(graph, PrimitiveWriter(graph))
