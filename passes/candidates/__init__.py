"""Identifying candidate kernels."""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.graph import Graph, tensor_blocks
from korch.dialects.ops import CANDIDATE, attribute_data, attribute_text, ops_named
from korch.dialects.reader import read_graph
from korch.passes.base import Pass
from korch.passes.candidates.forming import place
from korch.passes.candidates.growth import Candidate, CandidateGrower


@dataclass(frozen=True)
class Identify(Pass):
    """Record each convex set of primitives that could run as one kernel."""

    name: ClassVar[str] = "korch-identify"
    max_primitives: int = 10  # The number of sets grows fast with this.

    def apply(self, module: ir.Operation) -> None:
        for block in tensor_blocks(module):
            for stale in ops_named(block, CANDIDATE):
                stale.erase()
            candidates = list(CandidateGrower(read_graph(block), self.max_primitives))
            with ir.InsertionPoint(block.operations[len(block.operations) - 1]):
                for candidate in candidates:
                    record_candidate(candidate)


def record_candidate(candidate: Candidate) -> None:
    placement = candidate.placement
    fields = {
        "primitives": [primitive.id for primitive in candidate.primitives],
        "outputs": [primitive.id for primitive in candidate.primitives if primitive.output in placement.outputs],
        "form": placement.kernel.form,
        "key": placement.kernel.key,
    }
    ir.Operation.create(
        CANDIDATE, attributes={name: ir.Attribute.parse(attribute_text(fields[name])) for name in fields}
    )


def read_candidates(graph: Graph) -> list[Candidate]:
    by_id = {primitive.id: primitive for primitive in graph.primitives()}
    candidates = []
    for op in ops_named(graph.block, CANDIDATE):
        primitives = tuple(by_id[number] for number in attribute_data(op.attributes["primitives"]))
        outputs = [by_id[number].output for number in attribute_data(op.attributes["outputs"])]
        candidates.append(Candidate(primitives, place(primitives, outputs)))
    return candidates
