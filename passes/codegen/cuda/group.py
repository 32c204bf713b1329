"""A group on a GPU: one Triton kernel that branches on the program's number."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from korch.dialects.kernel import Kernel
from korch.passes.codegen.cuda.emitter import group_source
from korch.passes.codegen.cuda.generator import TritonGenerator, TritonLauncher, check_bindings
from korch.passes.codegen.cuda.latency import busy_share, group_latency_us
from korch.passes.codegen.cuda.tiling import Tiling
from korch.passes.codegen.generator import Config
from korch.passes.codegen.group import GroupGenerator
from korch.passes.codegen.workload import workload


@dataclass(frozen=True)
class TritonGroupGenerator(GroupGenerator, TritonLauncher):
    common: ClassVar[tuple[str, ...]] = ("warps", "stages")
    max_ratio: ClassVar[float] = 0.95  # A recording is a chain, so here each member would pay for its barrier.

    @property
    def alone(self) -> TritonGenerator:
        return TritonGenerator(self.target)

    def tilings(self, kernel: Kernel, config: Config) -> list[Tiling]:
        return [self.alone.tiling(member, own) for member, own in self.parts(kernel, config)]

    def idle_share(self, member: Kernel) -> float:
        tiling = self.alone.tiling(member, self.alone.seeds(member)[0])
        return 1 - busy_share(tiling, self.alone.estimate_us(member), self.target)

    def estimate_us(self, kernel: Kernel) -> float:
        return self._latency_us(kernel, self.seeds(kernel)[0])

    def _latency_us(self, kernel: Kernel, config: Config) -> float:
        return group_latency_us(self.tilings(kernel, config), workload(kernel), self.gpu, self.target)

    def variants(self, members: Sequence[Kernel], configs: Sequence[Config]) -> Iterable[Sequence[Config]]:
        """Each member's warps and stages for all, and the tiles that each would have on its share of the device."""
        on_a_share = TritonGenerator(replace(self.target, processors=max(1, self.target.processors // len(members))))
        for tiles in configs, [on_a_share.seeds(member)[0] for member in members]:
            for leader in tiles:
                yield [{**each, **{name: leader.get(name, 1) for name in self.common}} for each in tiles]

    def seeds_from(self, kernel: Kernel, configs: Sequence[Config]) -> list[Config]:
        check_bindings(kernel)
        return sorted(super().seeds_from(kernel, configs), key=lambda config: self._latency_us(kernel, config))

    def source(self, kernel: Kernel, config: Config) -> str:
        return group_source(kernel, self.tilings(kernel, config), self.target.precision)
