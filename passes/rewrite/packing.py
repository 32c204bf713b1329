"""Packing a contraction's right operand in the order in which a kernel reads it."""

import math

from korch.dialects.expr import Expr, extents, flatten, minimum, points, unflatten, var
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import apply, convert, offset_of, reduce, substitute, transform
from korch.passes.rewrite.builder import Rewriter

_CPU_PANEL = 16  # Columns side by side: a cache line of f32. A GPU's matrix units want single columns.


def _packed(build: Rewriter, product: Contraction) -> Expr:
    """The contraction, reading its right operand as [batch, panel, k, column in the panel]."""
    columns = points(product.n)
    width = _CPU_PANEL if build.target.backend == "cpu" and columns > _CPU_PANEL // 4 else 1
    panel, place = var("panel", math.ceil(columns / width)), var("place", width)
    narrow = product.right.args[0] if product.right.op == "extf" else product.right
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
    access = product.right.args[0] if product.right.op == "extf" else product.right
    is_along_columns = access.op == "load" and _is_along(access, product.n[-1])
    is_packed = access.op == "load" and access.args[-1].op == "mod"
    return None if is_along_columns or is_packed or points(product.n) <= _CPU_PANEL // 4 else _packed(build, product)
