"""Kernels for CPUs, written in the `vector` dialect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from korch.dialects.errors import Unsupported
from korch.dialects.expr import points
from korch.dialects.kernel import Kernel
from korch.passes.codegen.cpu.executable import Partition, executable_text
from korch.passes.codegen.cpu.schedule import Schedule, schedule
from korch.passes.codegen.cpu.tiles import blocking, contraction_tiles, default_tile, fits_registers
from korch.passes.codegen.generator import Config, Generator
from korch.passes.codegen.workload import workload

_CYCLES_PER_US = 3000
LAUNCH_US = 4.0
_TILES_TRIED, _SEEDS = 6, 3
# For one core, in bytes per microsecond.
_MEMORY_SPEED, _CACHE_SPEED = 16e3, 40e3
_NARROW_TILE_FACTOR = 1.3  # A tile that is one vector wide loads a value for each multiply.
_SECOND_LEVEL_BYTES = 384 * 1024


@dataclass(frozen=True)
class VectorGenerator(Generator):
    name: ClassVar[str] = "vector"

    @property
    def _width(self) -> int:
        return self.target.vector_bytes // 4

    def partition(self, kernel: Kernel, config: Config) -> Partition:
        return Partition(schedule(kernel, self._width), config, self._width, self.target.processors)

    def _tiles(self, plan: Schedule) -> list[tuple[int, int]]:
        lead = plan.lead
        if lead.stage.contraction and not lead.reduces_lanes:
            return contraction_tiles(points(lead.down), points(lead.across), self._width, self.target.registers)
        return [default_tile(lead, self._width)]

    def seeds(self, kernel: Kernel) -> list[Config]:
        plan = schedule(kernel, self._width)
        tiles = self._tiles(plan)
        # A shorter tile may fit in local memory where the best does not, but a very short one is bound by its loads.
        tiles = [tile for tile in tiles[:_TILES_TRIED] if tile[0] >= min(4, tiles[0][0])]
        configs = (blocking(plan, tile, self.target) for tile in tiles)
        valid: list[Config] = list(islice((each for each in configs if self.is_valid(kernel, each)), _SEEDS))
        if not valid:
            raise Unsupported("one tile of its intermediate results does not fit in local memory")
        return valid

    def estimate_us(self, kernel: Kernel) -> float:
        plan, work = schedule(kernel, self._width), workload(kernel)
        partition = self.partition(kernel, self.seeds(kernel)[0])
        blocks = math.prod(partition.grid)
        threads = blocks / math.ceil(blocks / self.target.processors)
        compute_us = plan.cycles / _CYCLES_PER_US
        if plan.lead.stage.contraction and partition.config["vectors"] * self._width < min(
            16, points(plan.lead.across)
        ):
            compute_us *= _NARROW_TILE_FACTOR
        memory_us = work.weight_bytes / _MEMORY_SPEED + work.activation_bytes / _CACHE_SPEED
        if plan.goes_by_channels:  # Each block passes over whole images, and takes a little of each pixel.
            memory_us += work.activation_bytes * min(partition.row_blocks - 1, 4) / _CACHE_SPEED
        elif len(plan.nests) > 1 and work.weight_bytes > _SECOND_LEVEL_BYTES:  # Each block of rows reads them again.
            memory_us += work.weight_bytes * (partition.row_blocks - 1) / _CACHE_SPEED
        return LAUNCH_US + (max(compute_us, memory_us) + 0.3 * min(compute_us, memory_us)) / threads

    def space(self, kernel: Kernel) -> Mapping[str, Sequence[int]]:
        plan = schedule(kernel, self._width)
        first = self.seeds(kernel)[0]
        names = ["row_blocks", "column_blocks"] if len(plan.nests) == 1 else ["row_blocks"]
        space = {name: sorted({math.ceil(first[name] * 3**power) for power in range(-3, 3)}) for name in names}
        if plan.lead.stage.contraction:
            return {"columns_first": [0, 1], **space, "unroll": [1, 2, 4, 8]}
        return {"rows": [1, 2, 4, 8], "vectors": [1, 2, 4, 8], **space}

    def is_valid(self, kernel: Kernel, config: Config) -> bool:
        fits_memory = self.partition(kernel, config).fitting_units > 0
        return fits_memory and fits_registers(config["rows"], config["vectors"], self.target.registers)

    def executable(self, kernel: Kernel, config: Config, symbol: str) -> str:
        return executable_text(kernel, self.partition(kernel, config), symbol)
