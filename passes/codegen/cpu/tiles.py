"""First guesses at register tiles and cache blocks."""

import math
from functools import cache

from korch.dialects.expr import points
from korch.passes.codegen.cpu.schedule import Nest, Schedule
from korch.passes.codegen.generator import Config
from korch.passes.target import Target

_CACHE_BYTES = 256 * 1024  # What an operand may take of the second-level cache.
_CYCLES_TO_SHARE = 12_000  # Less work than this is not worth a second thread.
_CYCLES_PER_BLOCK = 1_000
_BLOCKS_PER_THREAD = 32  # Enough for the threads to finish together.
_STAGED_ROWS = 24
_ROWS_TO_KEEP = 90  # With fewer for each thread, reading all the weights costs more than sharing the rows.
_BUSY_ACCUMULATORS = 8  # Fewer leave the multipliers waiting for their own results.


def fits_registers(rows: int, vectors: int, registers: int) -> bool:
    """A tile holds its accumulators, one broadcast, and one vector for each column unless it has a single row."""
    return rows * vectors + vectors * (rows > 1) + 1 <= registers


@cache
def contraction_tiles(height: int, columns: int, width: int, registers: int) -> list[tuple[int, int]]:
    """Rows and vectors, best first."""
    length = math.ceil(columns / width)

    def step(rows: int, vectors: int) -> float:
        # Each step multiplies and loads; the loads cost a little even where they hide behind the multiplies.
        return max(rows * vectors, rows + vectors, _BUSY_ACCUMULATORS) + 0.1 * rows + 0.4 * vectors

    def cost(tile: tuple[int, int]) -> float:
        sides = [[(side, extent // side), (extent % side, 1)] for side, extent in zip(tile, (height, length))]
        total = sum(step(rows, vectors) * m * n for rows, m in sides[0] for vectors, n in sides[1] if rows and vectors)
        return total * (1.03 if tile[1] * width % 16 and length > tile[1] else 1)  # It would split cache lines.

    tiles = [
        (rows, vectors)
        for rows in range(1, min(height, 12) + 1)
        for vectors in range(1, min(length, 8) + 1)
        if fits_registers(rows, vectors, registers)
    ]
    return sorted(tiles, key=cost)


def default_tile(nest: Nest, width: int) -> tuple[int, int]:
    """For a nest that is no contraction."""
    height, length = points(nest.down), math.ceil(points(nest.across) / width)
    if nest.reduces_lanes:
        return min(height, 4), 1
    if not nest.stage.reduction:
        return 1, 1 if nest.unrolled or len(nest.stage.nodes) > 60 else min(length, 4)
    slides = nest.down and any(
        nest.down[-1] in index.vars and not index.vars.isdisjoint(nest.stage.reduced)
        for access in nest.stage.loads
        for index in access.args
    )
    if slides:  # Neighbouring windows overlap, so a tile along them shares its loads.
        return next((rows for rows in (8, 7, 6, 5, 4) if nest.down[-1].extent % rows == 0), 4), 1
    vectors = min(length, 4)
    return min(height, 4 // vectors), vectors


def blocking(plan: Schedule, tile: tuple[int, int], target: Target) -> Config:
    nest, width = plan.lead, target.vector_bytes // 4
    rows, vectors = tile
    blocks = min(target.processors * _BLOCKS_PER_THREAD, int(plan.cycles // _CYCLES_PER_BLOCK))
    if target.processors == 1 or plan.cycles < _CYCLES_TO_SHARE:
        blocks = 1
    wanted = math.ceil(blocks / points(nest.fixed))
    height, length = points(nest.down), points(nest.across)
    row_blocks = min(wanted, math.ceil(height / rows))
    if len(plan.nests) > 1:  # Each block reads all of a contraction's right operand, so it should have many rows.
        enough = math.ceil(2 * target.processors / points(nest.fixed))
        row_blocks = min(wanted, max(enough, points(plan.shared[0]) // (_STAGED_ROWS if nest.stage.contraction else 1)))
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
    return {
        "rows": rows,
        "vectors": vectors,
        "unroll": 1 if nest.stage.contraction and nest.reduced and points(nest.reduced[-1]) < 16 else 4,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "columns_first": int(columns_first),
    }
