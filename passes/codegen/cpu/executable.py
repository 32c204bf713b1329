"""A kernel as a `stream.executable`: its buffers, its workgroups, and its nests in order."""

import math
from dataclasses import dataclass

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, as_index, extents, flatten, points, split_sum, unflatten
from korch.dialects.kernel import Kernel, Stage
from korch.passes.codegen.cpu.access import Group, flat_tensor, spread
from korch.passes.codegen.cpu.dealing import Deal
from korch.passes.codegen.cpu.emitter import Buffer, Emitter, memory_type
from korch.passes.codegen.cpu.nests import NestPrinter, Share, Tiling, share_of
from korch.passes.codegen.cpu.schedule import SCRATCH_BYTES, Nest, Schedule
from korch.passes.codegen.cpu.tiles import default_tile
from korch.passes.codegen.generator import Config

_ALIGNMENT = 64


@dataclass(frozen=True)
class Partition:
    """How a configuration tiles each nest, and cuts the work into blocks."""

    plan: Schedule
    config: Config
    width: int
    threads: int

    def tile(self, nest: Nest) -> tuple[int, int]:
        lead = self.plan.lead
        if nest is lead or nest.stage.contraction:
            return self.config["rows"], self.config["vectors"]
        rows, vectors = default_tile(nest, self.width)
        if nest.across in self.plan.shared:  # A wider tile would make for too large a block of rows.
            vectors = min(vectors, 2)
        if lead.stage.contraction and not self.plan.goes_by_lines:  # Its tile must divide the block of rows.
            rows = max(each for each in range(1, rows + 1) if self.config["rows"] % each == 0)
        return rows, vectors

    @property
    def unit(self) -> int:
        """The rows that are shared out are cut at multiples of this."""
        if len(self.plan.nests) == 1:
            return self.config["rows"]
        sides = [
            self.tile(nest)[1] * self.width if shared == nest.across else self.tile(nest)[0]
            for nest, shared in zip(self.plan.nests, self.plan.shared)
        ]
        return math.lcm(*sides)

    @property
    def _units(self) -> int:
        plan = self.plan
        return math.ceil(points(plan.shared[0] if len(plan.nests) > 1 else plan.lead.down) / self.unit)

    @property
    def fitting_units(self) -> int:
        """How many units of rows a block's scratch can hold."""
        if points(self.plan.shared[0]) * self.plan.scratch_row_bytes <= SCRATCH_BYTES:
            return self._units
        return SCRATCH_BYTES // (self.unit * self.plan.scratch_row_bytes)

    @property
    def row_blocks(self) -> int:
        """What the configuration asks for, or as many as it takes for a block's scratch to fit."""
        if not self.fitting_units:
            raise Unsupported("one tile of its intermediate results does not fit in local memory")
        return min(max(self.config["row_blocks"], math.ceil(self._units / self.fitting_units)), self._units)

    @property
    def column_blocks(self) -> int:
        tiles = math.ceil(points(self.plan.lead.across) / (self.config["vectors"] * self.width))
        return min(self.config["column_blocks"], tiles) if len(self.plan.nests) == 1 else 1

    @property
    def grid(self) -> tuple[int, int, int]:
        return points(self.plan.lead.fixed), self.row_blocks, self.column_blocks

    @property
    def deal(self) -> Deal:
        return Deal(math.prod(self.grid), self.threads, self.plan.cycles)


def executable_text(kernel: Kernel, partition: Partition, symbol: str) -> str:
    out, count = Emitter(partition.width), partition.deal.workgroups
    bind_buffers(out, kernel)
    print_workgroup(out, partition, workgroup_index(out, count))
    return wrap_executable(out, kernel, count, symbol)


def bind_buffers(out: Emitter, kernel: Kernel) -> None:
    for number, tensor in enumerate((*kernel.inputs, *kernel.outputs)):
        kind = f"memref<{tensor.size}x{memory_type(tensor.dtype)}>"
        name = out.emit(f"stream.binding.subspan %b{number}[{out.value(as_index(0))}] : !stream.binding -> {kind}")
        out.buffers[flat_tensor(tensor)] = Buffer(name, kind, tensor.size, tensor in kernel.outputs, as_index(0))


def workgroup_index(out: Emitter, count: int) -> Expr:
    return out.bind(out.emit("stream.dispatch.workgroup.id[0] : index"), count)


def print_workgroup(out: Emitter, partition: Partition, workgroup: Expr) -> None:
    deal = partition.deal
    bounds = deal.first_block(workgroup), deal.first_block(workgroup + 1)
    with out.loop(deal.blocks, bounds if deal.blocks > 1 else None) as block:
        print_block(out, partition, block)


def wrap_executable(out: Emitter, kernel: Kernel, workgroups: int, symbol: str) -> str:
    bindings = ", ".join(f"%b{number}: !stream.binding" for number in range(len(kernel.inputs) + len(kernel.outputs)))
    return f"""stream.executable private @{symbol} {{
stream.executable.export public @{symbol} workgroups() -> (index, index, index) {{
%count = arith.constant {workgroups} : index
%one = arith.constant 1 : index
stream.return %count, %one, %one : index, index, index
}}
builtin.module {{
func.func @{symbol}({bindings}) {{
{out.text}
return
}}
}}
}}"""


def print_block(out: Emitter, partition: Partition, block: Expr) -> None:
    plan, grid = partition.plan, partition.grid
    fixed, row_block, column_block = unflatten(block, grid)
    rows = share_of(row_block, grid[1], plan.shared[0] if len(plan.nests) > 1 else plan.lead.down, partition.unit)
    columns = share_of(column_block, grid[2], plan.lead.across, partition.config["vectors"] * partition.width)
    strides = {
        stage.result: _allocate_scratch(out, stage, nest, shared, rows)
        for stage, nest, shared in zip(plan.stages, plan.nests, plan.shared)
        if stage.result in plan.scratch
    }

    for nest, shared in zip(plan.nests, plan.shared):
        down, across = (None, rows) if shared and shared == nest.across else (rows, columns)
        columns_first = bool(nest.stage.contraction and partition.config["columns_first"])
        tiling = Tiling(*partition.tile(nest), partition.config["unroll"], columns_first, down, across)
        NestPrinter(out, nest, tiling, strides).print(spread(nest.fixed, fixed))


def _allocate_scratch(out: Emitter, stage: Stage, nest: Nest, shared: Group, rows: Share | None) -> list[int]:
    """Room for one block's rows of a stage's result. Gives the stride of each of its axes."""
    tensor, held = stage.result, rows.longest if rows else points(shared)
    own = tuple(axis for axis in stage.axes if axis not in (*nest.fixed, *shared))
    # Rows lie outermost, unless vectors run along them.
    row_stride, own_stride = (1, held) if shared and nest.across == shared else (points(own), 1)
    offset = flatten(shared, extents(shared)) * row_stride + flatten(own, extents(own)) * own_stride
    size = held * points(own)
    kind = f"memref<{size}x{memory_type(tensor.dtype)}, #iree_codegen.workgroup_local>"
    name = out.emit(f"memref.alloc() alignment = {_ALIGNMENT} : {kind}", depth=0)
    out.buffers[flat_tensor(tensor)] = Buffer(name, kind, size, True, rows.start * row_stride if rows else as_index(0))
    return [split_sum(offset)[1].get(axis, 0) for axis in stage.axes]
