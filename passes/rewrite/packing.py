"""Packing a contraction's operands in the order in which a kernel reads them."""

import math

from korch.dialects.expr import Expr, axes_of, extents, flatten, minimum, points, split_sum, unflatten, var
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import (
    apply,
    const,
    convert,
    load,
    offset_of,
    reduce,
    select,
    substitute,
    transform,
    unwidened,
    within,
)
from korch.passes.rewrite.builder import Rewriter
from korch.passes.rewrite.linear import with_weights

_CPU_PANEL = 16  # Columns side by side: a cache line of f32. A GPU's matrix units want single columns.
_GPU_RUN = 4  # Elements that are loaded as one, at the least.


def _packed(build: Rewriter, product: Contraction) -> Expr:
    """The contraction, reading its right operand as [batch, panel, k, column in the panel]."""
    columns = points(product.n)
    width = _CPU_PANEL if build.target.backend == "cpu" and columns > _CPU_PANEL // 4 else 1
    panel, place = var("panel", math.ceil(columns / width)), var("place", width)
    narrow = unwidened(product.right)
    column = minimum(panel * width + place, columns - 1)
    element = substitute(narrow, dict(zip(product.n, unflatten(column, extents(product.n)))))
    packed = build.store(element, [*product.batch, panel, *product.k, place])
    column = flatten(product.n, extents(product.n))
    right = substitute(packed, {panel: column // width, place: column % width})
    return reduce("addf", apply("mulf", product.left, convert(right, product.right.dtype)), product.k)


def pack_weights(build: Rewriter, primitive: Primitive) -> Expr | None:
    """This costs nothing at run time, so the result replaces the original."""
    product = primitive.contraction
    if product:
        return _packed(build, product) if reads_only_constants(product.right) else None

    def along_last_axis(access: Expr) -> Expr | None:
        """A depthwise filter, say, gets its channels innermost as the activations have them."""
        if access.op != "load" or not access.data.constant or not reads_only_constants(access):
            return None
        last = primitive.axes[-1]
        if last not in access.vars or points(access.vars) > access.data.size or _is_along(access, last):
            return None
        if primitive.reduced and _is_along(access, primitive.reduced[-1]) and not _reads_along(primitive, last):
            return None
        return build.store(access, [*primitive.reduced, *primitive.axes])

    return transform(primitive.body, along_last_axis) if primitive.axes else None


def _is_along(access: Expr, variable: Expr) -> bool:
    return variable not in (offset_of(access) - variable).vars


def _reads_along(primitive: Primitive, variable: Expr) -> bool:
    return any(_is_along(access, variable) for access in primitive.loads if not access.data.constant)


def pack_operand(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A CPU reads along the columns, so an operand that lies the other way, like attention's keys, is copied."""
    product = primitive.contraction
    if not product or build.target.backend != "cpu" or reads_only_constants(product.right) or not product.m:
        return None
    access = unwidened(product.right)
    is_along_columns = access.op == "load" and _is_along(access, product.n[-1])
    is_packed = access.op == "load" and access.args[-1].op == "mod"
    return None if is_along_columns or is_packed or points(product.n) <= _CPU_PANEL // 4 else _packed(build, product)


def pad_channels(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A GPU loads ahead only aligned runs. So an image's 3 channels, say, go last and get a fourth of zeros."""
    product = with_weights(primitive)
    if not product or product.batch or not product.m or build.target.backend != "cuda":
        return None
    access = unwidened(product.left)
    if access.op != "load" or _is_in_runs(access, product.k[-1]):
        return None
    whole = [place for place, index in enumerate(access.args) if index in product.k and access.args.count(index) == 1]
    if not whole or (channel := access.args[whole[-1]]).extent != access.data.shape[whole[-1]]:
        return None
    run = _GPU_RUN if channel.extent <= _GPU_RUN else 2 * _GPU_RUN
    padded = var("padded", math.ceil(channel.extent / run) * run)
    pixels = list(axes_of(access.data.shape, "pixel"))
    pixels[whole[-1]] = channel

    def with_zeros(value: Expr) -> Expr:
        return select(within(padded, 0, channel.extent), substitute(value, {channel: padded}), const(0, value.dtype))

    image = build.store(with_zeros(load(access.data, pixels)), [*pixels, padded])
    image = substitute(image, {pixel: index for pixel, index in zip(pixels, access.args) if pixel.op == "var"})
    summed = [*(each for each in product.k if each is not channel), padded]
    weights = build.store(with_zeros(unwidened(product.right)), [*summed, *product.n])
    operands = (convert(each, primitive.body.dtype) for each in (image, weights))
    return reduce("addf", apply("mulf", *operands), summed)


def _is_in_runs(access: Expr, variable: Expr) -> bool:
    offset, terms = split_sum(offset_of(access) - variable)
    return all(each % _GPU_RUN == 0 for each in (variable.extent, offset, *terms.values()))
