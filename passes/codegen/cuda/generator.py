"""The generator for NVIDIA GPUs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from korch.dialects.errors import Unsupported
from korch.dialects.kernel import Kernel
from korch.passes.codegen.cuda.emitter import triton_source
from korch.passes.codegen.cuda.hardware import GPUS, WARP_THREADS, Gpu
from korch.passes.codegen.cuda.latency import Demand, demand_of, latency_us
from korch.passes.codegen.cuda.nest import nest_of
from korch.passes.codegen.cuda.ptx import Compiled, compile_ptx, executable_text, scratch_bytes
from korch.passes.codegen.cuda.search import MAX_HELD, proposals, space_of
from korch.passes.codegen.cuda.tiling import Tiling
from korch.passes.codegen.generator import Config, Generator
from korch.passes.codegen.workload import workload

_SEEDS = 3
MAX_BINDINGS = 16
_MAX_PROGRAMS = 2**31 - 1


@dataclass(frozen=True)
class TritonLauncher(Generator):
    """A generator whose `source` is Triton's."""

    @property
    def gpu(self) -> Gpu:
        return GPUS[self.target.arch]

    @abstractmethod
    def tilings(self, kernel: Kernel, config: Config) -> list[Tiling]:
        """Of each nest that has programs in the launch."""

    def programs(self, kernel: Kernel, config: Config) -> int:
        return sum(tiling.programs for tiling in self.tilings(kernel, config))

    def compile(self, kernel: Kernel, config: Config) -> Compiled:
        """Only Triton knows how much shared memory it takes. If that is too much, fewer steps are loaded ahead."""
        source, dtypes = self.source(kernel, config), tuple(each.dtype for each in (*kernel.inputs, *kernel.outputs))
        has_scratch = self.scratch(kernel, config) > 0
        for stages in range(config.get("stages", 1), 0, -1):
            compiled = compile_ptx(source, dtypes, self.gpu.capability, config["warps"], stages, has_scratch)
            if compiled.shared_bytes <= self.gpu.shared_bytes:
                return compiled
        raise Unsupported(f"it needs more shared memory than {self.target.arch} has")

    def executable(self, kernel: Kernel, config: Config, symbol: str) -> str:
        compiled, programs = self.compile(kernel, config), self.programs(kernel, config)
        written = len(kernel.outputs) + (self.scratch(kernel, config) > 0)
        return executable_text(compiled, symbol, programs, len(kernel.inputs), written)

    def scratch(self, kernel: Kernel, config: Config) -> int:
        return scratch_bytes(self.programs(kernel, config)) if config.get("tma") else 0


@dataclass(frozen=True)
class TritonGenerator(TritonLauncher):
    name: ClassVar[str] = "triton"

    def tiling(self, kernel: Kernel, config: Config) -> Tiling:
        return Tiling(nest_of(kernel), **config)

    def tilings(self, kernel: Kernel, config: Config) -> list[Tiling]:
        return [self.tiling(kernel, config)]

    def seeds(self, kernel: Kernel) -> list[Config]:
        return [dict(config) for _, config in _ranked(self, kernel)]

    def estimate_us(self, kernel: Kernel) -> float:
        return _ranked(self, kernel)[0][0]

    def space(self, kernel: Kernel) -> Mapping[str, Sequence[int]]:
        return space_of(nest_of(kernel))

    def is_valid(self, kernel: Kernel, config: Config) -> bool:
        return self.demand(self.tiling(kernel, config)) is not None

    def demand(self, tiling: Tiling) -> Demand | None:
        """What one program takes, or None if that is more than the device has."""
        demand = demand_of(tiling, self.gpu, self.target.precision)
        most_held = MAX_HELD[bool(tiling.nest.dots)] * min(tiling.warps, 8 if tiling.nest.dots else 16) * WARP_THREADS
        fits = demand.shared_bytes <= self.gpu.shared_bytes and demand.held <= most_held
        return demand if fits and tiling.tiles <= _MAX_PROGRAMS else None

    def source(self, kernel: Kernel, config: Config) -> str:
        return triton_source(self.tiling(kernel, config), self.target.precision)


@lru_cache(maxsize=1 << 15)
def _ranked(generator: TritonGenerator, kernel: Kernel) -> list[tuple[float, Config]]:
    """The best few proposals, each after its estimate."""
    nest, work, gpu, target = nest_of(kernel), workload(kernel), generator.gpu, generator.target
    check_bindings(kernel)
    ranked: list[tuple[float, Config]] = []
    for config in proposals(nest, target.processors, gpu.shared_bytes):
        tiling = Tiling(nest, **config)
        if demand := generator.demand(tiling):
            ranked.append((latency_us(tiling, demand, work, gpu, target), config))
    if not ranked:
        raise Unsupported("its tiles do not fit in a multiprocessor")
    return sorted(ranked, key=lambda pair: pair[0])[:_SEEDS]


def check_bindings(kernel: Kernel) -> None:
    if len(kernel.inputs) + len(kernel.outputs) > MAX_BINDINGS:
        raise Unsupported(f"IREE binds at most {MAX_BINDINGS} buffers to a CUDA kernel")
