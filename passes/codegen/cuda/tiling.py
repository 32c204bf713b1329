"""The sizes that a configuration gives to the tiles, the loops and the grid of a nest."""

from dataclasses import dataclass
from functools import cached_property

from korch.dialects.kernel import Stage
from korch.passes.codegen.cuda.nest import Nest, reduced_count

MIN_DOT_SIZE = 16
_SIDE_TILE = 4096  # The elements in a tile of the row work beside a dot.
_EARLY_TILE = 512  # The most elements of an operand that a warp holds through a dot's loop.
_INNER_DEPTH = {"f32": 64, "f16": 128, "bf16": 128}


def power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << (count - 1).bit_length()


def blocks(count: int, width: int) -> int:
    return -(-count // width)


def steps_alike(stage: Stage, depth: int) -> bool:
    """Whether each step of a dot covers its reduced variables in one pattern, so that no lane divides in the loop."""
    for variable in reversed(stage.reduced[1:]):
        if depth % variable.extent:
            return variable.extent % depth == 0
        depth //= variable.extent
    return True


@dataclass(frozen=True)
class Tiling:
    nest: Nest
    rows: int
    columns: int
    warps: int
    depth: int = MIN_DOT_SIZE  # How much of a dot's reduction one step takes.
    stages: int = 1  # How many steps' operands are in flight.
    tma: int = 0  # Whether a dot's operands are loaded by the tensor memory accelerator, where they can be.
    most_programs: int | None = None  # If there are more tiles, each program loops over several.

    def width(self, extent: int) -> int:
        """The columns in a tile of a sweep."""
        nest, whole = self.nest, power_of_two(extent)
        if not nest.dots or extent == 1:
            return min(whole, self.columns)
        if extent in nest.resident:
            return max(whole, MIN_DOT_SIZE)
        return max(min(whole, self.columns if extent in nest.dot_extents else _SIDE_TILE // self.rows), MIN_DOT_SIZE)

    def depth_of(self, stage: Stage) -> int:
        nest, extent = self.nest, reduced_count(stage)
        if extent in nest.resident and any(stage in nest.sweeps[other] for other in nest.dots):
            return self.width(extent)
        depth = _INNER_DEPTH[nest.dots[stage].dtype] if nest.feeds_dot(stage) else self.depth
        return max(min(power_of_two(extent), depth), MIN_DOT_SIZE)

    @property
    def loads_early(self) -> bool:
        """Whether what follows a dot is asked for before it. In a loop over tiles, that would stall the pipeline."""
        return bool(self.nest.dots) and self.programs == self.tiles

    def is_loaded_early(self, fold: Stage) -> bool:
        """Whether a fold beside a dot has few enough operands to wait in registers."""
        extent = reduced_count(fold)
        return self.loads_early and extent <= self.width(extent) <= _EARLY_TILE * self.warps // self.rows

    @cached_property
    def splits(self) -> int:
        """How many programs share a block of rows."""
        return blocks(self.nest.split_extent, self.width(self.nest.split_extent))

    def share(self, extent: int) -> tuple[int, int]:
        """The width and the number of the tiles that one program writes of a group of stores."""
        width = self.width(extent)
        if extent != self.nest.split_extent and extent not in self.nest.dot_extents:
            width = min(width, max(power_of_two(blocks(extent, self.splits)), MIN_DOT_SIZE))
        return width, blocks(blocks(extent, width), self.splits)

    @cached_property
    def row_blocks(self) -> int:
        return blocks(self.nest.row_count, self.rows)

    @cached_property
    def tiles(self) -> int:
        return self.nest.batch_count * self.row_blocks * self.splits

    @property
    def programs(self) -> int:
        return min(self.tiles, self.most_programs or self.tiles)
