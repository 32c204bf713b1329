"""The primitive graph: a view of one block of a module."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from iree.compiler import ir

from korch.dialects.constants import constant_attribute, read_array
from korch.dialects.evaluate import evaluate
from korch.dialects.expr import Expr
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.tensor import Tensor


@dataclass(frozen=True)
class Sink:
    """A value that an op outside the graph reads. `tensor` has its elements in order, maybe under another shape."""

    user: ir.Operation
    value: ir.Value
    tensor: Tensor


@dataclass
class Graph:
    """Primitives between the values that they take from the rest of the block and those that they give to it."""

    block: ir.Block
    # A tensor's first producer is the original. Any others are what rewrites offer in its place.
    producers: dict[Tensor, list[Primitive]] = field(default_factory=dict)
    sources: dict[Tensor, ir.Value] = field(default_factory=dict)
    sinks: list[Sink] = field(default_factory=list)
    ranks: dict[Tensor, int] = field(default_factory=dict)  # Places in the block, of the tensors that were read.
    covered: list[ir.Operation] = field(default_factory=list)  # The ops that the primitives stand for.
    left_out: list[tuple[ir.Operation, str]] = field(default_factory=list)  # Ops that a rule refused, and why.
    tensor_count: int = 0

    def new_tensor(self, shape: Iterable[int], dtype: str, constant: bool = False) -> Tensor:
        self.tensor_count += 1
        return Tensor(self.tensor_count, tuple(shape), dtype, constant)

    def define(self, shape: Iterable[int], body: Expr, origins: tuple[str, ...] = ()) -> Tensor:
        """Add a primitive whose body is written over `axes_of(shape)`."""
        output = self.new_tensor(shape, body.dtype, reads_only_constants(body))
        self.producers[output] = [Primitive(output, body, origins)]
        return output

    @property
    def results(self) -> list[Tensor]:
        return list(dict.fromkeys(sink.tensor for sink in self.sinks))

    def producer(self, tensor: Tensor) -> Primitive | None:
        return self.producers[tensor][0] if tensor in self.producers else None

    def needed_for(self, tensors: Iterable[Tensor], known: Container[Tensor] = ()) -> list[Tensor]:
        """The computed tensors that `tensors` may depend on, themselves included, each after its inputs."""
        order: list[Tensor] = []
        seen: set[Tensor] = set()
        stack = [(tensor, False) for tensor in reversed(list(tensors))]
        while stack:
            tensor, expanded = stack.pop()
            if expanded:
                order.append(tensor)
            elif tensor in self.producers and tensor not in seen and tensor not in known:
                seen.add(tensor)
                inputs = [each for primitive in self.producers[tensor] for each in primitive.inputs]
                # Oldest first keeps the model's own order, in which a skip connection precedes its branch.
                stack += [(tensor, True), *((each, False) for each in sorted(inputs, key=lambda t: -t.id))]
        return order

    def primitives(self) -> list[Primitive]:
        """The live primitives, each after those that it reads."""
        return [primitive for tensor in self.needed_for(self.results) for primitive in self.producers[tensor]]

    def consumers(self) -> dict[Tensor, list[Primitive]]:
        users = defaultdict(list)
        for primitive in self.primitives():
            for tensor in primitive.inputs:
                users[tensor].append(primitive)
        return users

    def uniform_value(self, source: Tensor) -> float | None:
        """The one value that a constant source has everywhere, if that shows without reading all of it."""
        attribute = constant_attribute(self.sources[source])
        if source.size == 1 or (isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat):
            return read_array(attribute).item(0)
        return None

    def value_of(self, tensor: Tensor) -> np.ndarray:
        """The elements of a constant tensor. Work on constants waits until here, as most of it is never chosen."""
        values: dict[Tensor, np.ndarray] = {}

        def fetch(each: Tensor) -> np.ndarray:
            if each not in values:
                values[each] = read_array(constant_attribute(self.sources[each]))
            return values[each]

        for each in self.needed_for([tensor]):
            values[each] = evaluate(self.producers[each][0], fetch)
        return fetch(tensor)


def tensor_blocks(op: ir.Operation) -> Iterator[ir.Block]:
    """The blocks that may hold primitives: those of functions, and of the control flow inside them."""
    for region in op.regions:
        for block in region.blocks:
            if op.name != "builtin.module":
                yield block
            for inner in [each.operation for each in block.operations]:
                if inner.name in ("builtin.module", "func.func", "util.func", "scf.if", "scf.for", "scf.while"):
                    yield from tensor_blocks(inner)
