"""A group on a CPU. The members' blocks stand in one line, which is dealt out as those of a single kernel are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from korch.dialects.expr import as_index, clamp, points
from korch.dialects.kernel import Kernel
from korch.passes.codegen.cpu import LAUNCH_US, VectorGenerator
from korch.passes.codegen.cpu.dealing import Deal
from korch.passes.codegen.cpu.emitter import Emitter
from korch.passes.codegen.cpu.executable import Partition, bind_buffers, print_block, workgroup_index, wrap_executable
from korch.passes.codegen.cpu.nests import Share
from korch.passes.codegen.cpu.schedule import SCRATCH_BYTES
from korch.passes.codegen.generator import Config
from korch.passes.codegen.group import GroupGenerator, members_of

_LAUNCH_KEPT = 0.75  # Of each further member's launch: IREE overlaps most of it anyway, so a group cannot save that.
_STEPS = 1024  # Along the line. A member has a stretch of them in proportion to its work.


@dataclass(frozen=True)
class VectorGroupGenerator(GroupGenerator):
    @property
    def alone(self) -> VectorGenerator:
        return VectorGenerator(self.target)

    @property
    def _on_one_thread(self) -> VectorGenerator:
        return VectorGenerator(replace(self.target, processors=1))

    def _work_us(self, member: Kernel) -> float:
        return self._on_one_thread.estimate_us(member) - LAUNCH_US

    def idle_share(self, member: Kernel) -> float:
        return 1 - self._work_us(member) / self.target.processors / self.alone.estimate_us(member)

    def estimate_us(self, kernel: Kernel) -> float:
        partitions = self._partitions(kernel, self.seeds(kernel)[0])
        works_us = list(map(self._work_us, members_of(kernel)))
        longest_block_us = max(work_us / math.prod(each.grid) for work_us, each in zip(works_us, partitions))
        launch_us = LAUNCH_US * (1 + _LAUNCH_KEPT * (len(partitions) - 1))
        return launch_us + max(sum(works_us) / self.target.processors, longest_block_us)

    def variants(self, members: Sequence[Kernel], configs: Sequence[Config]) -> Iterable[Sequence[Config]]:
        yield configs
        yield [self._on_one_thread.seeds(member)[0] for member in members]  # No two threads read the same weights.

    def is_valid(self, kernel: Kernel, config: Config) -> bool:
        return super().is_valid(kernel, config) and (
            sum(map(_scratch_bytes, self._partitions(kernel, config))) <= SCRATCH_BYTES
        )

    def _partitions(self, kernel: Kernel, config: Config) -> list[Partition]:
        return [self.alone.partition(*part) for part in self.parts(kernel, config)]

    def executable(self, kernel: Kernel, config: Config, symbol: str) -> str:
        partitions = self._partitions(kernel, config)
        out, cycles = Emitter(partitions[0].width), sum(each.plan.cycles for each in partitions)
        lengths = [math.ceil(_STEPS * each.plan.cycles / cycles) for each in partitions]
        deal = Deal(sum(lengths), self.target.processors, cycles)
        bind_buffers(out, kernel)
        workgroup, buffers = workgroup_index(out, deal.workgroups), out.buffers
        for number, (partition, length) in enumerate(zip(partitions, lengths)):
            out.buffers = dict(buffers)  # One member's scratch may bear the name of another's tensor.
            blocks = math.prod(partition.grid)
            steps = (
                clamp(deal.first_block(each) - sum(lengths[:number]), 0, length) for each in (workgroup, workgroup + 1)
            )
            # A block goes to the workgroup that has its middle.
            start, stop = ((step * blocks + length // 2) // length for step in steps)
            with out.loop(blocks, (start, stop)) as block:
                print_block(out, partition, block)
        return wrap_executable(out, kernel, deal.workgroups, symbol)


def _scratch_bytes(partition: Partition) -> int:
    """IREE adds up the members' scratch, though only one is in use at a time."""
    rows = Share(as_index(0), partition.row_blocks, points(partition.plan.shared[0]), partition.unit)
    return rows.longest * partition.plan.scratch_row_bytes
