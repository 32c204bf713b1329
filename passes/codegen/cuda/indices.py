"""Index expressions as Triton source, over the lanes of tiles, with the hints that lead to vector accesses.

A group of variables is flattened, and the flat index written as `width * block + lane`. The index algebra then
cancels what a reshape undoes, and moves `//` and `%` from the lanes to the scalar block wherever sizes allow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr, as_index, node, points, split_sum, var
from korch.dialects.scalar import substitute, within
from korch.dialects.tensor import INDEX, NUMPY_TYPES, Tensor
from korch.passes.codegen.cuda.hardware import VECTOR_BYTES
from korch.passes.codegen.cuda.source import SCALAR, Loop, Scope, Shape, Source, Value, along, joint_shape

Places = dict[Expr, Expr]  # The index that each of a stage's variables has in the tile at hand.
_INT32_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Span:
    """One block of a flattened group of variables, along one axis of a tile."""

    flat: Expr
    live: Expr  # Which lanes are inside the group.

    def places(self, variables: Sequence[Expr]) -> Places:
        return spread(self.flat, variables)


def spread(flat: Expr, variables: Sequence[Expr]) -> Places:
    """The outermost variable is left to overrun, since a `%` there would only serve lanes that are masked."""
    places = {}
    for variable in reversed(variables[1:]):
        places[variable], flat = flat % variable.extent, flat // variable.extent
    return places | dict.fromkeys(variables[:1], flat)


class Indices:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._values: dict[Expr, Value] = {}
        self._spans: dict[tuple[int, int, int, Expr], Span] = {}
        self._lanes: dict[Expr, Span] = {}

    def variable(self, value: Value, low: int, high: int) -> Expr:
        """A stand-in for a value that the algebra cannot see into."""
        if low == high:
            return as_index(low)
        variable = node("var", INDEX, (), (value.name, low, high), low, high)
        self._values[variable] = value
        return variable

    def step(self, loop: Loop) -> Expr:
        if loop.steps == 1:
            return as_index(0)
        return self.variable(self._source.let(f"tl.cast({loop.counter}, tl.int32)", loop.counter), 0, loop.steps - 1)

    def span(self, variables: Sequence[Expr], axis: int, width: int, block: Expr) -> Span:
        key = (points(variables), axis, width, block)
        if key not in self._spans:
            lane = var(self._source.fresh("lane"), width)
            flat = block * width + lane
            self._spans[key] = Span(flat, within(flat, 0, points(variables)))
            if width > 1:
                text = f"tl.arange(0, {width})[{'None, :' if axis else ':, None'}]"
                self._values[lane] = self._source.let(text, shape=along(axis, width))
                self._lanes[lane] = self._spans[key]
        return self._spans[key]

    def shape_of(self, indices: Iterable[Expr]) -> Shape:
        return joint_shape(self._values[variable].shape for index in indices for variable in index.vars)

    def scope_of(self, indices: Iterable[Expr]) -> Scope:
        """Where an access at these indices can be. Its mask may depend on a loop that they have cancelled out."""
        parts = [part for index in indices for part in (index, *self.live_lanes(index))]
        return self._source.scope_of(self._values[variable] for part in parts for variable in part.vars)

    def live_lanes(self, offset: Expr) -> list[Expr]:
        """The conditions under which an offset is that of a real element."""
        return [span.live for lane, span in self._lanes.items() if lane in offset.vars and span.live.op != "const"]

    def value(self, index: Expr) -> Value:
        """An index, in 32 bits where its range allows, or a `within`."""
        if index not in self._values:
            self._values[index] = self._compute(index)
        return self._values[index]

    def mask(self, conditions: Iterable[Expr]) -> Value:
        first, *others = sorted(map(self.value, conditions), key=_invariant_first)
        for other in others:
            first = self._source.let(f"{first} & {other}", first, other)
        return first

    def access(self, tensor: Tensor, offset: Expr, conditions: Sequence[Expr]) -> tuple[Value, Value | None]:
        """The pointers and the mask of a load or a store."""
        let = self._source.let
        position, mask = self.value(offset), self.mask(conditions) if conditions else None
        # Triton's own analysis loses track of contiguity at `//`, `%`, `min` and `max`.
        if run := self._vector(offset, conditions, VECTOR_BYTES // NUMPY_TYPES[tensor.dtype].itemsize):
            sizes = list(run)
            position = let(f"tl.max_contiguous(tl.multiple_of({position}, {sizes}), {sizes})", position)
            if mask and all(size <= extent for size, extent in zip(run, mask.shape)):
                mask = let(f"tl.max_constancy({mask}, {sizes})", mask)
        position = self._source.broadcast(position, self.shape_of([offset, *conditions]))
        return let(f"{tensor} + {position}", position), mask

    def _vector(self, offset: Expr, conditions: Sequence[Expr], longest: int) -> Shape | None:
        """The longest aligned runs of neighbouring elements, each all inside or all outside of the conditions."""
        for lane in (lane for lane in self._lanes if lane in offset.vars):
            axis = int(self._values[lane].shape[1] > 1)
            others = frozenset().union(offset.vars, *(each.vars for each in conditions)) - {lane}
            if any(self._values[other].shape[axis] > 1 for other in others):
                continue
            for length in (length for length in (16, 8, 4, 2) if length <= min(longest, lane.extent)):
                fine = var("fine", length)
                split = {lane: var("coarse", lane.extent // length) * length + fine}
                is_uniform = all(_is_uniform(substitute(each, split), fine) for each in conditions)
                if is_uniform and _is_aligned_run(substitute(offset, split), fine):
                    return along(axis, length)
        return None

    def _compute(self, index: Expr) -> Value:
        let = self._source.let
        if index.op == "const":
            return let(f"tl.full([], {int(index.data)}, {'tl.int1' if index.dtype == 'i1' else _type(index)})")
        if index.op == "within":
            (start, stop), tested = index.data, index.args[0]
            value = self.value(tested)
            tests = [f"({value} >= {start})"] * (start > tested.low) + [f"({value} < {stop})"] * (stop <= tested.high)
            return let(" & ".join(tests), value)
        is_wide = any(map(_is_wide, (index, *index.args))) or (index.op == "sum" and _reach(index) > _INT32_LIMIT)
        operands = [self._converted(self.value(arg), _is_wide(arg), is_wide) for arg in index.args]
        if index.op == "sum":
            result = self._sum(operands, *index.data)
        elif index.op in ("min", "max"):
            result = let(f"tl.{index.op}imum({operands[0]}, {operands[1]})", *operands)
        else:  # What is under these is never negative, so that Triton's truncating division floors.
            result = let(f"{operands[0]} {'%' if index.op == 'mod' else '//'} {index.data}", *operands)
        return self._converted(result, is_wide, _is_wide(index))

    def _sum(self, atoms: Sequence[Value], offset: int, factors: Sequence[int]) -> Value:
        let = self._source.let
        terms = [atom if factor == 1 else let(f"{atom} * {factor}", atom) for atom, factor in zip(atoms, factors)]
        total, *others = sorted(terms, key=_invariant_first)
        for term in others:
            total = let(f"{total} + {term}", total, term)
        return let(f"{total} + {offset}", total) if offset else total

    def _converted(self, value: Value, is_wide: bool, to_wide: bool) -> Value:
        return value if is_wide == to_wide else self._source.let(f"{value}.to(tl.int{64 if to_wide else 32})", value)

    def widened(self, index: Expr) -> Value:
        """An index as the 64-bit value that scalar ops take."""
        return self._converted(self.value(index), _is_wide(index), True)


def _invariant_first(value: Value) -> tuple[int, bool, Shape]:
    return value.scope.depth, value.shape != SCALAR, value.shape


def _is_wide(index: Expr) -> bool:
    return max(-index.low, index.high) > _INT32_LIMIT


def _type(index: Expr) -> str:
    return "tl.int64" if _is_wide(index) else "tl.int32"


def _reach(index: Expr) -> int:
    """A bound on every partial sum."""
    offset, terms = split_sum(index)
    return abs(offset) + sum(abs(factor) * max(-atom.low, atom.high) for atom, factor in terms.items())


def _is_aligned_run(index: Expr, fine: Expr) -> bool:
    start = index - fine
    offset, terms = split_sum(start)
    return fine not in start.vars and all(each % fine.extent == 0 for each in (offset, *terms.values()))


def _is_uniform(condition: Expr, fine: Expr) -> bool:
    if fine not in condition.vars:
        return True
    return _is_aligned_run(condition.args[0], fine) and all(bound % fine.extent == 0 for bound in condition.data)
