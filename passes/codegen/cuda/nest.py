"""How a kernel's axes lie on two-dimensional tiles, whatever their sizes.

Each program takes a block of the tiled rows, and one value of each other row. A stage's remaining axes are its
columns. A stage that others read is evaluated where they read it, so it needs no memory. A reduction becomes
- a *dot*, if it is a contraction with the rows on one side and the columns on the other;
- a *fold* across a tile, if its stage has no columns;
- a *window* otherwise: a serial loop in which each element of a tile has its own total.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, points, split_sum
from korch.dialects.kernel import Kernel, Stage
from korch.dialects.primitive import Contraction
from korch.dialects.scalar import const, convert, loads, offset_of, select
from korch.dialects.tensor import NARROW_FLOATS, Tensor
from korch.passes.codegen.cuda.softmax import OnlineSoftmax, match_online_softmax

_MAX_RESIDENT_COLUMNS = 1024
_MAX_RECOMPUTED = 2  # A rotary embedding reads each element twice.
_SMALL_WINDOW = 16
_LARGE_WINDOW = 256
_MANY_OUTPUTS = 1 << 16  # Enough to fill a GPU with no help from the reduced axes.
_SHORT_FOLDS = 8  # Folds this many times shorter than a row cost little to repeat in each program that shares it.
_RECENT_STAGES = 256
_SCATTERED = 1 << 20


@dataclass(frozen=True)
class Dot:
    """The operands of a contraction, in the type that the hardware multiplies."""

    by_row: Expr
    by_column: Expr

    @property
    def dtype(self) -> str:
        return self.by_row.dtype


@dataclass(frozen=True, eq=False)
class Nest:
    kernel: Kernel
    stages: tuple[Stage, ...]  # The kernel's, with the rows that were chosen here.
    tiled: tuple[int, ...]  # The positions among the rows of those that a tile spans.
    dots: dict[Stage, Dot]
    row_axis: int = 0  # Tensor cores want the activations on axis 0, even when the rows are channels.

    @cached_property
    def producers(self) -> dict[Tensor, Stage]:
        return {stage.result: stage for stage in self.stages[:-1]}

    @cached_property
    def private(self) -> set[Tensor]:
        """The results that come straight from memory, and that one load alone reads. Its guards hold for them too."""
        reads = Counter(access.data for stage in self.stages for access in stage.loads)
        return {
            result
            for result, stage in self.producers.items()
            if reads[result] == 1
            and not stage.reduction
            and all(each.data not in self.producers for each in stage.loads)
        }

    def tiled_rows(self, stage: Stage) -> tuple[Expr, ...]:
        return tuple(stage.rows[position] for position in self.tiled)

    def scalar_rows(self, stage: Stage) -> tuple[Expr, ...]:
        return tuple(row for position, row in enumerate(stage.rows) if position not in self.tiled)

    @cached_property
    def row_count(self) -> int:
        return points(self.tiled_rows(self.stages[-1]))

    @cached_property
    def batch_count(self) -> int:
        return points(self.scalar_rows(self.stages[-1]))

    @cached_property
    def has_column_blocks(self) -> bool:
        """Whether the rows that no tile spans only pick blocks of a dot's columns."""
        products = [(stage, stage.contraction) for stage in self.dots if stage.contraction]
        return any(set(self.scalar_rows(stage)) <= set(product.n) for stage, product in products)

    @cached_property
    def stored(self) -> dict[int, list[Stage]]:
        """The stages with outputs, by their number of columns. Each group is written in one sweep."""
        groups: dict[int, list[Stage]] = {}
        for stage in self.stages:
            if any(store.tensor in self.kernel.outputs for store in stage.stores):
                groups.setdefault(column_count(stage), []).append(stage)
        return groups

    @cached_property
    def folds(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.reduction and not columns_of(stage)]

    @cached_property
    def softmax(self) -> OnlineSoftmax | None:
        if len(self.dots) != 2:
            return None
        last = list(self.dots)[-1]
        return match_online_softmax(last, self.dots[last].by_row, self.folds, self.producers)

    @cached_property
    def weighing(self) -> set[Stage]:
        """The stages between a softmax's maximum and its contraction. The online form takes their place."""
        found = {self.softmax.peak} if self.softmax else set()
        for stage in self.stages[: self.stages.index(self.softmax.stage)] if self.softmax else ():
            if any(self.producers.get(access.data) in found for access in stage.loads):
                found.add(stage)
        return found

    @cached_property
    def sweeps(self) -> dict[Stage, set[Stage | int]]:
        """Where each stage's columns are evaluated: in the reduction of a later stage, or in a group of stores."""
        found: dict[Stage, set[Stage | int]] = {stage: set() for stage in self.stages}
        for count, group in self.stored.items():
            for stage in group:
                found[stage].add(count)
        for stage in reversed(self.stages):
            if self.softmax and stage in (self.softmax.peak, self.softmax.total):
                continue
            is_own_sweep = stage in self.dots or stage in self.folds
            for access in stage.loads:
                if access.data in self.producers and columns_of(self.producers[access.data]):
                    is_inside = is_own_sweep and not access.vars.isdisjoint(stage.reduced)
                    found[self.producers[access.data]] |= {stage} if is_inside else found[stage]
        return found

    @cached_property
    def repeats(self) -> dict[Stage, int]:
        """How many times a sweep evaluates each stage, as when a window slides over it."""
        repeats = dict.fromkeys(self.stages, 1)
        for stage in reversed(self.stages):
            window = 1 if stage in self.dots or stage in self.folds else reduced_count(stage)
            reads: Counter[tuple[Stage, bool]] = Counter()
            for access in stage.loads:
                if access.data in self.producers and columns_of(self.producers[access.data]):
                    is_inside = not access.vars.isdisjoint(stage.reduced)
                    reads[self.producers[access.data], is_inside] += window if is_inside else 1
            for (producer, _), count in reads.items():
                repeats[producer] = max(repeats[producer], count * repeats[stage])
        return repeats

    @cached_property
    def dot_extents(self) -> frozenset[int]:
        """The lengths of the sweeps that evaluate a dot."""
        return frozenset(_extent(sweep) for stage in self.dots for sweep in self.sweeps[stage])

    @cached_property
    def resident(self) -> frozenset[int]:
        """The lengths of the sweeps that must be one tile, so that they share a dot's result in registers."""
        return frozenset(column_count(stage) for stage in self.dots if len(self.sweeps[stage]) > 1)

    @cached_property
    def split_extent(self) -> int:
        """The length of the sweep whose blocks go to different programs, or 1."""
        count = column_count(self.stages[-1])
        if not self.dots:
            return count if sum(map(reduced_count, self.folds)) * _SHORT_FOLDS <= count else 1
        return count if self.sweeps[list(self.dots)[-1]] == {count} and count not in self.resident else 1

    def dot_reads(self, stage: Stage) -> dict[Stage, list[Expr]]:
        """Where a stage reads the results of earlier dots, outside its own reduction."""
        reads: dict[Stage, list[Expr]] = {}
        for access in stage.loads:
            if self.producers.get(access.data) in self.dots and access.vars.isdisjoint(stage.reduced):
                reads.setdefault(self.producers[access.data], []).append(access)
        return reads

    @cached_property
    def twins(self) -> dict[Stage, int]:
        """How many tiles of each dot share its loop: all that the last stage reads, if no other reads any."""
        counts = dict.fromkeys(self.dots, 1)
        for stage, reads in self.dot_reads(self.stages[-1]).items():
            is_private = all(access.data != stage.result for each in self.stages[:-1] for access in each.loads)
            if is_private and len(self.sweeps[stage]) == 1 and not (self.softmax and self.softmax.stage is stage):
                counts[stage] = len(reads)
        return counts

    def feeds_dot(self, stage: Stage) -> bool:
        return any(sweep in self.dots for sweep in self.sweeps[stage])


@lru_cache(maxsize=_RECENT_STAGES)
def columns_of(stage: Stage) -> tuple[Expr, ...]:
    return tuple(axis for axis in stage.axes if axis.op == "var" and axis not in stage.rows)


@lru_cache(maxsize=_RECENT_STAGES)
def column_count(stage: Stage) -> int:
    return points(columns_of(stage))


@lru_cache(maxsize=_RECENT_STAGES)
def reduced_count(stage: Stage) -> int:
    return points(stage.reduced)


def _extent(sweep: Stage | int) -> int:
    return sweep if isinstance(sweep, int) else reduced_count(sweep)


@lru_cache(maxsize=1 << 16)
def stride_of(access: Expr, variable: Expr) -> int:
    """How far apart, as a rule, the elements lie that neighbouring values of a variable read."""
    return _slope(offset_of(access), variable)


def _slope(index: Expr, variable: Expr) -> int:
    if variable not in index.vars:
        return 0
    if index.op == "sum":
        return sum(abs(factor) * _slope(atom, variable) for atom, factor in split_sum(index)[1].items())
    if index.op in ("mod", "min", "max", "floordiv"):
        slope = max(_slope(arg, variable) for arg in index.args)
        return slope // index.data if index.op == "floordiv" else slope
    return 1 if index is variable else _SCATTERED


@lru_cache(maxsize=1 << 10)
def nest_of(kernel: Kernel) -> Nest:
    """Raises `Unsupported`, but never for a kernel of one stage."""
    if len(kernel.stages) == 1:
        return _single_nest(kernel)
    if any(stage.contraction for stage in kernel.stages):
        return _contracting_nest(kernel)
    return Nest(kernel, kernel.stages, tuple(range(len(kernel.rows))), {})


def _single_nest(kernel: Kernel) -> Nest:
    (stage,) = kernel.stages
    axes = tuple(axis for axis in stage.axes if axis.op == "var")
    product = stage.contraction
    if product and _suits_tensor_cores(product):
        stage = replace(stage, rows=(*product.batch, *product.m))
        tiled = tuple(range(len(product.batch), len(stage.rows)))
        return Nest(kernel, (stage,), tiled, {stage: Dot(*_operands(kernel, product))})
    rows = axes if stage.reduction and not _is_window(stage) else _map_rows(stage, axes)
    return Nest(kernel, (replace(stage, rows=rows),), tuple(range(len(rows))), {})


def _suits_tensor_cores(product: Contraction) -> bool:
    """A matrix times a vector is a fold."""
    return product.left.dtype == "f32" and not product.left.vars.isdisjoint(product.m)


def _is_window(stage: Stage) -> bool:
    count, reduced = reduced_count(stage), set(stage.reduced)
    if count <= _SMALL_WINDOW:
        return True
    indices = [index for access in stage.loads for index in access.args]
    slides = any(index.vars & reduced and index.vars - reduced for index in indices)
    is_along_memory = stage.reduced[-1].extent > _SMALL_WINDOW and any(
        stride_of(access, stage.reduced[-1]) == 1 for access in stage.loads
    )
    return not is_along_memory and (points(stage.axes) >= _MANY_OUTPUTS or (slides and count <= _LARGE_WINDOW))


def _map_rows(stage: Stage, axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """None, as a rule. For a transpose they end in the axis along which the operand lies in memory."""
    lookups = loads(*(index for access in stage.loads for index in access.args))
    gathered = {variable for lookup in lookups for variable in lookup.vars}
    if not gathered.isdisjoint(axes) and axes[-1] not in gathered:  # One lookup then serves a whole row.
        return axes[: 1 + max(position for position, axis in enumerate(axes) if axis in gathered)]
    for access in [*stage.loads, *(store.target for store in stage.stores)]:
        if axes and points(access.vars) * 4 >= points(axes) and stride_of(access, axes[-1]) > 2:
            for position, axis in enumerate(axes):
                if stride_of(access, axis) == 1:
                    return axes[: position + 1]
    return ()


def _contracting_nest(kernel: Kernel) -> Nest:
    kept = set(range(len(kernel.rows)))
    for stage in kernel.stages:
        if stage.contraction and not columns_of(stage):  # A dot needs columns, and any row may serve as one.
            kept -= {position for position, row in enumerate(stage.rows) if row in stage.contraction.n}
    stages = tuple(replace(each, rows=tuple(each.rows[row] for row in sorted(kept))) for each in kernel.stages)

    tiled, dots, row_axis = set(range(len(kept))), {}, 0
    for stage in stages:
        if not (product := stage.contraction):
            continue
        columns = set(columns_of(stage))
        if not _suits_tensor_cores(product) or not (columns <= set(product.n) or columns <= set(product.m)):
            raise Unsupported("the rows that its stages share are not one side of a matrix product")
        left, right = _operands(kernel, product)
        row_axis = int(columns <= set(product.m))
        dots[stage] = Dot(right, left) if row_axis else Dot(left, right)
        tiled &= {position for position, row in enumerate(stage.rows) if row in (product.n if row_axis else product.m)}
    if not tiled:
        raise Unsupported("its stages share no rows of a matrix product")
    nest = Nest(kernel, stages, tuple(sorted(tiled)), dots, row_axis)
    _check_dots(nest)
    return nest


def _check_dots(nest: Nest) -> None:
    for stage, dot in nest.dots.items():
        if any(access.data in nest.producers for access in loads(dot.by_column)):
            raise Unsupported("an earlier stage feeds the operand that all rows share")
        count = column_count(stage)
        if any(_extent(sweep) * nest.repeats[stage] > _MAX_RECOMPUTED * count for sweep in nest.sweeps[stage]):
            raise Unsupported("its readers would compute a contraction many times over")
        fits = count <= _MAX_RESIDENT_COLUMNS and all(_extent(sweep) == count for sweep in nest.sweeps[stage])
        if len(nest.sweeps[stage]) > 1 and not fits:
            raise Unsupported("a contraction is read several times, and does not fit in one tile")


def _operands(kernel: Kernel, product: Contraction) -> tuple[Expr, Expr]:
    """Narrow, if the primitives declare them so. Fusing may have dropped a rounding that is due here."""
    sides = [product.left, product.right]
    for dtype in NARROW_FLOATS:
        narrowed = [_narrowed(side, dtype) for side in sides]
        declared = [each.contraction for each in kernel.primitives if each.contraction]
        if all(narrowed) or all(_narrowed(each.left, dtype) and _narrowed(each.right, dtype) for each in declared):
            sides = [narrow or convert(side, dtype) for narrow, side in zip(narrowed, sides)]
            break
    return sides[0], sides[1]


def _narrowed(value: Expr, dtype: str) -> Expr | None:
    """The same values in a narrow type, if they came from it."""
    if value.op == "extf" and value.args[0].dtype == dtype:
        return value.args[0]
    if value.op == "const" and const(value.data, dtype).data == value.data:
        return const(value.data, dtype)
    if value.op == "select":
        chosen, other = (_narrowed(arg, dtype) for arg in value.args[1:])
        return select(value.args[0], chosen, other) if chosen and other else None
    return None
