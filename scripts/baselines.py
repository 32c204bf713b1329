"""Passes that take parts of korch away, for the ablations: greedy fusion, and a search with no recomputation."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.dialects.graph import Graph, tensor_blocks
from korch.dialects.ops import CANDIDATE, ops_named
from korch.dialects.primitive import Primitive
from korch.dialects.reader import read_graph
from korch.dialects.writer import write_graph
from korch.passes.base import Pass
from korch.passes.candidates import Identify, read_candidates, record_candidate
from korch.passes.candidates.forming import place
from korch.passes.candidates.growth import Candidate
from korch.passes.codegen.generator import Generator
from korch.passes.rewrite import Rewrite

Group = tuple[Primitive, ...]  # In the graph's order. Only the last is read from outside.


@dataclass(frozen=True)
class LayOut(Pass):
    """Channels last and packed operands, which our generator is written for, with no alternative left to choose."""

    name: ClassVar[str] = "lay-out"

    def apply(self, module: ir.Operation) -> None:
        Rewrite("channels-last,pack").apply(module)
        for block in tensor_blocks(module):
            graph = read_graph(block)
            graph.producers = {tensor: [replace(ways[-1], rule=None)] for tensor, ways in graph.producers.items()}
            write_graph(graph)


@dataclass(frozen=True)
class IdentifyWithoutRecomputation(Identify):
    """Drop each candidate that keeps to itself a tensor that another kernel needs too."""

    def apply(self, module: ir.Operation) -> None:
        super().apply(module)
        for block in tensor_blocks(module):
            graph = read_graph(block)
            readers, results = graph.consumers(), set(graph.results)
            for op, candidate in zip(ops_named(block, CANDIDATE), read_candidates(graph)):
                kept = {each.output for each in candidate.primitives}.difference(candidate.placement.outputs)
                if kept & results or any(each not in candidate.primitives for t in kept for each in readers[t]):
                    op.erase()


@dataclass(frozen=True)
class FuseGreedily(Pass):
    """Record the kernels of producer-consumer fusion as the only candidates."""

    name: ClassVar[str] = "fuse-greedily"
    generator: Generator
    whole_operators: bool

    def apply(self, module: ir.Operation) -> None:
        for block in tensor_blocks(module):
            fuser = _Fuser(read_graph(block), self.generator)
            if self.whole_operators:
                fuser.join_operators()
            fuser.fuse()
            with ir.InsertionPoint(block.operations[len(block.operations) - 1]):
                for group in fuser.groups():
                    record_candidate(_candidate(group))


def _candidate(group: Group) -> Candidate:
    return Candidate(group, place(group, [group[-1].output]))


class _Fuser:
    def __init__(self, graph: Graph, generator: Generator) -> None:
        self._generator = generator
        self._readers, self._results = graph.consumers(), set(graph.results)
        self._primitives = [each for each in graph.primitives() if not each.output.constant]
        self._group_of: dict[Primitive, Group] = {each: (each,) for each in self._primitives}
        self._operator_of = dict(self._group_of)

    def groups(self) -> list[Group]:
        return [self._group_of[each] for each in self._primitives if self._group_of[each][-1] is each]

    def join_operators(self) -> None:
        """Make one kernel of each operator. One that is refused whole, or is slower so, shares none with others."""
        operators: dict[str, list[Primitive]] = defaultdict(list)
        for primitive in self._primitives:
            # Fission has merged elementwise chains. Such a chain counts as the epilogue of its first operator.
            if primitive.origins:
                operators[primitive.origins[0]].append(primitive)
        for members in operators.values():
            # A padded or packed copy for a contraction stays a kernel of its own, as it does in libraries.
            first = next((place for place, each in enumerate(members) if each.contraction), 0)
            group = tuple(members[first:])
            self._operator_of.update(dict.fromkeys(group, group))
            is_closed = all(self._is_read_only_by(each, group) for each in group[:-1])
            if is_closed and self._estimate_us(group) < sum(self._estimate_us((each,)) for each in group):
                self._join(group)

    def fuse(self) -> None:
        """Fuse each group into the only one that reads it, from the inputs on, until nothing changes."""
        while sum(self._fuse_into_reader(group[-1]) for group in self.groups()):
            pass

    def _fuse_into_reader(self, root: Primitive) -> bool:
        if root.output in self._results:
            return False
        producer, consumer = self._group_of[root], self._group_of[self._readers[root.output][0]]
        # A contraction reads each operand many times, so it takes work after it and none before it.
        if not self._is_read_only_by(root, consumer) or any(each.contraction for each in consumer):
            return False
        fused = tuple(sorted((*producer, *consumer), key=lambda each: each.id))
        if len(fused) > Identify.max_primitives or self._cuts_an_operator(fused):
            return False
        if self._estimate_us(fused) >= self._estimate_us(producer) + self._estimate_us(consumer):
            return False
        self._join(fused)
        return True

    def _cuts_an_operator(self, group: Group) -> bool:
        operators = {self._operator_of[each] for each in group}
        return len(operators) > 1 and sum(map(len, operators)) > len(group)

    def _is_read_only_by(self, primitive: Primitive, group: Iterable[Primitive]) -> bool:
        return primitive.output not in self._results and set(self._readers[primitive.output]).issubset(group)

    def _join(self, group: Group) -> None:
        self._group_of.update(dict.fromkeys(group, group))

    def _estimate_us(self, group: Group) -> float:
        try:
            return self._generator.estimate_us(_candidate(group).placement.kernel)
        except Unsupported:
            return math.inf
