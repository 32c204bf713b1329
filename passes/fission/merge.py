"""Merging single-use elementwise chains, so that the search does not spend itself on cuts that never pay."""

from korch.dialects.expr import walk
from korch.dialects.graph import Graph
from korch.dialects.primitive import Primitive, covers_once
from korch.dialects.scalar import replace_loads

MAX_INPUTS = 12  # Of a primitive. IREE gives a CUDA kernel 16 buffers, and a rewrite may need some.
_MAX_BODY_NODES = 200  # Keeps the time linear in a chain's length.


def merge_chains(graph: Graph) -> None:
    readers, results = graph.consumers(), set(graph.results)
    for consumer in graph.primitives():
        if consumer.output.constant or consumer.contraction:
            continue
        for tensor in consumer.inputs:
            producer = graph.producer(tensor)
            is_private = len(readers[tensor]) == 1 and tensor not in results and not tensor.constant
            if producer and is_private and _belongs_in(producer, consumer):
                consumer = consumer.with_body(replace_loads(consumer.body, {tensor: producer.at}), producer)
        graph.producers[consumer.output] = [consumer]


def _belongs_in(producer: Primitive, consumer: Primitive) -> bool:
    accesses = [access for access in consumer.loads if access.data == producer.output]
    if producer.reduced or len(accesses) != 1 or len({*producer.inputs, *consumer.inputs}) - 1 > MAX_INPUTS:
        return False
    if consumer.kind == producer.kind == "layout":
        # A patchwork is mended only when it is whole, and a pad of eight pieces is larger than any chain.
        return _size(producer) + _size(consumer) <= 3 * _MAX_BODY_NODES
    is_one_to_one = covers_once(accesses[0].args, producer.output.shape, consumer.domain)
    is_slice = consumer.work < producer.work
    return (is_one_to_one or is_slice) and _size(producer) + _size(consumer) <= _MAX_BODY_NODES


def _size(primitive: Primitive) -> int:
    return sum(1 for _ in walk(primitive.body))
