"""One shape for equal work: no views, no unit axes, no reshapes inside a body, nothing computed twice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from korch.dialects.expr import Expr, axes_of, extents, flatten, var, walk
from korch.dialects.graph import Graph
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.scalar import const, convert, load, offset_of, reduce, replace_loads, substitute
from korch.dialects.tensor import Tensor
from korch.passes.fission.closed_forms import as_one_load, with_bands, with_closed_forms

Reader = Callable[[Sequence[Expr]], Expr]


def normalize(graph: Graph) -> None:
    """Each primitive becomes a view of one in normal form, and its readers look through the view."""
    constants, results = cache(graph.value_of), set(graph.results)
    views: dict[Tensor, Reader] = {}
    known: dict[tuple[Expr, tuple[int, ...]], Tensor] = {}
    for source in graph.sources:
        if source.constant and (number := graph.uniform_value(source)) is not None:
            views[source] = Primitive(source, const(number, source.dtype)).at

    for primitive in graph.primitives():
        body = with_closed_forms(replace_loads(primitive.body, views), constants)
        primitive = replace(primitive, body=body)
        if not primitive.contraction and not primitive.output.constant:  # Weights are not worth reading for this.
            primitive = replace(primitive, body=with_bands(body, constants))
        if mended := as_one_load(primitive):
            primitive = replace(primitive, body=mended)
        stored = _before_widening(primitive, primitive.output in results)
        if not stored.is_view:
            shape, body, indices = _on_finest_axes(stored)
            if (body, shape) not in known:
                known[body, shape] = graph.define(shape, body, primitive.origins)
            tensor = known[body, shape]
            is_number = tensor.constant and not shape
            value = const(constants(tensor).item(), tensor.dtype) if is_number else load(tensor, indices)
            primitive = replace(primitive, body=convert(value, primitive.body.dtype))
        views[primitive.output] = primitive.at
        graph.producers[primitive.output] = [primitive]
    graph.sinks = [replace(sink, tensor=_stored(graph, sink.tensor)) for sink in graph.sinks]


def _before_widening(primitive: Primitive, is_result: bool) -> Primitive:
    """Readers do better to load narrow values that were only moved: tensor cores take them as they are."""
    if primitive.body.op != "extf" or primitive.output.constant:
        return primitive
    narrow = replace(primitive, body=primitive.body.args[0])
    return narrow if narrow.is_view or (narrow.kind == "layout" and not is_result) else primitive


def _stored(graph: Graph, tensor: Tensor) -> Tensor:
    """A result that is a reshape needs no primitive. Any other view is a copy."""
    view = graph.producer(tensor)
    if view is None:
        return tensor
    if view.body.op == "load" and view.body.data.size == tensor.size:
        in_order = flatten(view.axes, tensor.shape)
        if offset_of(view.body) is in_order:
            return view.body.data
    if reads_only_constants(view.body) == tensor.constant:
        return tensor
    return graph.define(tensor.shape, view.body, view.origins)


def _on_finest_axes(primitive: Primitive) -> tuple[tuple[int, ...], Expr, list[Expr]]:
    """Drop the axes that the body ignores, and split those that it takes apart with `//` and `%`.

    Gives the new shape, the new body, and where in it each element of the old output lies.
    """
    body = primitive.body.args[0] if primitive.reduced else primitive.body
    # Each variable, with its value in terms of the old ones.
    parallel = {axis: axis for axis in primitive.axes if axis in body.vars}
    reduced = list(primitive.reduced)
    while split := _next_split(body):
        whole, step = split
        outer, inner = var(f"{whole}o", whole.extent // step), var(f"{whole}i", step)
        body = substitute(body, {whole: outer * step + inner})
        if whole in parallel:
            parts = {whole: {outer: parallel[whole] // step, inner: parallel[whole] % step}}
            parallel = {new: at for old in parallel for new, at in parts.get(old, {old: parallel[old]}).items()}
        else:
            reduced = [new for old in reduced for new in ((outer, inner) if old is whole else (old,))]
    if reduced:
        body = reduce(primitive.body.data[0], body, reduced)
    shape = extents(parallel)
    return shape, substitute(body, dict(zip(parallel, axes_of(shape)))), list(parallel.values())


def _next_split(body: Expr) -> tuple[Expr, int] | None:
    for expr in walk(body):
        if expr.op == "mod" and expr.args[0].op == "var" and expr.args[0].extent % expr.data == 0:
            return expr.args[0], expr.data
    return None
