"""Listing candidates: connected sets of primitives, grown backward from each root."""

from collections.abc import Iterator
from dataclasses import dataclass

from korch.dialects.errors import Unsupported
from korch.dialects.graph import Graph
from korch.dialects.primitive import Primitive, covers_once
from korch.dialects.tensor import Tensor
from korch.passes.candidates.forming import Placement, place

_MAX_SIDE_OUTPUTS = 2
_MAX_RECOMPUTED = 3
MAX_BUFFERS = 24  # IREE binds at most 32 to a dispatch.
_MAX_PER_ROOT = 48


@dataclass(frozen=True)
class Candidate:
    primitives: tuple[Primitive, ...]  # The root is last.
    placement: Placement


@dataclass(frozen=True)
class _Growing:
    members: tuple[Primitive, ...]  # Each ranks below the next.
    outputs: tuple[Tensor, ...]
    recomputed: tuple[Tensor, ...] = ()  # Members that another kernel may have to compute too.


class CandidateGrower:
    """Members are added in falling rank, so each set is met once, and one that cannot be a kernel ends its branch.

    Every input of a candidate ranks below every output. That makes it convex and keeps plans free of cycles.
    """

    def __init__(self, graph: Graph, max_primitives: int) -> None:
        self._graph = graph
        self._max_primitives = max_primitives
        self._readers = graph.consumers()
        self._results = set(graph.results)
        self._tied = set(filter(self._is_tied, graph.producers))

    def __iter__(self) -> Iterator[Candidate]:
        for root in self._graph.primitives():
            if not root.output.constant:
                yield from self._from_root(root)

    def _from_root(self, root: Primitive) -> Iterator[Candidate]:
        level, count = [_Growing((root,), (root.output,))], 0
        while level:
            larger: list[_Growing] = []
            for growing in level:
                try:
                    placement = place(growing.members, growing.outputs)
                except Unsupported:
                    continue
                is_alone = len(growing.members) == 1
                if not is_alone and len(placement.inputs) + len(placement.outputs) > MAX_BUFFERS:
                    continue
                if is_alone or self._is_complete(placement):
                    count += 1
                    yield Candidate(growing.members, placement)
                if len(growing.members) < self._max_primitives and root.output not in self._tied:
                    larger += self._grow(growing, placement)
            larger.sort(key=_promise)
            level = larger[: max(_MAX_PER_ROOT - count, _MAX_PER_ROOT // 4) // 2]

    def _is_complete(self, placement: Placement) -> bool:
        lowest = min(map(self._rank, placement.outputs))
        return all(self._rank(each) < lowest and each not in self._tied for each in placement.inputs)

    def _rank(self, tensor: Tensor) -> int:
        return -1 if tensor.constant else self._graph.ranks[tensor]

    def _is_tied(self, tensor: Tensor) -> bool:
        """Whether its only reader adds a bias, scales a sum or the like, which is free in the kernel that writes it."""
        readers = self._readers[tensor]
        if tensor.constant or tensor in self._results or len(readers) != 1:
            return False
        accesses = [access for access in readers[0].loads if not access.data.constant]
        is_plain = readers[0].kind == "elementwise" and len(accesses) == 1
        return (
            is_plain
            and accesses[0].args == readers[0].axes
            and covers_once(accesses[0].args, tensor.shape, readers[0].axes)
        )

    def _grow(self, growing: _Growing, placement: Placement) -> Iterator[_Growing]:
        inputs = sorted((each for each in placement.inputs if not each.constant), key=self._rank, reverse=True)
        lowest_output = min(map(self._rank, growing.outputs))
        for tensor in inputs:
            if self._rank(tensor) < self._rank(growing.members[0].output):
                for producer in self._graph.producers.get(tensor, ()):
                    if _is_worth_chaining(producer, growing.members):
                        yield from self._with(growing, producer, inputs)
            if tensor in self._tied or self._rank(tensor) > lowest_output:
                return  # Leaving this one out would make every larger set incomplete.

    def _with(self, growing: _Growing, producer: Primitive, inputs: list[Tensor]) -> Iterator[_Growing]:
        members, tensor = (producer, *growing.members), producer.output
        computed = {member.output for member in members}.difference(growing.recomputed)
        if not self._is_read_outside(tensor, computed, self._rank(members[-1].output), inputs):
            yield _Growing(members, growing.outputs, growing.recomputed)
            return
        if tensor == inputs[0] and len(growing.outputs) <= _MAX_SIDE_OUTPUTS and not producer.is_view:
            yield _Growing(members, (tensor, *growing.outputs), growing.recomputed)
        if _is_worth_recomputing(producer) and len(growing.recomputed) < _MAX_RECOMPUTED:
            yield _Growing(members, growing.outputs, (tensor, *growing.recomputed))

    def _is_read_outside(self, tensor: Tensor, computed: set[Tensor], last: int, inputs: list[Tensor]) -> bool:
        """Readers that only serve other ways to compute the members do not count."""
        pending, seen = [tensor], {tensor}
        while pending:
            current = pending.pop()
            if current in self._results or self._rank(current) > last or (current != tensor and current in inputs):
                return True
            outside = {reader.output for reader in self._readers[current]} - computed - seen
            seen |= outside
            pending += outside
        return False


def _promise(growing: _Growing) -> tuple[int, int, int]:
    """Where branches multiply, the sets go on that leave the least in memory, and then those with least to multiply."""
    products = sum(each.work for each in growing.members if each.contraction)
    return len(growing.recomputed) + len(growing.outputs), -growing.members[0].output.size, products


def _is_worth_recomputing(primitive: Primitive) -> bool:
    """Never a reduction, nor work that reads much more than it would write."""
    read = sum(tensor.size for tensor in primitive.inputs if not tensor.constant)
    return not primitive.reduced and (primitive.kind == "layout" or read < 2 * primitive.output.size)


def _is_worth_chaining(producer: Primitive, members: tuple[Primitive, ...]) -> bool:
    """Two contractions share a kernel only to keep a tensor out of memory that outweighs their right operands."""
    contractions = [each.contraction for each in (producer, *members) if each.contraction]
    if not producer.contraction or len(contractions) == 1:
        return True
    weights = sum(tensor.size for each in (producer, *members) for tensor in each.inputs if tensor.constant)
    has_weights = all(
        any(tensor.constant for tensor in each.inputs) for each in (producer, *members) if each.contraction
    )
    has_none = not any(tensor.constant for each in (producer, *members) if each.contraction for tensor in each.inputs)
    return len(contractions) == 2 and (has_none or (has_weights and producer.output.size >= weights))
