"""Splitting a norm between its neighbours: its statistics go to the kernel before, its scaling to the one after."""

from dataclasses import dataclass, field

from korch.dialects.expr import Expr, points, walk
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import apply, const, reduce, rounded, unwidened
from korch.dialects.tensor import NARROW_FLOATS
from korch.passes.rewrite.builder import Rewriter
from korch.passes.rewrite.linear import with_weights
from korch.passes.rewrite.splitting import row_blocks, store_partials


def _centred(build: Rewriter, value: Expr, summed: tuple[Expr, ...]) -> tuple[Expr, Expr] | None:
    """`(x, mean)`, if `value` is a tensor's element less something that is the same throughout the sum."""
    difference = build.look_through(value) if value.op == "load" else value
    if difference is None or difference.op != "subf":
        return None
    x, mean = difference.args
    return (x, mean) if x.op in ("load", "extf") and mean.vars.isdisjoint(summed) else None


def split_variance(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Chan's formula. Each block sums the squares about its own mean, and so need not wait for the whole mean."""
    blocks = row_blocks(build, primitive) if primitive.reduced else None
    if blocks is None or primitive.body.data[0] != "addf":
        return None
    square = primitive.body.args[0]
    is_square = square.op == "mulf" and square.args[0] is square.args[1]
    centred = _centred(build, square.args[0], primitive.reduced) if is_square else None
    if centred is None:
        return None
    x, mean = blocks.of(centred[0]), centred[1]
    count = const(points(blocks.inner), x.dtype)
    block_mean = apply("divf", store_partials(build, primitive, blocks, "addf", x), count)
    within = store_partials(build, primitive, blocks, "addf", _squared(apply("subf", x, block_mean)))
    between = apply("mulf", _squared(apply("subf", block_mean, mean)), count)
    return reduce("addf", apply("addf", within, between), blocks.outer)


def _squared(value: Expr) -> Expr:
    return apply("mulf", value, value)


@dataclass
class _Scaled:
    """`core`, times or over each of `by_row`, times each of `gains`, plus `shift`."""

    core: Expr
    shift: Expr | None = None
    gains: list[Expr] = field(default_factory=list)
    by_row: list[tuple[str, Expr]] = field(default_factory=list)


def _peel(value: Expr, product: Contraction) -> _Scaled:
    def is_weight(expr: Expr) -> bool:
        return reads_only_constants(expr) and expr.vars <= set(product.k)

    def is_factor(expr: Expr) -> bool:
        return is_weight(expr) or expr.vars.isdisjoint(product.k)

    scaled = _Scaled(value)
    if value.op == "addf" and any(map(is_weight, value.args)):
        scaled.core, scaled.shift = sorted(value.args, key=is_weight)
    while (op := scaled.core.op) in ("mulf", "divf"):
        rest, factor = sorted(scaled.core.args, key=is_factor) if op == "mulf" else scaled.core.args
        if op == "mulf" and is_weight(factor):
            scaled.gains.append(factor)
        elif factor.vars.isdisjoint(product.k):
            scaled.by_row.append((op, factor))
        else:
            break
        scaled.core = rest
    return scaled


def _is_deviation(build: Rewriter, factor: Expr) -> bool:
    """A root of squares bounds what it scales. Under any other factor, the unscaled products could overflow."""
    return any(expr.op in ("sqrt", "rsqrt") for expr in walk(build.look_through(factor) or factor))


def scale_afterwards(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A contraction of a layer or RMS norm reads the norm's input. The gain joins the weights, and the rest follows."""
    product = with_weights(primitive)
    # A CPU's dispatch is cheap, and its norm finds the rows in the cache.
    if not product or product.batch or build.target.backend != "cuda":
        return None
    scaled = _peel(build.left_operand(product), product)
    is_norm = any(_is_deviation(build, each) for _, each in scaled.by_row)
    if not is_norm or scaled.core.op not in ("load", "extf", "subf"):
        return None
    centred = _centred(build, scaled.core, product.k)
    unscaled = centred[0] if centred else scaled.core
    narrow = product.narrow_type or (build.target.precision if build.target.precision in NARROW_FLOATS else None)
    is_narrowed_later = not product.narrow_type and build.operand(unscaled) is not None
    if narrow and unwidened(unscaled).dtype != narrow and not is_narrowed_later:
        return None  # A model's input, or what it keeps in f32, may be outside the narrow range until it is scaled.

    weights = product.right
    for gain in scaled.gains:
        weights = apply("mulf", weights, gain)
    weights = build.store(rounded(weights, product.narrow_type), [*product.k, *product.n])
    if centred and narrow:
        # The mean cancels only against the sums of the very weights that were multiplied.
        sums = build.store(reduce("addf", rounded(weights, narrow), product.k), product.n)
        raw = build.contract(centred[0], weights, product.k, primitive.axes)
        total = apply("subf", raw, apply("mulf", centred[1], sums))
    else:
        total = build.contract(scaled.core, weights, product.k, primitive.axes)
    for op, factor in scaled.by_row:
        total = apply(op, total, factor)
    if scaled.shift is None:
        return total
    return apply("addf", total, build.contract(scaled.shift, product.right, product.k, product.n))
