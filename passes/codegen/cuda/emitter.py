"""A tiled nest as a Triton function: its grid, its sweeps and its reductions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from korch.dialects.expr import Expr, as_index, extents, minimum, points, unflatten
from korch.dialects.kernel import Kernel, Stage
from korch.dialects.scalar import const, within
from korch.dialects.scalar_ops import identity
from korch.passes.codegen.cuda.band import visible_steps
from korch.passes.codegen.cuda.elements import Elements
from korch.passes.codegen.cuda.indices import Indices, Places, Span, spread
from korch.passes.codegen.cuda.nest import columns_of, reduced_count
from korch.passes.codegen.cuda.operations import TYPES, op_source
from korch.passes.codegen.cuda.quick_math import QUICK
from korch.passes.codegen.cuda.softmax import OnlineSoftmax
from korch.passes.codegen.cuda.source import SCALAR, Loop, Scope, Shape, Source, Value, along, joint_shape
from korch.passes.codegen.cuda.tiling import MIN_DOT_SIZE, Tiling, blocks
from korch.passes.codegen.cuda.tma import load_box

ENTRY = "korch_kernel"
MAX_UNROLLED = 12
_ROOMY_TILE = 2048  # The most accumulators in a warp that leave registers for other tiles.


def triton_source(tiling: Tiling, precision: str) -> str:
    """A module that needs `tl`, `libdevice` and `jit`. Its `ENTRY` takes the inputs, then the outputs."""
    emitter = _Emitter(tiling, precision, "tl.program_id(0)")
    entry = _function(ENTRY, _buffers(tiling.nest.kernel), emitter.body())
    return "\n".join([*emitter.combiners.values(), entry])


def group_source(group: Kernel, tilings: Sequence[Tiling], precision: str) -> str:
    """The same for a group, whose members each have a run of the programs. Triton inlines their functions."""
    combiners: dict[str, str] = {}
    members, branches, first = [], ["program = tl.program_id(0)"], 0
    for number, tiling in enumerate(tilings):
        emitter, buffers = _Emitter(tiling, precision, "program"), _buffers(tiling.nest.kernel)
        members.append(_function(f"member{number}", f"program, {buffers}", emitter.body()))
        combiners |= emitter.combiners
        test = f"{'elif' if number else 'if'} program < {first + tiling.programs}"
        branches += [
            "else:" if tiling is tilings[-1] else f"{test}:",
            f"    member{number}(program - {first}, {buffers})",
        ]
        first += tiling.programs
    return "\n".join([*combiners.values(), *members, _function(ENTRY, _buffers(group), branches)])


def _buffers(kernel: Kernel) -> str:
    return ", ".join(map(str, (*kernel.inputs, *kernel.outputs)))


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    return "\n".join([f"@jit\ndef {name}({parameters}):", *(f"    {line}" for line in body), ""])


class _Emitter:
    def __init__(self, tiling: Tiling, precision: str, program_id: str) -> None:
        self._tiling, self._nest = tiling, tiling.nest
        self._dot_precision = "tf32" if precision == "tf32" else "ieee"
        self._row_axis, self._column_axis = self._nest.row_axis, 1 - self._nest.row_axis
        self._source = Source()
        self._indices = Indices(self._source)
        self._elements = Elements(self._source, self._indices, self._nest, self._reduce, precision)
        self.combiners: dict[str, str] = {}  # The functions that the body calls, by name.
        self._dots = {stage.reduction: stage for stage in self._nest.dots}
        self._program_id = program_id
        self._has_computed_operand = False

    def body(self) -> list[str]:
        tiling, program = self._tiling, self._source.let(self._program_id)
        if tiling.programs == tiling.tiles:
            self._write_tile(self._indices.variable(program, 0, tiling.tiles - 1), self._source.root)
        else:
            with self._source.loop(tiling.tiles, self._source.root) as loop:
                self._write_tile(self._indices.step(loop), loop.body)
                # Joined with the dot's loop, this one loads ahead into the next tile. But where an operand comes from
                # registers, Triton 3.6 then reads the last tile's sums without waiting for them.
                joined = not self._has_computed_operand
                loop.over = f"tl.range({program}, {tiling.tiles}, {tiling.programs}, flatten={joined})"
        return self._source.root.lines

    def _write_tile(self, number: Expr, scope: Scope) -> None:
        nest, tiling = self._nest, self._tiling
        if nest.has_column_blocks:  # Neighbouring programs should share their activations, as splits do.
            row_block, self._batch, self._split = unflatten(
                number, (tiling.row_blocks, nest.batch_count, tiling.splits)
            )
        else:
            self._batch, row_block, self._split = unflatten(
                number, (nest.batch_count, tiling.row_blocks, tiling.splits)
            )
        self._rows = self._indices.span(nest.tiled_rows(nest.stages[-1]), self._row_axis, tiling.rows, row_block)
        self._load_statistics()
        # The widest stores go first: they pass through a softmax's contraction before anything reads its sum.
        for extent, stages in sorted(nest.stored.items(), reverse=True):
            self._store(extent, stages, scope)

    def _row_places(self, stage: Stage) -> Places:
        return spread(self._batch, self._nest.scalar_rows(stage)) | self._rows.places(self._nest.tiled_rows(stage))

    def _store(self, extent: int, stages: Sequence[Stage], scope: Scope) -> None:
        width, steps = self._tiling.share(extent)
        with self._source.loop(steps, scope) as loop:
            block, count = self._split * steps + self._indices.step(loop), blocks(extent, width)
            span = self._indices.span(columns_of(stages[0]), self._column_axis, width, minimum(block, count - 1))
            for stage in stages:
                places = self._row_places(stage) | span.places(columns_of(stage))
                if stage in self._nest.dots and self._tiling.loads_early:
                    self._load_epilogue(stage, places, width)
                self._contract_twins(stage, places)
                for store in stage.stores:
                    if store.tensor in self._nest.kernel.outputs:
                        value = self._elements.value(store.value, places)
                        self._elements.store(store.target, value, places, [within(block, 0, count)])

    def _load_statistics(self) -> None:
        """The partial sums of a norm are asked for before a dot's loop, and combined after it."""
        for fold in self._nest.folds:
            if self._tiling.is_loaded_early(fold):
                with self._sweep(fold.reduced, self._tiling.width(reduced_count(fold)), {}) as (_, span):
                    places = self._row_places(fold) | span.places(fold.reduced)
                    for access in fold.loads:
                        if access.data not in self._nest.producers:
                            self._elements.guarded(access, places, [span.live], const(0, access.dtype))

    def _contract_twins(self, reader: Stage, places: Places) -> None:
        """Two tiles of one product, as a gate and what it gates, share a loop and the operand that has the rows."""
        for stage, accesses in self._nest.dot_reads(reader).items():
            twins = [self._elements.places_read(access, places) for access in accesses]
            shapes = {self._indices.shape_of(each.values()) for each in twins}
            is_plain = self._nest.twins[stage] > 1 and len(shapes) == 1
            if is_plain and stage.reduction and all(self._is_separable(stage, each, *shapes) for each in twins):
                for twin, total in zip(twins, self._contract(stage, twins, *shapes)):
                    self._elements.define(stage.reduction, twin, total)

    def _load_epilogue(self, stage: Stage, places: Places, width: int) -> None:
        """A bias or a residual that is asked for before the dot's loop has arrived by its end."""
        has_room = self._tiling.rows * width <= _ROOMY_TILE * self._tiling.warps
        for access in stage.loads:
            is_after = access.vars.isdisjoint(stage.reduced) and access.data not in self._nest.producers
            if is_after and has_room:
                self._elements.value(access, places)

    @contextmanager
    def _sweep(
        self, variables: Sequence[Expr], width: int, places: Places, steps: Sequence[Expr] = ()
    ) -> Iterator[tuple[Loop, Span]]:
        """A loop over a reduction's variables, a tile's columns at a time. `steps` may narrow its range."""
        over = "range({}, {})".format(*map(self._indices.value, steps)) if steps else ""
        with self._source.loop(blocks(points(variables), width), self._indices.scope_of(places.values()), over) as loop:
            yield loop, self._indices.span(variables, self._column_axis, width, self._indices.step(loop))

    def _reduce(self, reduction: Expr, places: Places) -> Value:
        shape = self._indices.shape_of(places.values())
        if shape[self._column_axis] == 1:
            return self._fold(reduction, places, shape)
        stage = self._dots.get(reduction)
        if not stage or not self._is_separable(stage, places, shape):
            return self._window(reduction, places, shape)
        if self._nest.softmax and self._nest.softmax.stage is stage:
            return self._attend(self._nest.softmax, places, shape)
        return self._contract(stage, [places], shape)[0]

    def _is_separable(self, stage: Stage, places: Places, shape: Shape) -> bool:
        dot = self._nest.dots[stage]
        return min(shape) >= MIN_DOT_SIZE and all(
            self._indices.shape_of(place for variable, place in places.items() if variable in operand.vars)[axis] == 1
            for operand, axis in ((dot.by_row, self._column_axis), (dot.by_column, self._row_axis))
        )

    def _fold(self, reduction: Expr, places: Places, shape: Shape) -> Value:
        (combiner, variables), dtype = reduction.data, reduction.dtype
        width, start = self._tiling.width(points(variables)), const(identity(combiner, dtype), dtype)
        shape = joint_shape([shape, along(self._column_axis, width)])
        with self._sweep(variables, width, places) as (loop, span):
            total = self._elements.guarded(reduction.args[0], places | span.places(variables), [span.live], start)
            if loop.steps > 1:
                carried = loop.carry(self._elements.constant(start), shape)
                total = loop.update(carried, self._elements.apply(combiner, dtype, carried, total))
        return self._across_columns(combiner, dtype, self._source.broadcast(total, shape))

    def _across_columns(self, combiner: str, dtype: str, tile: Value) -> Value:
        axis = self._column_axis
        if tile.shape[axis] == 1:
            return tile
        name = f"{combiner}_{dtype}"
        self.combiners[name] = _function(name, "x, y", [f"return {op_source(combiner, 'xy', dtype, dtype)}"])
        shape = along(axis, 1, tile.shape[1 - axis])
        if shape == SCALAR:
            return self._source.let(
                f"tl.reduce(tl.reshape({tile}, [{tile.shape[axis]}]), 0, {name})", tile, shape=shape
            )
        return self._source.let(f"tl.reduce({tile}, {axis}, {name}, keep_dims=True)", tile, shape=shape)

    def _window(self, reduction: Expr, places: Places, shape: Shape) -> Value:
        (combiner, variables), dtype, body = reduction.data, reduction.dtype, reduction.args[0]
        looped = len(variables) if self._nest.dots else looped_count(variables)
        outer, inner = variables[:looped], variables[looped:]
        with self._source.loop(points(outer), self._indices.scope_of(places.values())) as loop:
            total = carried = loop.carry(self._elements.constant(const(identity(combiner, dtype), dtype)), shape)
            places = places | spread(self._indices.step(loop), outer)
            for point in itertools.product(*map(range, extents(inner))):
                here = places | dict(zip(inner, map(as_index, point)))
                if combiner == "addf" and body.op == "mulf":
                    x, y = (self._source.broadcast(self._elements.value(arg, here), shape) for arg in body.args)
                    total = self._elements.apply("fma", dtype, x, y, total)
                else:
                    total = self._elements.apply(combiner, dtype, total, self._elements.value(body, here))
            return loop.update(carried, total)

    def _contract(self, stage: Stage, tiles: Sequence[Places], shape: Shape) -> list[Value]:
        dot, depth = self._nest.dots[stage], self._tiling.depth_of(stage)
        innermost = max(tiles, key=lambda places: self._indices.scope_of(places.values()).depth)
        with self._sweep(stage.reduced, depth, innermost) as (loop, span):
            totals = []
            for places in tiles:
                total = loop.carry(self._elements.constant(const(0, "f32")), shape)
                by_row = self._operand(dot.by_row, places | span.places(stage.reduced), span)
                totals.append(loop.update(total, self._multiply_add(stage, places, loop, by_row, total)))
            return totals

    def _operand(self, operand: Expr, places: Places, step: Span) -> Value:
        if self._tiling.tma and operand.op == "load" and operand.data not in self._nest.producers:
            offset = self._elements.offset(operand, places)
            if box := load_box(self._source, self._indices, operand.data, offset, step):
                return box
        value = self._elements.guarded(operand, places, [step.live], const(0, operand.dtype))
        self._has_computed_operand |= value not in self._elements.loaded or 1 in value.shape
        return value

    def _multiply_add(self, stage: Stage, places: Places, loop: Loop, by_row: Value, total: Value) -> Value:
        dot, depth = self._nest.dots[stage], self._tiling.depth_of(stage)
        span = self._indices.span(stage.reduced, self._row_axis, depth, self._indices.step(loop))
        by_column = self._operand(dot.by_column, places | span.places(stage.reduced), span)
        left, right = (by_column, by_row) if self._row_axis else (by_row, by_column)
        left = self._source.broadcast(left, (total.shape[0], depth))
        right = self._source.broadcast(right, (depth, total.shape[1]))
        text = f'tl.dot({left}, {right}, {total}, input_precision="{self._dot_precision}")'
        return self._source.let(text, left, right, total, shape=total.shape)

    def _attend(self, softmax: OnlineSoftmax, places: Places, shape: Shape) -> Value:
        elements, let, stage = self._elements, self._source.let, softmax.stage
        dtype, depth = self._nest.dots[stage].dtype, self._tiling.depth_of(stage)
        hidden, rows = const(-math.inf, "f32"), shape[self._row_axis]
        zero, per_row = elements.constant(const(0, "f32")), along(self._row_axis, rows)
        assert softmax.peak.reduction
        larger = softmax.peak.reduction.data[0]

        quick = QUICK * (dtype != "f32")  # The weights are rounded to that type.
        exp = partial(elements.apply, "exp", "f32", variant=quick)
        steps = visible_steps(self._nest, depth, places, self._indices)
        with self._sweep(stage.reduced, depth, places, steps) as (loop, span):
            peak = loop.carry(elements.constant(hidden), per_row)
            total, result = loop.carry(zero, per_row), loop.carry(zero, shape)
            scores = elements.guarded(softmax.scores, places | span.places(stage.reduced), [span.live], hidden)
            scores = self._source.broadcast(scores, along(self._row_axis, rows, depth))
            new_peak = elements.apply(larger, "f32", peak, self._across_columns(larger, "f32", scores))
            # While every key so far is masked, shifting by the maximum would make NaN of them.
            shift = let(f'tl.where({new_peak} == float("-inf"), 0.0, {new_peak})', new_peak)
            weights = exp(elements.apply("subf", "f32", scores, shift))
            new_total, rescaled = self._across_columns("addf", "f32", weights), result
            if loop.steps > 1:
                decay = exp(elements.apply("subf", "f32", peak, shift))
                new_total = elements.apply("fma", "f32", total, decay, new_total)
                rescaled = elements.apply("mulf", "f32", result, decay)
            new_result = self._multiply_add(
                stage, places, loop, let(f"{weights}.to({TYPES[dtype]})", weights), rescaled
            )
            peak, total = loop.update(peak, new_peak), loop.update(total, new_total)
            result = loop.update(result, new_result)

        # A row with no key at all is NaN in the plain softmax.
        spoiled = let(f'tl.where({peak} == float("-inf"), float("nan"), 0.0)', peak)
        total, result = elements.apply("addf", "f32", total, spoiled), elements.apply("addf", "f32", result, spoiled)
        for fold, value in ((softmax.peak, peak), (softmax.total, total)):
            if fold and fold.reduction and value.scope is self._source.root:  # Readers may be in any loop.
                elements.define(fold.reduction, self._row_places(fold), value)
        weight = total
        for op, factor in softmax.scalings:
            scale, variant = elements.value(factor, places), quick * (op == "divf")
            result, weight = (elements.apply(op, "f32", each, scale, variant=variant) for each in (result, weight))
        return let(f"tl.where({weight} != {weight}, 0.0, {result})", weight, result) if softmax.zeroes_nan else result


def looped_count(variables: Sequence[Expr]) -> int:
    """How many of a window's variables, from the outermost, are left to a loop. The rest are unrolled."""
    return next(count for count in range(len(variables) + 1) if points(variables[count:]) <= MAX_UNROLLED)
