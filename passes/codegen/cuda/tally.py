"""What each stage does for one element of a tile. This holds for every configuration, so it is counted once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from korch.dialects.expr import Expr, points, split_sum, walk
from korch.dialects.kernel import Stage
from korch.dialects.scalar import cost_of, offset_of
from korch.dialects.tensor import INDEX, NUMPY_TYPES
from korch.passes.codegen.cuda.hardware import VECTOR_BYTES
from korch.passes.codegen.cuda.nest import Nest, columns_of, stride_of
from korch.passes.codegen.cuda.quick_math import QUICK, quickened

Variables = tuple[Expr, ...]

_SECTOR_BYTES = 32  # The least that a cache moves.
_INSTRUCTIONS = {"divf": 16, "exp": 9, "floordiv": 3, "mod": 5, "within": 2, "min": 1, "max": 1, "sum": 1}
_QUICK_INSTRUCTIONS = 4
_SHARED_OVER_ROWS = 0.25  # A thread holds a few rows of each of its columns.
_NEIGHBOURS_IN_CACHE = 0.3  # The part of a sliding window's reads that the first-level cache misses.


@dataclass(frozen=True)
class Access:
    itemsize: int
    by_row: bool
    by_column: bool
    axis: int | None  # Along which it lies in memory: 0 for the rows, 1 for the columns.
    run: int  # How many elements lie side by side there.
    vector: int  # How many of them one instruction moves.


@dataclass(frozen=True)
class Work:
    instructions: float
    accesses: tuple[tuple[Access, float], ...]  # With how many there are of each.

    def traffic(self, rows: int, columns: int) -> float:
        """The bytes that a tile moves, in whole sectors."""
        total = 0.0
        for access, count in self.accesses:
            run = 1 if access.axis is None else min(access.run, columns if access.axis else rows)
            elements = (rows if access.by_row else 1) * (columns if access.by_column else 1)
            total += count * elements * max(access.itemsize, _SECTOR_BYTES / run)
        return total

    def held_bytes(self, rows: int, columns: int) -> float:
        return sum(
            count * each.itemsize * (rows if each.by_row else 1) * (columns if each.by_column else 1)
            for each, count in self.accesses
        )

    @property
    def shortest_vector(self) -> int:
        return min((each.vector for each, _ in self.accesses if each.by_row and each.by_column), default=VECTOR_BYTES)

    @property
    def is_vectorized(self) -> bool:
        """Whether Triton can load it ahead of its use, which takes accesses of four bytes."""
        return all(each.vector * each.itemsize >= 4 for each, _ in self.accesses if each.by_row and each.by_column)


@dataclass(frozen=True)
class StageWork:
    outer: Work  # Around the reduction.
    inner: Work | None  # In the reduction; for a dot, in the operand that has the rows.
    by_column: Work | None  # In a dot's other operand, whose "rows" here are the dot's columns.
    written: Work | None


@lru_cache(maxsize=1 << 10)
def tally(nest: Nest) -> dict[Stage, StageWork]:
    """Readers come first."""
    return {stage: _stage_work(nest, stage) for stage in reversed(nest.stages)}


def _stage_work(nest: Nest, stage: Stage) -> StageWork:
    rows, columns, reduced = nest.tiled_rows(stage), columns_of(stage), stage.reduced
    targets = [store.target for store in stage.stores if store.tensor in nest.kernel.outputs]

    def work(nodes: Iterable[Expr], rows: Variables, columns: Variables, reads: int = 1) -> Work:
        """Where there are more `reads` than elements, neighbours share them through the first-level cache."""
        instructions = 0.0
        accesses: dict[Access, float] = {}
        for expr in nodes:
            by_row, by_column = not expr.vars.isdisjoint(rows), not expr.vars.isdisjoint(columns)
            share = (1 if by_row or not rows else _SHARED_OVER_ROWS) * (by_column or not columns)
            if expr.op != "load":
                is_arithmetic = expr.dtype != INDEX and expr.op != "within"
                instructions += share * is_arithmetic * _instructions(expr)
            elif expr.data not in nest.producers or expr in targets:
                access, cost = _access(expr, rows, columns)
                missed = min(1, max(_NEIGHBOURS_IN_CACHE, expr.data.size / reads))
                accesses[access] = accesses.get(access, 0) + missed
                instructions += share * cost
        return Work(instructions, tuple(accesses.items()))

    nodes = list(walk(*(quickened(store.value) for store in stage.stores)))
    outer = work([each for each in nodes if each.vars.isdisjoint(reduced)], rows, columns, points(stage.axes))
    inside = [each for each in nodes if not each.vars.isdisjoint(reduced)]
    written = work(targets, rows, columns) if targets else None
    if dot := nest.dots.get(stage):
        by_row, by_column = work(walk(dot.by_row), rows, reduced), work(walk(dot.by_column), columns, reduced)
        return StageWork(outer, by_row, by_column, written)
    if not stage.reduction:
        return StageWork(outer, None, None, written)
    if not columns:
        return StageWork(outer, work(inside, rows, reduced), None, written)
    return StageWork(outer, work(inside, rows, columns, points(stage.axes) * points(reduced)), None, written)


def _instructions(expr: Expr) -> int:
    expr = quickened(expr)
    return _QUICK_INSTRUCTIONS if expr.data == QUICK else _INSTRUCTIONS.get(expr.op, cost_of(expr))


@lru_cache(maxsize=1 << 16)
def _access(access: Expr, rows: Variables, columns: Variables) -> tuple[Access, float]:
    """With the instructions that it takes for an element."""
    itemsize = NUMPY_TYPES[access.dtype].itemsize
    axis, run, vector = None, 1, 1
    for candidate, variables in ((1, columns), (0, rows)):
        if variables and variables[-1] in access.vars and stride_of(access, variables[-1]) <= 2:
            axis, run, along = candidate, variables[-1].extent, {variables[-1]}
            for variable in reversed(variables[:-1]):
                if stride_of(access, variable) == run:
                    run, along = run * variable.extent, along | {variable}
            vector = math.gcd(VECTOR_BYTES // itemsize, run, _alignment(access, variables[-1], along))
            break
    else:
        if columns and columns[-1] not in access.vars:  # Neighbours read the same element.
            axis, run, vector = 1, _SECTOR_BYTES, VECTOR_BYTES // itemsize
    addressing = sum(_INSTRUCTIONS.get(each.op, 0) for each in walk(*access.args))
    by_row, by_column = (not access.vars.isdisjoint(each) for each in (rows, columns))
    return Access(itemsize, by_row, by_column, axis, run, vector), (4 + addressing) / vector


def _alignment(access: Expr, fastest: Expr, along: set[Expr]) -> int:
    """What the start of each run is a multiple of. Zero stands for any number."""
    is_bent = any(each.op in ("min", "max") and fastest in each.vars for each in walk(offset_of(access)))
    if is_bent or stride_of(access, fastest) != 1:
        return 1
    offset, terms = split_sum(offset_of(access))
    return math.gcd(offset, *(factor for atom, factor in terms.items() if atom.vars.isdisjoint(along)))
