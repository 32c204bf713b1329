"""Fission of convolution itself, into forms with fewer multiplies."""

import math
from collections.abc import Sequence
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from korch.dialects.evaluate import Evaluator, grid
from korch.dialects.expr import Expr, as_index, maximum, points, var, walk
from korch.dialects.primitive import Contraction, Primitive, reads_only_constants
from korch.dialects.scalar import all_of, apply, const, reduce, rounded, select, substitute, within
from korch.dialects.tensor import NARROW_FLOATS
from korch.passes.rewrite.builder import Rewriter, in_memory_order
from korch.passes.rewrite.linear import with_weights
from korch.passes.rewrite.windows import apart_from, sliding

Matrix = Sequence[Sequence[float]]


class _Transforms(NamedTuple):
    inputs: Matrix
    filter: Matrix
    outputs: Matrix


# By stride, Winograd's ways to two outputs of a three-tap filter. Larger tiles lose too many digits.
_TRANSFORMS = {
    1: _Transforms(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    # Only the outer taps meet the same inputs, and they take three products in place of four.
    2: _Transforms(
        ((1, 0, -1, 0, 0), (0, 1, 0, 0, 0), (0, 0, 1, 0, 0), (0, 0, 0, 1, 0), (0, 0, -1, 0, 1)),
        ((1, 0, 0), (0, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1)),
        ((1, 1, 1, 0, 0), (0, 0, 1, 1, 1)),
    ),
}
_MIN_WINOGRAD_CHANNELS = 16  # With fewer, the transforms cost more than the multiplies saved.
_UPSAMPLING_FACTORS = (4, 3, 2)
_FEW_CHANNELS = 8
_LARGE_POOL = 25


def _transformed(value: Expr, column: Expr, row: Expr, matrix: Sequence[Sequence[float]]) -> Expr:
    """`sum(matrix[row][column] * value)` over `column`, as guarded formulas with no multiply by 0 or 1."""

    def formula(factors: Sequence[float]) -> Expr:
        terms = sorted(
            ((factor, substitute(value, {column: as_index(at)})) for at, factor in enumerate(factors) if factor),
            key=lambda term: -term[0],
        )
        total = terms[0][1]
        for factor, term in terms[1:]:
            total = apply("addf" if factor > 0 else "subf", total, term)
        return apply("mulf", total, const(terms[0][0], value.dtype))  # A row's factors differ only in sign.

    choices = list(enumerate(map(formula, matrix)))
    return fold(
        lambda rest, choice: select(within(row, choice[0], choice[0] + 1), choice[1], rest),
        choices[-2::-1],
        choices[-1][1],
    )


def winograd(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A 3x3 convolution with 16 multiplies for each 2x2 outputs in place of 36, or 25 at a stride of two."""
    product = with_weights(primitive)
    # A GPU's matrix units outrun the transforms, and narrow operands would round between them.
    if not product or product.batch or build.target.backend != "cpu" or product.left.op != "load":
        return None
    if build.target.precision in NARROW_FLOATS:
        return None
    offers = (_winograd(build, product, stride) for stride in _TRANSFORMS)
    return next(filter(None, offers), None)


def _winograd(build: Rewriter, product: Contraction, stride: int) -> Expr | None:
    transforms = _TRANSFORMS[stride]
    windows, image = sliding(product.left, product.m, product.k, stride)
    windows = [window for window in windows if window.tap.extent == 3]
    channels = apart_from(product.k, windows)
    if (
        not windows
        or len(windows) > 2
        or any(variable.data[0].startswith("source") for variable in image.vars - {w.source for w in windows})
    ):
        return None
    if min(points(channels), points(product.n)) < _MIN_WINOGRAD_CHANNELS:
        return None

    tiles = [var(f"tile{axis}", math.ceil(window.pixel.extent / 2)) for axis, window in enumerate(windows)]
    phases = [var(f"phase{axis}", len(transforms.inputs)) for axis in range(len(windows))]
    rows, weights, place = [*apart_from(product.m, windows), *tiles], product.right, var("place", 3 + stride)
    for window, tile, phase in zip(windows, tiles, phases):
        image = _transformed(
            substitute(image, {window.source: tile * 2 * stride + place}), place, phase, transforms.inputs
        )
        weights = _transformed(weights, window.tap, phase, transforms.filter)
    patches = build.store(image, [*phases, *rows, *channels])
    total = build.contract(
        patches, build.store(weights, [*phases, *channels, *product.n]), channels, [*phases, *rows, *product.n]
    )
    for window, tile, phase in zip(windows, tiles, phases):
        total = _transformed(substitute(total, {tile: window.pixel // 2}), phase, window.pixel % 2, transforms.outputs)
    return total


def _repetition(build: Rewriter, image: Expr, source: Expr) -> tuple[int, int] | None:
    """`(factor, shift)` such that the image depends on `source` only through `(source + shift) // factor`."""
    parts = {arg for expr in walk(image) if expr.vars != {source} for arg in expr.args if arg.vars == {source}}
    if not parts or not all(map(reads_only_constants, parts)):
        return None
    evaluate = Evaluator(grid([source]), build.graph.value_of)
    changes = np.flatnonzero(np.any([evaluate(part)[1:] != evaluate(part)[:-1] for part in parts], axis=0)) + 1
    for factor in _UPSAMPLING_FACTORS:
        if len(changes) > 1 and len(set(changes % factor)) == 1:
            return factor, -int(changes[0]) % factor
    return None


def fold_upsampling(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Taps that read copies of one pixel are added up front: a 3x3 filter after doubling is four 2x2 filters."""
    product = with_weights(primitive)
    if not product or product.batch:
        return None
    windows, image = sliding(product.left, product.m, product.k)
    producer = build.operand(image)
    if producer and producer.kind == "layout":
        image = build.look_through(image) or image
    repetitions = [_repetition(build, image, window.source) for window in windows]
    if not windows or None in repetitions:
        return None

    coarse_sources, taps, rows, hits, reading = [], [], [], [], {}
    writing: dict[Expr, Expr] = {}
    for axis, (window, (factor, shift)) in enumerate(zip(windows, filter(None, repetitions))):
        spans = {(phase + shift + window.tap.high) // factor - (phase + shift) // factor + 1 for phase in range(factor)}
        if len(spans) > 1 or window.tap.extent in spans:  # Uneven phases would need zero taps, and 0 * inf is NaN.
            return None
        phase, tap = var(f"phase{axis}", factor), var(f"tap{axis}", spans.pop())
        pixel = var(f"coarse{axis}", math.ceil(window.pixel.extent / factor))
        source = var(f"group{axis}", (window.source.high + shift) // factor + 1)
        image = substitute(image, {window.source: maximum(source * factor - shift, 0)})
        first = (phase + shift) // factor
        hits.append(within((phase + shift + window.tap) // factor - first - tap, 0, 1))
        reading[source] = pixel + first + tap
        writing |= {pixel: window.pixel // factor, phase: window.pixel % factor}
        coarse_sources.append(source)
        taps.append(tap)
        rows += [pixel, phase]

    channels, others = apart_from(product.k, windows), apart_from(product.m, windows)
    small = build.store(image, in_memory_order(image, [*others, *coarse_sources, *channels]))
    gathered = reduce("addf", select(all_of(hits), product.right, const(0, image.dtype)), [w.tap for w in windows])
    weights = rounded(build.store(gathered, [*rows[1::2], *taps, *channels, *product.n]), product.narrow_type)
    total = build.contract(substitute(small, reading), weights, [*taps, *channels], [*others, *rows, *product.n])
    return substitute(total, writing)


def widen_few_channels(build: Rewriter, primitive: Primitive) -> Expr | None:
    """With too few output channels to fill a tile, one axis of taps joins them, and a shifted sum follows."""
    product = with_weights(primitive)
    if not product or product.batch or points(product.n) >= _FEW_CHANNELS or len(product.k) < 2:
        return None
    windows, _ = sliding(product.left, product.m, product.k)
    if not windows:
        return None
    window, tap = windows[-1], var("tap", windows[-1].tap.extent)
    left = substitute(product.left, {window.pixel: window.source, window.tap: as_index(0)})
    rows = [window.source if each is window.pixel else each for each in product.m]
    weights = substitute(product.right, {window.tap: tap})
    columns = build.contract(left, weights, apart_from(product.k, [window]), [*rows, tap, *product.n])
    return reduce("addf", substitute(columns, {window.source: window.pixel + tap}), [tap])


def separate_window(build: Rewriter, primitive: Primitive) -> Expr | None:
    """A large pool is a pool along its rows and then one along its columns."""
    if (
        not primitive.reduced
        or primitive.body.args[0].op not in ("load", "extf")
        or points(primitive.reduced) < _LARGE_POOL
    ):
        return None
    (combiner, taps), term = primitive.body.data, primitive.body.args[0]
    windows, _ = sliding(term, primitive.axes, taps)
    if not windows or len(taps) < 2:
        return None
    window = windows[0]
    row = substitute(term, {window.pixel: window.source, window.tap: as_index(0)})
    axes = [window.source if axis is window.pixel else axis for axis in primitive.axes]
    pooled = build.store(reduce(combiner, row, apart_from(taps, [window])), axes)
    return reduce(combiner, substitute(pooled, {window.source: window.pixel + window.tap}), [window.tap])
