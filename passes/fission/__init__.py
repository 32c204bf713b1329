"""Operator fission."""

import math
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.graph import tensor_blocks
from korch.dialects.ops import LEFT_TO_IREE
from korch.dialects.reader import GraphReader
from korch.dialects.writer import write_graph
from korch.passes.base import Pass
from korch.passes.fission.merge import merge_chains
from korch.passes.fission.normalize import normalize
from korch.passes.fission.rules import rule_for


@dataclass(frozen=True)
class Fission(Pass):
    """Split operators into primitives. An op with no rule stays, marked with the reason, and IREE compiles it."""

    name: ClassVar[str] = "korch-fission"
    merge: bool = True  # Join the elementwise chains that no good plan would cut.

    def apply(self, module: ir.Operation) -> None:
        for block in tensor_blocks(module):
            graph = GraphReader(block).read(rule_for)
            for op, reason in graph.left_out:
                op.attributes[LEFT_TO_IREE] = ir.StringAttr.get(reason)
            normalize(graph)
            # Merging can reveal a shredded pad, and mending that leaves its operand with a single reader.
            before = math.inf
            while self.merge and (count := len(graph.primitives())) < before:
                before = count
                merge_chains(graph)
                normalize(graph)
            write_graph(graph)
