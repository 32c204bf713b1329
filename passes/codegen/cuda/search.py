"""The configurations of a nest: all that may be tuned, and the few that are worth estimating."""

from collections.abc import Iterator

from korch.passes.codegen.cuda.hardware import WARP_THREADS
from korch.passes.codegen.cuda.nest import Nest, column_count, reduced_count
from korch.passes.codegen.cuda.tiling import MIN_DOT_SIZE, blocks, power_of_two, steps_alike

MAX_HELD = {True: 128, False: 64}  # Elements for a thread, in a kernel with dots and in one without.
_MAX_TILE = 1 << 15
_DOT_TILES = ((128, 256), (128, 128), (128, 64), (128, 32), (64, 64), (64, 32), (64, 16), (32, 32), (16, 32), (16, 16))


def _powers(low: int, high: int) -> list[int]:
    return [1 << exponent for exponent in range(low.bit_length() - 1, max(low, high).bit_length())]


def _longest_sweep(nest: Nest) -> int:
    return max([*nest.stored, *(reduced_count(stage) for stage in nest.folds)])


def _tuned_extents(nest: Nest) -> frozenset[int]:
    """The lengths of the sweeps whose tiles are `columns` wide."""
    return (nest.dot_extents - nest.resident) & {*nest.stored, *(reduced_count(stage) for stage in nest.folds)}


def space_of(nest: Nest) -> dict[str, list[int]]:
    rows = power_of_two(nest.row_count)
    if not nest.dots:
        return {
            "rows": _powers(1, min(rows, 1024)),
            "columns": _powers(1, min(power_of_two(_longest_sweep(nest)), _MAX_TILE)),
            "warps": _powers(1, 16),
        }
    columns = power_of_two(max(_tuned_extents(nest), default=1))
    depth = power_of_two(max(reduced_count(stage) for stage in nest.dots))
    return {
        "rows": _powers(MIN_DOT_SIZE, min(max(rows, 64), 256)),
        "columns": _powers(MIN_DOT_SIZE, min(columns, 256)),
        "depth": _powers(MIN_DOT_SIZE, min(depth, 256)),
        "stages": [1, 2, 3, 4, 5, 6],
        "warps": _powers(2, 16),
    }


def proposals(nest: Nest, processors: int, shared_bytes: int) -> list[dict[str, int]]:
    space = space_of(nest)
    configs = _dot_proposals(nest, space, processors, shared_bytes) if nest.dots else _plain_proposals(nest, space)
    return list({tuple(config.values()): config for config in configs}.values())


def _plain_proposals(nest: Nest, space: dict[str, list[int]]) -> Iterator[dict[str, int]]:
    most_rows, most_columns = space["rows"][-1], space["columns"][-1]
    if nest.folds and nest.split_extent > 1:
        tiles = [(rows, size // rows) for rows in (1, 16, 32) for size in (2048, 4096, 8192, 16384)]
    elif nest.folds:
        tiles = [(rows, min(most_columns, size // rows)) for rows in (1, 8, 32) for size in (4096, _MAX_TILE)]
        tiles += [(max(1, size // most_columns), min(most_columns, size)) for size in (512, 2048)]
    elif most_rows > 1:
        tiles = [(size // min(most_columns, side), side) for size, side in ((256, 16), (1024, 32), (4096, 64))]
        tiles.append((1, 1024))
    else:
        tiles = [(1, size) for size in (256, 512, 1024, 2048)]
    for rows, columns in tiles:
        rows, columns = min(rows, most_rows), min(columns, most_columns)
        warps = min(16, max(rows * columns // (8 * WARP_THREADS), min(2, blocks(rows * columns, 128))))
        yield {"rows": rows, "columns": columns, "warps": warps}


def _dot_proposals(
    nest: Nest, space: dict[str, list[int]], processors: int, shared_bytes: int
) -> Iterator[dict[str, int]]:
    last = list(nest.dots)[-1]
    itemsize, extent = 4 if nest.dots[last].dtype == "f32" else 2, reduced_count(last)
    for rows, columns in _DOT_TILES:
        rows, columns = min(rows, space["rows"][-1]), min(columns, space["columns"][-1])
        width = max(nest.resident, default=0)
        width = max(power_of_two(width) if width else 0, min(columns, power_of_two(column_count(last))))
        width *= nest.twins[last]
        programs = nest.batch_count * blocks(nest.row_count, rows) * blocks(nest.split_extent, columns)
        # With few programs each has a multiprocessor to itself, and only depth hides the latency of its loads.
        budget = shared_bytes * (0.45 if programs > processors and rows * width < _MAX_TILE else 0.8)
        deepest = 64 if nest.softmax and rows > 32 else (128 if itemsize == 4 else 256)
        fitting = [
            each for each in space["depth"] if each <= deepest and 3 * (rows + width) * each * itemsize <= budget
        ]
        even = [each for each in fitting if each >= 32 and extent % each == 0 and steps_alike(last, each)]
        depth = max(even or [each for each in fitting if each <= 64], default=MIN_DOT_SIZE)
        step_bytes = (rows + width) * depth * itemsize * len(nest.dots)
        stages = max(1, min(blocks(extent, depth), int(budget // step_bytes), 3 if depth > 128 else 5))
        warps = 4 if rows * width < 128 * 128 else 8
        yield {"rows": rows, "columns": columns, "depth": depth, "stages": stages, "warps": warps}
    # Work on the loads can take more shared memory than any of those leave.
    yield {"rows": MIN_DOT_SIZE, "columns": MIN_DOT_SIZE, "depth": MIN_DOT_SIZE, "stages": 1, "warps": 4}
