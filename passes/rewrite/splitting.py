"""Splitting a reduction into blocks: so that every processor has a share of it, or so that a matmul's tiles do it."""

from dataclasses import dataclass

from korch.dialects.expr import Expr, points, var
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.scalar import reduce, substitute
from korch.passes.rewrite.builder import Rewriter, in_memory_order
from korch.passes.target import Target

# Below these lengths a second kernel costs more than it saves.
_MIN_LENGTH = {"cuda": 1 << 11, "cpu": 1 << 16}
_MIN_DEPTH = {"cuda": 1 << 10, "cpu": 1 << 15}
# Roughly how many results keep one processor busy, in a plain reduction and in a contraction.
_RESULTS_EACH = {"cuda": 8, "cpu": 1}
_TILE = {"cuda": 64 * 32, "cpu": 16}
_BLOCK_LENGTHS = range(16, 1025)
_BEST_BLOCK_LENGTH = 128
_TILE_WIDTHS, _TILE_HEIGHT = (128, 64, 32), 64  # Of a matmul on a GPU.
_MAX_STEPS_TO_A_LAYER = 2  # A residual, and the subtraction of the mean.
_MIN_BLOCK_DEPTH, _MAX_DEPTH_BLOCKS, _DEPTH_STEP = 256, 8, 32


@dataclass(frozen=True)
class Blocks:
    """The reduced variables, as those that name a block and those that run inside it."""

    outer: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    values: dict[Expr, Expr]

    def of(self, term: Expr) -> Expr:
        return substitute(term, self.values)


def _cut(reduced: tuple[Expr, ...], position: int, length: int) -> tuple[Expr, Expr, dict[Expr, Expr]]:
    whole = reduced[position]
    block, place = var("block", whole.extent // length), var("place", length)
    return block, place, {whole: block * length + place}


def row_blocks(build: Rewriter, primitive: Primitive) -> Blocks | None:
    """Blocks that are runs of memory."""
    return _long_row_blocks(primitive, build.target) or _tile_blocks(build, primitive)


def _tile_blocks(build: Rewriter, primitive: Primitive) -> Blocks | None:
    """A norm after a matmul needs no kernel of its own if each tile sums its part of a row, while it is at hand."""
    target, reduced = build.target, primitive.reduced
    if target.backend != "cuda" or primitive.contraction or len(reduced) != 1 or reduced[0].extent <= _TILE_WIDTHS[0]:
        return None
    widths = [width for width in _TILE_WIDTHS if reduced[0].extent % width == 0]
    if not widths or not _runs_along_a_layer(build, primitive, reduced[0], _MAX_STEPS_TO_A_LAYER):
        return None
    busy = (width for width in widths if primitive.work >= target.processors * _TILE_HEIGHT * width)
    block, place, values = _cut(reduced, 0, next(busy, widths[-1]))
    return Blocks((block,), (place,), values)


def _runs_along_a_layer(build: Rewriter, primitive: Primitive, column: Expr, steps: int) -> bool:
    """Whether `column` is the last axis of a product with weights, at most `steps` elementwise primitives back."""
    for access in primitive.loads:
        producer = build.graph.producer(access.data) if access.args[-1:] == (column,) else None
        if not producer or access.data.constant or access.data.shape[-1] != column.extent:
            continue
        if producer.contraction and reads_only_constants(producer.contraction.right):
            return True
        if steps and not producer.reduced and _runs_along_a_layer(build, producer, producer.axes[-1], steps - 1):
            return True
    return False


def _long_row_blocks(primitive: Primitive, target: Target) -> Blocks | None:
    """Whole rows of an image come first: a kernel that writes one can sum it too."""
    reduced, backend = primitive.reduced, target.backend
    is_starved = primitive.output.size < target.processors * _RESULTS_EACH[backend]
    if primitive.contraction or not is_starved or points(reduced) < _MIN_LENGTH[backend]:
        return None
    names = tuple(var(f"block{position}", each.extent) for position, each in enumerate(reduced))
    for position in range(1, len(reduced)):
        if points(reduced[position:]) in _BLOCK_LENGTHS:
            return Blocks(names[:position], reduced[position:], dict(zip(reduced, names[:position])))
    lengths = [length for length in _BLOCK_LENGTHS if reduced[-1].extent % length == 0]
    if not lengths:
        return None
    wanted = max(_BEST_BLOCK_LENGTH, points(reduced) ** 0.5)
    block, place, values = _cut(reduced, -1, min(lengths, key=lambda length: abs(length - wanted)))
    return Blocks((*names[:-1], block), (place,), dict(zip(reduced[:-1], names)) | values)


def _depth_blocks(primitive: Primitive, target: Target) -> Blocks | None:
    """As many as fill the processors, along the longest variable of the sum."""
    reduced, backend = primitive.reduced, target.backend
    product = primitive.contraction
    if not product or product.batch or points(reduced) < _MIN_DEPTH[backend]:
        return None
    room = 2 * target.processors * _TILE[backend] // primitive.output.size
    most = min(room, _MAX_DEPTH_BLOCKS, points(reduced) // _MIN_BLOCK_DEPTH)
    position = max(range(len(reduced)), key=lambda each: reduced[each].extent)
    extent = reduced[position].extent
    count = next((count for count in range(most, 1, -1) if extent % (count * _DEPTH_STEP) == 0), None)
    if count is None:
        return None
    block, place, values = _cut(reduced, position, extent // count)
    return Blocks((block,), (*reduced[:position], place, *reduced[position + 1 :]), values)


def store_partials(build: Rewriter, primitive: Primitive, blocks: Blocks, combiner: str, term: Expr) -> Expr:
    """`term`, which is over the blocks' variables, combined within each block."""
    variables = [*blocks.outer, *primitive.axes]
    order = variables if primitive.contraction else in_memory_order(term, variables)
    return build.store(reduce(combiner, term, blocks.inner), order)


def split_reduction(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Partial results, and then their sum or maximum, in a fixed order and with no atomics."""
    if not primitive.reduced or any(each.rule == "variance" for each in build.graph.producers[primitive.output]):
        return None
    blocks = row_blocks(build, primitive) or _depth_blocks(primitive, build.target)
    if blocks is None:
        return None
    combiner = primitive.body.data[0]
    partials = store_partials(build, primitive, blocks, combiner, blocks.of(primitive.body.args[0]))
    return reduce(combiner, partials, blocks.outer)
