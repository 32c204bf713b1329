"""Writing a plan into the IR as `korch.kernel` regions."""

from collections.abc import Sequence
from dataclasses import dataclass

from korch.dialects.graph import Graph
from korch.dialects.ops import CANDIDATE, KERNEL, attribute_text, ops_named
from korch.dialects.primitive_text import location_text, primitive_text
from korch.dialects.tensor import Tensor
from korch.dialects.writer import PrimitiveWriter, rewrite_block, value_name
from korch.passes.candidates.growth import Candidate
from korch.passes.codegen.generator import Implementation


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    implementation: Implementation
    latency_us: float
    members: tuple["Choice", ...] = ()  # Of a group, as they would run apart.

    @property
    def origins(self) -> list[str]:
        return list(dict.fromkeys(origin for each in self.candidate.primitives for origin in each.origins))


class _PlanWriter:
    """Gives the kernels in launch order, up to the one that writes a result. Work on constants stays outside them."""

    def __init__(self, graph: Graph, plan: Sequence[Choice]) -> None:
        self._graph, self._plan = graph, iter(enumerate(plan))
        self._constants = PrimitiveWriter(graph)
        self._written: set[Tensor] = set()

    def __call__(self, result: Tensor) -> str:
        if result.constant or result not in self._graph.producers:
            return self._constants(result)
        texts = []
        while result not in self._written:
            number, choice = next(self._plan)
            texts += [self._constants(each) for each in choice.candidate.placement.inputs if each.constant]
            texts.append(self._kernel(number, choice))
        return "\n".join(texts)

    def _kernel(self, number: int, choice: Choice) -> str:
        primitives, placement = choice.candidate.primitives, choice.candidate.placement
        inner = {primitive.output: f"%k{number}_{primitive.output}" for primitive in primitives}
        body = [
            primitive_text(each, inner[each.output], lambda tensor: inner.get(tensor, value_name(tensor)), each.id)
            for each in primitives
        ]
        # Two kernels may both write a tensor. Its readers take the first.
        results = [f"{inner[each]}_again" if each in self._written else value_name(each) for each in placement.outputs]
        self._written.update(placement.outputs)
        types = ", ".join(tensor.type for tensor in placement.outputs)
        attributes = {
            "form": placement.kernel.form,
            "generator": choice.implementation.generator,
            "config": choice.implementation.config,
            "latency_us": float(choice.latency_us),
        }
        return "\n".join(
            [
                f'{", ".join(results)} = "{KERNEL}"() ({{',
                *body,
                f"flow.return {', '.join(inner[tensor] for tensor in placement.outputs)} : {types} loc(unknown)",
                f"}}) {attribute_text(attributes)} : () -> ({types}) {location_text(choice.origins)}",
            ]
        )


def write_plan(graph: Graph, plan: Sequence[Choice]) -> None:
    for op in ops_named(graph.block, CANDIDATE):
        op.erase()
    rewrite_block(graph, _PlanWriter(graph, plan))
