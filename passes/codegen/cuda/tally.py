"""What each stage does for one element of a tile. This holds for every configuration, so it is counted once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from korch.dialects.expr import Expr, points, walk
from korch.dialects.kernel import Stage
from korch.dialects.scalar import cost_of, offset_of
from korch.dialects.tensor import INDEX, NUMPY_TYPES
from korch.passes.codegen.cuda.hardware import VECTOR_BYTES
from korch.passes.codegen.cuda.nest import Nest, columns_of, stride_of

_SECTOR_BYTES = 32  # The least that a cache moves.
_INSTRUCTIONS = {"divf": 10, "exp": 9, "floordiv": 3, "mod": 5, "within": 2, "min": 1, "max": 1, "sum": 1}
_SHARED_OVER_ROWS = 0.25  # A thread holds a few rows of each of its columns.
_NEIGHBOURS_IN_CACHE = 0.3  # The part of a sliding window's reads that the first-level cache misses.


@dataclass(frozen=True)
class Access:
    itemsize: int
    by_row: bool
    by_column: bool
    axis: int | None  # Along which it lies in memory: 0 for the rows, 1 for the columns.
    run: int  # How many elements lie side by side there.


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
    def is_vectorized(self) -> bool:
        """Whether Triton can load it ahead of its use, which takes accesses of four bytes."""
        return all(each.run * each.itemsize % 4 == 0 for each, _ in self.accesses if each.by_row and each.by_column)


@dataclass(frozen=True)
class StageWork:
    outer: Work  # Around the reduction.
    inner: Work | None  # In the reduction; for a dot, in the operand that has the rows.
    by_column: Work | None  # In a dot's other operand, whose "rows" here are the dot's columns.
    written: Work | None
    repeats: int  # How many times a sweep evaluates the stage, as when a window slides over it.


@lru_cache(maxsize=1 << 10)
def tally(nest: Nest) -> dict[Stage, StageWork]:
    repeats = dict.fromkeys(nest.stages, 1)
    result = {}
    for stage in reversed(nest.stages):
        is_window = stage not in nest.dots and stage not in nest.folds
        reads: Counter[tuple[Stage, bool]] = Counter()
        for access in stage.loads:
            if access.data in nest.producers:
                is_inside = not access.vars.isdisjoint(stage.reduced)
                reads[nest.producers[access.data], is_inside] += points(stage.reduced) if is_inside and is_window else 1
        for (producer, _), count in reads.items():
            if columns_of(producer):
                repeats[producer] = max(repeats[producer], count * repeats[stage])
        result[stage] = _stage_work(nest, stage, repeats[stage])
    return result


def _stage_work(nest: Nest, stage: Stage, repeats: int) -> StageWork:
    rows, columns, reduced = nest.tiled_rows(stage), columns_of(stage), stage.reduced

    def work(nodes: Sequence[Expr], rows: Sequence[Expr], columns: Sequence[Expr], reuse: float = 1) -> Work:
        in_memory = [each for each in nodes if each.op != "load" or each.data not in nest.producers]
        return _work(in_memory, tuple(rows), tuple(columns), reuse)

    outer = work([each for each in stage.nodes if each.vars.isdisjoint(reduced)], rows, columns)
    targets = [store.target for store in stage.stores if store.tensor in nest.kernel.outputs]
    written = _work(targets, rows, columns, 1) if targets else None
    if dot := nest.dots.get(stage):
        by_row, by_column = list(walk(dot.by_row)), list(walk(dot.by_column))
        return StageWork(outer, work(by_row, rows, reduced), work(by_column, columns, reduced), written, repeats)
    if not stage.reduction:
        return StageWork(outer, None, None, written, repeats)
    inside = [each for each in stage.nodes if not each.vars.isdisjoint(reduced)]
    if not columns:
        return StageWork(outer, work(inside, rows, reduced), None, written, repeats)
    terms = points(stage.axes) * points(reduced)
    largest = max((each.data.size for each in inside if each.op == "load"), default=terms)
    reuse = min(1, max(_NEIGHBOURS_IN_CACHE, largest / terms))
    return StageWork(outer, work(inside, rows, columns, reuse), None, written, repeats)


def _work(nodes: Sequence[Expr], rows: tuple[Expr, ...], columns: tuple[Expr, ...], reuse: float) -> Work:
    instructions = 0.0
    accesses: dict[Access, float] = {}
    for expr in nodes:
        by_row, by_column = not expr.vars.isdisjoint(rows), not expr.vars.isdisjoint(columns)
        share = (1 if by_row or not rows else _SHARED_OVER_ROWS) * (by_column or not columns)
        if expr.op == "load":
            access, cost = _access(expr, rows, columns)
            accesses[access] = accesses.get(access, 0) + reuse
            instructions += share * cost
        elif expr.dtype != INDEX and expr.op != "within":
            instructions += share * _INSTRUCTIONS.get(expr.op, cost_of(expr))
    return Work(instructions, tuple(accesses.items()))


@lru_cache(maxsize=1 << 16)
def _access(access: Expr, rows: tuple[Expr, ...], columns: tuple[Expr, ...]) -> tuple[Access, float]:
    """With the instructions that it takes for an element."""
    itemsize = NUMPY_TYPES[access.dtype].itemsize
    axis, run, is_regular = None, 1, False
    for candidate, variables in ((1, columns), (0, rows)):
        if variables and variables[-1] in access.vars and (stride := stride_of(access, variables[-1])) <= 2:
            axis, run = candidate, variables[-1].extent
            for variable in reversed(variables[:-1]):
                run *= variable.extent if stride_of(access, variable) == run else 1
            bent = [each for each in walk(offset_of(access)) if each.op in ("min", "max") or each.op == "floordiv"]
            is_regular = stride == 1 and all(each.op == "floordiv" or variables[-1] not in each.vars for each in bent)
            run = run if is_regular else run | 1  # An odd run cannot be read as vectors.
            break
    else:
        if columns and columns[-1] not in access.vars:  # Neighbours read the same element.
            run = _SECTOR_BYTES
            axis = 1
    vector = min(run & -run, VECTOR_BYTES // itemsize)
    addressing = sum(_INSTRUCTIONS.get(each.op, 0) for each in walk(*access.args))
    found = Access(itemsize, not access.vars.isdisjoint(rows), not access.vars.isdisjoint(columns), axis, run)
    return found, (4 + addressing) / vector
