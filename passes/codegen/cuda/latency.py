"""A roofline model of a tiled kernel, for choosing with no GPU and for deciding what to measure first on one.

The constants are set so that a BERT-base layer in seven kernels takes about the 29 us that it did on an H100.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from korch.dialects.kernel import Stage
from korch.dialects.tensor import NUMPY_TYPES
from korch.passes.codegen.cuda.hardware import WARP_THREADS, Gpu
from korch.passes.codegen.cuda.nest import column_count, reduced_count
from korch.passes.codegen.cuda.tally import StageWork, Work, tally
from korch.passes.codegen.cuda.tiling import Tiling, blocks, steps_alike
from korch.passes.codegen.workload import Workload, workload
from korch.passes.target import Target

_LAUNCH_US = 1.3  # Between two kernels of a graph.
_START_US = 0.03  # Between two programs on one multiprocessor.
_ROUND_TRIP_US = 0.5  # Of a load that nothing hides.
_EXCHANGE_US = 0.07  # Of a reduction across a tile, or of one step of a dot with its barriers.
_SOFTMAX_INSTRUCTIONS = 10  # For each score.
_PLACING_INSTRUCTIONS = 14  # For an access that has to find its own place in a filter.
_BYTES_PER_CYCLE = 48  # From the second-level cache to one multiprocessor.
_NOT_OVERLAPPED = 0.1  # Of the time that each lesser limit takes.
_ACHIEVED = 0.75  # Of any peak rate.
_WARPS_AT_FULL_RATE = 8
_MAX_WARPS = 48
_MAX_PROGRAMS = 16
_REGISTERS = 1 << 16
_SPARE_REGISTERS = 40  # Of a thread, beside those for its tiles.


@dataclass
class Demand:
    """What one program takes."""

    traffic: float = 0
    instructions: float = 0
    tensor_cycles: float = 0
    waiting_us: float = _ROUND_TRIP_US  # What no amount of bandwidth shortens.
    stepping_us: float = 0  # The same for the steps of dots, which overlap with their traffic.
    shared_bytes: float = 0
    held: int = 0  # The most elements in registers at once.


def demand_of(tiling: Tiling, gpu: Gpu, precision: str) -> Demand:
    return _Counter(tiling, gpu, precision).demand


def latency_us(tiling: Tiling, demand: Demand, work: Workload, gpu: Gpu, target: Target) -> float:
    threads = tiling.warps * WARP_THREADS
    registers = threads * (_SPARE_REGISTERS + 1.5 * demand.held / threads)
    fitting = min(_MAX_WARPS / tiling.warps, _REGISTERS / registers, gpu.shared_bytes / (demand.shared_bytes + 1024))
    queued = blocks(tiling.programs, target.processors)
    together = max(1, min(int(fitting), queued, _MAX_PROGRAMS))
    waves = blocks(queued, together)

    active = min(tiling.programs, target.processors)
    bandwidth = min(_BYTES_PER_CYCLE * gpu.cycles_per_us, gpu.cache_bytes_per_us / active)
    issuing = min(1, 0.1 + together * tiling.warps / _WARPS_AT_FULL_RATE)
    loading = queued * demand.traffic / bandwidth
    cycles = demand.tensor_cycles + demand.instructions / (gpu.float_lanes * issuing)
    computing = queued * cycles / (_ACHIEVED * gpu.cycles_per_us)
    exposed = waves if together == 1 else 1  # Otherwise one program works while another waits.
    waiting = waves * demand.stepping_us + (waves - exposed) * demand.waiting_us
    limits = [loading, computing, _fetching_us(work, gpu), waiting, queued * _START_US]
    return _LAUNCH_US + exposed * demand.waiting_us + _overlapped_us(limits)


def busy_share(tiling: Tiling, alone_us: float, target: Target) -> float:
    """How much of the device a kernel holds, from its launch to its end. A program holds a whole multiprocessor."""
    return min(1, tiling.programs / target.processors) * (1 - _LAUNCH_US / alone_us)


def group_latency_us(tilings: Sequence[Tiling], work: Workload, gpu: Gpu, target: Target) -> float:
    """In one launch, every program takes the shared memory and the registers of the member that needs most."""
    demands = [demand_of(tiling, gpu, target.precision) for tiling in tilings]
    shared_bytes, held = max(each.shared_bytes for each in demands), max(each.held for each in demands)
    longest = packed = 0.0
    for tiling, demand in zip(tilings, demands):
        crowded = replace(demand, shared_bytes=shared_bytes, held=held)
        alone_us = latency_us(tiling, crowded, workload(tiling.nest.kernel), gpu, target)
        longest = max(longest, alone_us - _LAUNCH_US)
        packed += alone_us * busy_share(tiling, alone_us, target)
    return _LAUNCH_US + _overlapped_us([longest, packed, _fetching_us(work, gpu)])


def _fetching_us(work: Workload, gpu: Gpu) -> float:
    """Weights are cold. Activations were just written, and stay in the cache if they fit."""
    cold = work.weight_bytes + work.activation_bytes * (work.activation_bytes > gpu.cache_bytes / 2)
    return cold / (_ACHIEVED * gpu.memory_bytes_per_us)


def _overlapped_us(limits: Sequence[float]) -> float:
    return max(limits) + _NOT_OVERLAPPED * (sum(limits) - max(limits))


class _Counter:
    def __init__(self, tiling: Tiling, gpu: Gpu, precision: str) -> None:
        self._tiling, self._nest, self._gpu, self._precision = tiling, tiling.nest, gpu, precision
        self._tiles: dict[Stage | int, tuple[int, int]] = {}  # Of each sweep: their width, and how many.
        self._staged = 0.0
        self._accumulators = 0
        self.demand = Demand(held=tiling.rows)
        for extent in self._nest.stored:
            self._tiles[extent] = tiling.share(extent)
            self.demand.waiting_us += (self._tiles[extent][1] - 1) * _ROUND_TRIP_US
        for stage, work in tally(self._nest).items():
            self._count(stage, work)
        self.demand.shared_bytes = max(self.demand.shared_bytes, self._staged)
        self.demand.held = max(self.demand.held, self._accumulators * (2 if self._nest.resident else 1))

    def _count(self, stage: Stage, work: StageWork) -> None:
        nest, extent = self._nest, column_count(stage)
        is_statistic = nest.softmax and stage in (nest.softmax.peak, nest.softmax.total)
        if is_statistic or (stage in nest.weighing and not work.written):
            return  # Its contraction counts it.
        if work.written:
            self._add(work.written, *self._tiles[extent])
        if extent == 1:
            self._add(work.outer, 1, 1)
            if work.inner:
                self._count_fold(stage, work.inner)
            return
        evaluated = []
        for sweep in nest.sweeps[stage]:
            width, count = self._tiles[sweep]
            if count > 1 or (width, count) not in evaluated:  # A row that is one tile stays in registers.
                evaluated.append((width, count))
                self._add(work.outer, width, count * nest.repeats[stage])
                if sweep in nest.dots:
                    self._staged += work.outer.held_bytes(self._tiling.rows, width) * min(self._tiling.stages, count)
        if not work.inner:
            return
        for width, count in evaluated:
            if work.by_column:
                twins = nest.twins[stage]
                self._count_dot(stage, work.inner, work.by_column, width * twins, count * nest.repeats[stage] // twins)
            else:
                terms = reduced_count(stage) * count * nest.repeats[stage]
                self._add(work.inner, width, terms, extra=1)
                self.demand.waiting_us += _ROUND_TRIP_US * (terms - 1) / (1 if nest.dots else 12)

    def _add(self, work: Work, width: int, count: int, extra: float = 0) -> None:
        rows, demand = self._tiling.rows, self.demand
        demand.traffic += count * work.traffic(rows, width)
        # A tile smaller than the program is computed by every thread all the same.
        demand.instructions += (
            count * max(rows * width, self._tiling.warps * WARP_THREADS) * (work.instructions + extra)
        )
        demand.held = max(demand.held, rows * width)

    def _count_fold(self, stage: Stage, inner: Work) -> None:
        width = self._tiling.width(reduced_count(stage))
        steps = blocks(reduced_count(stage), width)
        self._tiles[stage] = width, steps
        self._add(inner, width, steps, extra=1)
        is_at_hand = not self._nest.dots or not inner.accesses or self._tiling.is_loaded_early(stage)
        is_in_registers = steps == 1 and is_at_hand
        self.demand.waiting_us += _EXCHANGE_US + (0 if is_in_registers else steps * _ROUND_TRIP_US * 0.6)

    def _count_dot(self, stage: Stage, by_row: Work, by_column: Work, width: int, count: int) -> None:
        tiling, demand, gpu, dot = self._tiling, self.demand, self._gpu, self._nest.dots[stage]
        rows, depth = tiling.rows, tiling.depth_of(stage)
        steps = blocks(reduced_count(stage), depth)
        total = count * steps
        self._tiles[stage] = depth, total
        if self._nest.softmax and self._nest.softmax.stage is stage:
            self._add(Work(_SOFTMAX_INSTRUCTIONS, ()), depth, total)
            demand.stepping_us += 2 * _EXCHANGE_US * total
        self._add(by_row, depth, total if steps > 1 else 1)
        demand.traffic += total * by_column.traffic(width, depth)
        demand.instructions += total * width * depth * by_column.instructions
        if steps > 1 and not steps_alike(stage, depth):
            demand.instructions += total * rows * depth * _PLACING_INSTRUCTIONS / by_row.shortest_vector
        is_computed = dot.by_row.op not in ("load", "select") or not by_row.accesses
        self._accumulators += rows * (
            width * min(self._nest.repeats[stage] // self._nest.twins[stage], 2) + depth * is_computed // 2
        )

        height = width if self._nest.row_axis else rows
        is_by_warp = not gpu.has_wgmma or height < 64 or tiling.warps < 4
        if dot.dtype == "f32" and self._precision != "tf32":
            rate = gpu.float_lanes * 0.7
        else:
            rate = gpu.tensor_multiply_adds / (2 if dot.dtype == "f32" else 1)
            rate *= 0.55 if gpu.has_wgmma and is_by_warp else 1
        itemsize = NUMPY_TYPES[dot.dtype].itemsize
        # Without `wgmma`, each row and each column of warps reads its operands from shared memory anew.
        operands = (rows + width) * depth * itemsize * (tiling.warps**0.5 if is_by_warp else 1)
        demand.tensor_cycles += total * max(rows * width * depth / rate, operands / 128)

        is_pipelined = by_row.is_vectorized and by_column.is_vectorized
        ahead = max(1, tiling.stages - 1) if is_pipelined else 1
        is_inner = steps == 1 and self._nest.feeds_dot(stage)
        demand.stepping_us += (total - 1) * max(_EXCHANGE_US, 0 if is_inner else _ROUND_TRIP_US / ahead)
        demand.waiting_us += 0.25 + _ROUND_TRIP_US * (count - 1) * (steps > 1)
        staged = by_row.held_bytes(rows, depth) * (min(tiling.stages, steps) if is_pipelined else 1)
        staged += by_column.held_bytes(width, depth) * (min(tiling.stages, total) if is_pipelined else 1)
        self._staged += staged + rows * depth * itemsize * is_computed
        demand.shared_bytes = max(demand.shared_bytes, min(rows * width * 4, 32 << 10))
