"""Merging contractions that share an input, as attention's Q, K and V do, into one with all their columns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from korch.dialects.expr import Expr, extents, flatten, points, unflatten, var, walk
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import (
    apply,
    const,
    convert,
    offset_of,
    replace_loads,
    select,
    substitute,
    transform,
    unwidened,
    within,
)
from korch.dialects.tensor import Tensor
from korch.passes.rewrite.builder import Rewriter
from korch.passes.rewrite.linear import with_weights

_MAX_SIBLINGS = 4
_MAX_CPU_WORK = 1 << 20  # On a CPU, only a contraction this small takes less time than its dispatch.


@dataclass(frozen=True)
class _Sibling:
    """`output = epilogue`, in which `total` stands for the contraction plus `bias`. All are over its axes."""

    product: Contraction
    output: Tensor
    epilogue: Expr
    total: Expr
    bias: Expr
    origins: tuple[str, ...]


def merge_siblings(build: Rewriter) -> None:
    """One launch and one read of the input serve them all, so the result replaces the originals."""
    graph = build.graph
    readers, results = graph.consumers(), set(graph.results)
    families: dict[tuple[object, ...], list[_Sibling]] = defaultdict(list)
    for primitive in graph.primitives():
        product = with_weights(primitive)
        if product and _may_merge(build, primitive, product) and primitive.output not in results:
            only_readers = [each for each in readers[primitive.output] if each.output not in results]
            sibling = _with_epilogue(primitive, product, only_readers if len(readers[primitive.output]) == 1 else [])
            types = sibling.output.dtype, unwidened(product.right).dtype
            families[product.left, product.m, product.k, types].append(sibling)

    moved: dict[Tensor, Callable[[Sequence[Expr]], Expr]] = {}
    for family in families.values():
        for start in range(0, len(family) - 1, _MAX_SIBLINGS):
            moved |= _merge(build, family[start : start + _MAX_SIBLINGS])
    for tensor, choices in graph.producers.items():
        if any(each in moved for choice in choices for each in choice.inputs):
            graph.producers[tensor] = [replace(each, body=replace_loads(each.body, moved)) for each in choices]


def _may_merge(build: Rewriter, primitive: Primitive, product: Contraction) -> bool:
    pays = build.target.backend == "cuda" or primitive.work <= _MAX_CPU_WORK
    return pays and not primitive.output.constant and primitive.axes == (*product.m, *product.n)


def _with_epilogue(primitive: Primitive, product: Contraction, readers: Sequence[Primitive]) -> _Sibling:
    total = primitive.read()
    bare = _Sibling(product, primitive.output, total, total, const(-0.0, total.dtype), primitive.origins)
    if not readers or readers[0].kind != "elementwise":
        return bare
    reader, output = readers[0], readers[0].output
    accesses = [offset_of(access) for access in reader.loads if not access.data.constant]
    is_in_order = accesses == [flatten(reader.axes, output.shape)] and output.size == primitive.output.size
    if not is_in_order:
        return bare
    epilogue = reader.at(unflatten(offset_of(total), output.shape))
    uses = [expr for expr in walk(epilogue) if total in expr.args]
    if not uses:
        return bare
    sibling = replace(bare, output=output, epilogue=epilogue, origins=(*primitive.origins, *reader.origins))
    biases = [arg for arg in uses[0].args if reads_only_constants(arg) and arg.vars <= set(product.n)]
    has_bias = len(uses) == 1 and uses[0].op == "addf" and biases
    return replace(sibling, total=uses[0], bias=biases[0]) if has_bias else sibling


def _merge(build: Rewriter, family: Sequence[_Sibling]) -> dict[Tensor, Callable[[Sequence[Expr]], Expr]]:
    """How to read each sibling's output from the merged tensor."""
    product = family[0].product
    *starts, width = accumulate((points(each.product.n) for each in family), initial=0)
    column = var("column", width)

    def in_place(value: Expr, sibling: _Sibling, start: int) -> Expr:
        own = sibling.product.n
        return substitute(value, dict(zip(own, unflatten((column - start) % points(own), extents(own)))))

    def side_by_side(values: Sequence[Expr]) -> Expr:
        joined, *others = map(in_place, values, family, starts)
        for value, start in zip(others, starts[1:]):
            joined = select(within(column, start, width), value, joined)
        return joined

    build.origins = tuple(dict.fromkeys(origin for each in family for origin in each.origins))
    weights = build.store(side_by_side([unwidened(each.product.right) for each in family]), [*product.k, column])
    total = build.contract(product.left, convert(weights, product.right.dtype), product.k, [*product.m, column])
    merged = total
    if any(each.total.op == "addf" for each in family):
        bias = side_by_side([each.bias for each in family])
        merged = apply("addf", total, build.store(bias, [column]) if bias.vars else bias)
    merged = side_by_side([transform(each.epilogue, {each.total: merged}.get) for each in family])
    stored = total if merged is total else build.store(merged, [*product.m, column])

    def read(sibling: _Sibling, start: int, indices: Sequence[Expr]) -> Expr:
        offset = flatten(indices, sibling.output.shape)
        *rows, own = unflatten(offset, (*extents(product.m), points(sibling.product.n)))
        return substitute(stored, {**dict(zip(product.m, rows)), column: own + start})

    return {each.output: partial(read, each, start) for each, start in zip(family, starts)}
