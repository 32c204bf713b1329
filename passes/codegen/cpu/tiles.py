"""First guesses at register tiles and cache blocks."""

import math
from collections import Counter
from functools import cache

from korch.dialects.expr import points
from korch.passes.codegen.cpu.schedule import Nest, Schedule, slides
from korch.passes.codegen.generator import Config
from korch.passes.target import Target

_CACHE_BYTES = 256 * 1024  # What an operand may take of the second-level cache.
_FIRST_LEVEL_BYTES = 32 * 1024
_CYCLES_TO_SHARE = 12_000  # Less work than this is not worth a second thread.
_WEIGHT_BYTES_PER_CYCLE = 5  # From memory, to one core.
_CYCLES_PER_BLOCK = 1_000
_BLOCKS_PER_THREAD = 32  # Enough for the threads to finish together.
_STAGED_ROWS = 24
_ROWS_TO_KEEP = 90  # With fewer for each thread, reading all the weights costs more than sharing the rows.
_BUSY_ACCUMULATORS = 8  # Fewer leave the multipliers waiting for their own results.


def fits_registers(rows: int, vectors: int, registers: int) -> bool:
    """A tile holds its accumulators, one broadcast, and one vector for each column unless it has a single row."""
    return rows * vectors + vectors * (rows > 1) + 1 <= registers


def even_sizes(extent: int, longest: int) -> list[int]:
    count = math.ceil(extent / longest)
    return [extent // count + (number < extent % count) for number in range(count)]


@cache
def contraction_tiles(height: int, columns: int, width: int, registers: int) -> list[tuple[int, int]]:
    """Rows and vectors, best first."""
    length = math.ceil(columns / width)

    def step(rows: int, vectors: int) -> float:
        # Each step multiplies and loads; the loads cost a little even where they hide behind the multiplies.
        return max(rows * vectors, rows + vectors, _BUSY_ACCUMULATORS) + 0.1 * rows + 0.4 * vectors

    def cost(tile: tuple[int, int]) -> float:
        heights = Counter(even_sizes(height, tile[0])).items()
        lengths = (tile[1], length // tile[1]), (length % tile[1], 1)
        total = sum(step(rows, vectors) * m * n for rows, m in heights for vectors, n in lengths if vectors)
        return total * (1.03 if tile[1] * width % 16 and length > tile[1] else 1)  # It would split cache lines.

    tiles = [
        (rows, vectors)
        for rows in range(1, min(height, 12) + 1)
        for vectors in range(1, min(length, 8) + 1)
        if fits_registers(rows, vectors, registers)
    ]
    return sorted((tile for tile in tiles if even_sizes(height, tile[0])[0] == tile[0]), key=cost)


def default_tile(nest: Nest, width: int) -> tuple[int, int]:
    """For a nest that is no contraction."""
    height, length = points(nest.down), math.ceil(points(nest.across) / width)
    if nest.reduces_lanes:
        return min(height, 4), 1
    if not nest.stage.reduction:
        return 1, 1 if nest.unrolled or len(nest.stage.nodes) > 60 else min(length, 4)
    if nest.down and any(slides(nest.stage, tap) for tap in nest.stage.reduced):  # A tile along them shares its loads.
        if nest.interior is not None:
            return even_sizes(height, 8 if nest.stage.reduced[-1].extent < 7 else 7)[0], 1
        return next((rows for rows in (8, 7, 6, 5, 4) if nest.down[-1].extent % rows == 0), 4), 1
    vectors = min(length, 4)
    return min(height, 4 // vectors), vectors


def _is_short_window(nest: Nest) -> bool:
    return points(nest.reduced[-1]) < 16 and any(slides(nest.stage, tap) for tap in nest.reduced[-1])


def blocking(plan: Schedule, tile: tuple[int, int], target: Target) -> Config:
    nest, width = plan.lead, target.vector_bytes // 4
    rows, vectors = tile
    weights = {access.data for stage in plan.stages for access in stage.loads if access.data.constant and stage.reduced}
    cycles = max(plan.cycles, sum(tensor.nbytes for tensor in weights) / _WEIGHT_BYTES_PER_CYCLE)
    blocks = min(target.processors * _BLOCKS_PER_THREAD, int(cycles // _CYCLES_PER_BLOCK))
    if target.processors == 1 or cycles < _CYCLES_TO_SHARE:
        blocks = 1
    wanted = math.ceil(blocks / points(nest.fixed))
    height, length = points(nest.down), points(nest.across)
    row_blocks = min(wanted, math.ceil(height / rows))
    if len(plan.nests) > 1:  # Each block reads all of a contraction's right operand, so it should have many rows.
        enough = math.ceil(2 * target.processors / points(nest.fixed))
        row_blocks = min(wanted, max(enough, points(plan.shared[0]) // (_STAGED_ROWS if nest.stage.contraction else 1)))
        # Intermediates are best kept in the first-level cache.
        kept = max(_FIRST_LEVEL_BYTES // max(plan.scratch_row_bytes, 1), _STAGED_ROWS if nest.stage.contraction else 1)
        row_blocks = max(row_blocks, math.ceil(points(plan.shared[0]) / kept))
        if plan.goes_by_channels:  # Each block is a pass over the whole image.
            row_blocks = min(row_blocks, enough)
    # Rows come first, since columns that are cut finely leave each thread a part of every cache line.
    column_blocks = math.ceil(wanted / row_blocks) if row_blocks < 4 * target.processors and len(plan.nests) == 1 else 1
    columns_first = len(plan.nests) > 1
    if nest.stage.contraction and len(plan.nests) == 1:
        depth_bytes = points(nest.stage.reduced) * 4
        columns_first = length * depth_bytes > _CACHE_BYTES // 2 or length > height
        if columns_first:  # A panel of weights stays in the cache while a block of rows passes over it.
            row_blocks = max(1, round(height / max(_CACHE_BYTES // depth_bytes, 128)))
            column_blocks = min(math.ceil(wanted / row_blocks), math.ceil(length / (vectors * width)))
            row_blocks = max(row_blocks, wanted // 4 // column_blocks)
            if height >= _ROWS_TO_KEEP * target.processors and wanted > 1:  # Each thread keeps to its own rows.
                row_blocks = math.ceil(row_blocks / target.processors) * target.processors
    if plan.goes_by_lines:
        row_blocks = 1
        column_blocks = math.ceil(min(wanted, 4 * target.processors / points(nest.fixed)))
    return {
        "rows": rows,
        "vectors": vectors,
        "unroll": 1 if nest.stage.contraction and nest.reduced and _is_short_window(nest) else 4,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "columns_first": int(columns_first and height > 1),  # With one row, prefetching only slows the loads.
    }
