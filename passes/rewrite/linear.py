"""Rewrites that follow from a contraction being linear in its left operand."""

from collections.abc import Callable
from functools import reduce as fold
from itertools import pairwise

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, axes_of, points, var, walk
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import apply, is_const, load, loads, rebuild, rounded, substitute, unwidened
from korch.passes.rewrite.builder import Rewriter

_MAX_PIECES = 8


def with_weights(primitive: Primitive) -> Contraction | None:
    product = primitive.contraction
    return product if product and reads_only_constants(product.right) else None


def distribute_over_concat(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A contraction of a concatenation is the sum of the contractions of its parts."""
    product = with_weights(primitive)
    producer = product and build.operand(product.left)
    if not product or not producer or len(producer.inputs) < 2 or producer.reduced:
        return None
    left = build.look_through(product.left) or product.left
    guards = [expr for expr in walk(left) if expr.op == "within" and expr.args[0] in product.k]
    if len({guard.args[0] for guard in guards}) != 1:
        return None
    k = guards[0].args[0]
    cuts = sorted({0, k.extent, *(cut for guard in guards for cut in guard.data)})
    if len(cuts) - 1 > _MAX_PIECES:
        return None
    pieces = []
    for start, stop in pairwise(cuts):
        part = var("part", stop - start)
        operand, weights = (substitute(side, {k: part + start}) for side in (left, product.right))
        summed = [part if each is k else each for each in product.k]
        if operand.op not in ("load", "extf", "const"):
            operand = build.store(operand, [*product.batch, *product.m, *summed])
        pieces.append(build.contract(operand, weights, summed, primitive.axes))
    return fold(lambda total, piece: apply("addf", total, piece), pieces)


def _pushed_in(value: Expr, product: Contraction, leaf: Callable[[Expr], Expr]) -> Expr:
    """The contraction of a linear combination, as the same combination of what `leaf` makes of each term."""
    varying = [not arg.vars.isdisjoint(product.k) for arg in value.args]
    is_linear = (
        (value.op in ("addf", "subf") and all(varying))
        or (value.op == "mulf" and sum(varying) == 1)
        or (value.op == "divf" and varying == [True, False])
        or (
            value.op == "select"
            and not varying[0]
            and all(v or is_const(a, 0) for v, a in zip(varying[1:], value.args[1:]))
        )
    )
    if not is_linear:
        return leaf(value)
    return rebuild(
        value, [_pushed_in(arg, product, leaf) if varies else arg for arg, varies in zip(value.args, varying)]
    )


def contract_before_resize(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Mixing channels commutes with interpolating pixels, so it is done where there are fewer of them."""
    product = with_weights(primitive)
    if not product or product.batch:
        return None

    def at_low_resolution(term: Expr) -> Expr:
        access = unwidened(term)
        if access.op != "load" or access.data.constant:
            raise Unsupported
        pixels = dict(enumerate(axes_of(access.data.shape, "pixel")))
        for position, index in enumerate(access.args):
            if not index.vars.isdisjoint(product.k):
                if not index.vars <= set(product.k):
                    raise Unsupported
                del pixels[position]
        if points(pixels.values()) >= points(product.m):
            raise Unsupported
        whole = load(access.data, [pixels.get(position, index) for position, index in enumerate(access.args)])
        operand = whole if term is access else rebuild(term, [whole])
        small = build.contract(operand, product.right, product.k, [*pixels.values(), *product.n])
        return substitute(
            small, {pixel: access.args[position] for position, pixel in pixels.items() if pixel.op == "var"}
        )

    for left in (product.left, build.left_operand(product)):
        try:
            return _pushed_in(left, product, at_low_resolution)
        except Unsupported:
            continue
    return None


def merge_in_a_row(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Two weight matrices with at most a bias between them are one."""
    product = with_weights(primitive)
    if not product or product.batch:
        return None
    left = build.left_operand(product)
    terms = left.args if left.op == "addf" else (left,)
    biases = [term for term in terms if reads_only_constants(term) and term.vars <= set(product.k)]
    accesses = [term for term in terms if term.op == "load" and not term.data.constant]
    producer = build.graph.producer(accesses[0].data) if len(accesses) == 1 == len(terms) - len(biases) else None
    inner = producer and with_weights(producer)
    if not producer or not inner or inner.batch or product.narrow_type not in (None, inner.narrow_type):
        return None
    first = axes_of((variable.extent for variable in inner.k), "first")
    values = dict(zip(inner.k, first)) | dict(zip(producer.axes, accesses[0].args))
    operand, weights = (substitute(side, values) for side in (inner.left, inner.right))
    is_separable = operand.vars.isdisjoint(product.k) and weights.vars.isdisjoint(product.m)
    if not is_separable or points(first) * primitive.output.size >= producer.work + primitive.work:
        return None
    merged = build.contract(weights, product.right, product.k, [*first, *product.n])
    total = build.contract(operand, rounded(merged, product.narrow_type), first, primitive.axes)
    return apply("addf", total, build.contract(biases[0], product.right, product.k, product.n)) if biases else total


def divide_afterwards(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A softmax's division moves past the contraction that follows, where there are fewer values to divide."""
    product = primitive.contraction
    left = product and build.look_through(product.left)
    if not product or not left:
        return None
    wrappers = []
    while left.op in ("extf", "truncf"):
        wrappers.append(left)
        left = left.args[0]
    if left.op != "divf" or not left.args[1].vars.isdisjoint(product.k) or not _is_share(build, *left.args):
        return None
    weights, total = left.args
    for wrapper in reversed(wrappers):
        weights = rebuild(wrapper, [weights])
    return apply("divf", build.contract(weights, product.right, product.k, primitive.axes), total)


def _is_share(build: Rewriter, part: Expr, total: Expr) -> bool:
    """Whether `part` is an exponential less its maximum, so at most 1. Anything larger could overflow undivided."""
    producer = build.operand(part) if part.op == "load" else None
    if not producer or producer.body.op != "exp" or producer.body.args[0].op != "subf" or not loads(total):
        return False
    peak = build.operand(producer.body.args[0].args[1])
    return peak is not None and peak.body.op == "reduce" and peak.body.data[0] in ("maximumf", "maxnumf")
