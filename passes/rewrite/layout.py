"""Channels last: a contraction with weights writes its output channels innermost, and its readers follow."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from korch.dialects.expr import Expr, points
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.scalar import reduce, replace_loads
from korch.dialects.tensor import Tensor
from korch.passes.rewrite.builder import Rewriter, in_memory_order


def lay_out_channels_last(build: Rewriter) -> None:
    graph, results = build.graph, set(build.graph.results)
    moved: dict[Tensor, Callable[[Sequence[Expr]], Expr]] = {}
    for primitive in graph.primitives():
        if primitive.output.constant:
            continue
        primitive = replace(primitive, body=replace_loads(primitive.body, moved))
        if primitive.reduced:
            term = primitive.body.args[0]
            read = primitive.contraction.left if primitive.contraction else term
            primitive = replace(
                primitive, body=reduce(primitive.body.data[0], term, in_memory_order(read, primitive.reduced))
            )
        order = _best_order(primitive)
        # A result keeps its layout. Where that is only a store's business, no copy is added for it.
        if order != list(primitive.axes) and (primitive.reduced or primitive.output not in results):
            build.origins = primitive.origins
            primitive = replace(primitive, body=build.store(primitive.body, order))
            moved[primitive.output] = primitive.at
        graph.producers[primitive.output] = [primitive]


def _best_order(primitive: Primitive) -> list[Expr]:
    product = primitive.contraction
    if product is None or not reads_only_constants(product.right):
        return list(primitive.axes) if product else in_memory_order(primitive.body, primitive.axes)
    rows = in_memory_order(product.left, product.m)
    # The groups of a convolution belong with its channels.
    order = [*rows, *product.batch, *product.n]
    return (
        order if points(order) == primitive.output.size and len(order) == len(primitive.axes) else list(primitive.axes)
    )
