"""Large matmuls in programs that stay: each takes many tiles, and loads the next while it stores the last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from korch.dialects.errors import Unsupported
from korch.dialects.kernel import Kernel
from korch.passes.codegen.cuda.generator import MAX_BINDINGS, TritonGenerator
from korch.passes.codegen.cuda.nest import nest_of
from korch.passes.codegen.cuda.tiling import Tiling
from korch.passes.codegen.generator import Config

_DOUBT = 1.02  # Nothing is known of the gain until it is measured, so an estimate alone never picks this.
_LARGE_US = 10  # In a shorter kernel there are few tiles to overlap, and descriptors cost more than they save.
_SHARED_TILE = 128 * 128  # The most accumulators in each of two programs on one multiprocessor.


@dataclass(frozen=True)
class PersistentGenerator(TritonGenerator):
    name: ClassVar[str] = "persistent"

    @property
    def _plain(self) -> TritonGenerator:
        return TritonGenerator(self.target)

    def tiling(self, kernel: Kernel, config: Config) -> Tiling:
        sizes = {name: value for name, value in config.items() if name != "together"}
        return Tiling(nest_of(kernel), **sizes, most_programs=config["together"] * self.target.processors)

    def estimate_us(self, kernel: Kernel) -> float:
        if kernel.form != "contract" or not nest_of(kernel).dots:
            raise Unsupported("it is not one matmul")
        plain_us, tiles = self._plain.estimate_us(kernel), self._plain.programs(kernel, self._plain.seeds(kernel)[0])
        if plain_us < _LARGE_US or (tiles <= self.target.processors and not self.gpu.has_tma):
            raise Unsupported("it is too small")
        return plain_us * _DOUBT

    def seeds(self, kernel: Kernel) -> list[Config]:
        tma = self.space(kernel)["tma"][-1]
        return [{**each, "together": self._together(kernel, each), "tma": tma} for each in self._plain.seeds(kernel)]

    def space(self, kernel: Kernel) -> Mapping[str, Sequence[int]]:
        has_room = len(kernel.inputs) + len(kernel.outputs) < MAX_BINDINGS  # Descriptors take a buffer.
        return {
            **self._plain.space(kernel),
            "together": [1, 2],
            "tma": [0, 1] if self.gpu.has_tma and has_room else [0],
        }

    def _together(self, kernel: Kernel, config: Config) -> int:
        """With two programs on a multiprocessor, one multiplies while the other stores."""
        demand = self.demand(self._plain.tiling(kernel, config))
        return 2 if demand and 2 * demand.shared_bytes < self.gpu.shared_bytes and demand.held <= _SHARED_TILE else 1
