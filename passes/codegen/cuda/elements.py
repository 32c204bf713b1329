"""Scalar expressions as Triton source, for a tile of elements at once."""

from collections.abc import Callable, Iterator, Sequence

from korch.dialects.expr import Expr, as_index, flatten, walk
from korch.dialects.scalar import is_const, rebuild, within
from korch.dialects.tensor import INDEX, is_float
from korch.passes.codegen.cuda.indices import Indices, Places
from korch.passes.codegen.cuda.nest import Nest
from korch.passes.codegen.cuda.operations import constant_source, op_source
from korch.passes.codegen.cuda.quick_math import quickened
from korch.passes.codegen.cuda.source import Source, Value

_INDEX_OPS = ("sum", "floordiv", "mod", "min", "max")
_INT64_LIMIT = 2**63 - 1
Guards = tuple[Expr, ...]  # Each is a `within` over the tile. A value matters only where all of them hold.
_Key = tuple[Expr, frozenset[tuple[Expr, Expr]], Guards]


class Elements:
    def __init__(
        self,
        source: Source,
        indices: Indices,
        nest: Nest,
        reduce: Callable[[Expr, Places], Value],
        precision: str,
    ) -> None:
        self._precision = precision
        self._source = source
        self._indices = indices
        self._producers = nest.producers
        self._shared = nest.producers.keys() - nest.private
        self._reduce = reduce
        self._known: dict[_Key, Value] = {}
        self.loaded: set[Value] = set()  # The values that are just as they lie in memory.
        self._zero_outside: dict[Value, frozenset[Expr]] = {}

    def value(self, expr: Expr, places: Places, guards: Guards = ()) -> Value:
        key = self._key(expr, places, guards)
        if key not in self._known:
            self._known[key] = self._compute(expr, dict(key[1]), key[2])
        return self._known[key]

    def define(self, expr: Expr, places: Places, value: Value) -> None:
        """Have readers take a value that was computed along with another."""
        self._known[self._key(expr, places, ())] = value

    def _key(self, expr: Expr, places: Places, guards: Guards) -> _Key:
        used = {variable: place for variable, place in places.items() if variable in expr.vars}
        if expr.op == "reduce" or (expr.op == "load" and expr.data in self._shared):
            guards = ()  # These are shared with unguarded readers.
        variables = frozenset().union(*(place.vars for place in used.values()))
        return expr, frozenset(used.items()), tuple(guard for guard in guards if guard.vars <= variables)

    def places_read(self, access: Expr, places: Places, guards: Guards = ()) -> Places:
        """Where a load of an earlier stage's result has that stage evaluated."""
        axes = self._producers[access.data].axes
        return {axis: self._index(index, places, guards) for axis, index in zip(axes, access.args)}

    def constant(self, constant: Expr) -> Value:
        return self._source.let(constant_source(constant))

    def apply(self, op: str, dtype: str, *operands: Value, variant: str = "") -> Value:
        """An op whose result has the type of its operands."""
        return self._source.let(op_source(op, [each.name for each in operands], dtype, dtype, variant), *operands)

    def guarded(self, expr: Expr, places: Places, conditions: Sequence[Expr], fill: Expr, outer: Guards = ()) -> Value:
        """`expr` where the conditions hold, and the constant `fill` elsewhere."""
        if any(is_const(condition, False) for condition in conditions):
            return self.constant(fill)
        guards = tuple(condition for condition in conditions if condition.op != "const")
        value = self.value(expr, places, (*outer, *guards))
        is_zero = repr(fill.data) in ("0", "0.0", "False")
        # A masked load with no `where` after it can go straight to shared memory.
        if not guards or (is_zero and self._zero_outside.get(value, frozenset()).issuperset(guards)):
            return value
        return self.apply("select", expr.dtype, self._indices.mask(guards), value, self.constant(fill))

    def store(self, target: Expr, value: Value, places: Places, conditions: Sequence[Expr]) -> None:
        offset = self.offset(target, places)
        guards = [*self._indices.live_lanes(offset), *(each for each in conditions if each.op != "const")]
        pointers, mask = self._indices.access(target.data, offset, guards)
        stored = f"{value}.to(tl.int8)" if target.dtype == "i1" else value
        scope = self._source.scope_of(filter(None, [pointers, mask, value]))
        scope.lines.append(f"tl.store({pointers}, {stored}, {mask})")

    def _compute(self, expr: Expr, places: Places, guards: Guards) -> Value:
        if expr.op == "const":
            return self.constant(expr)
        if expr.op == "var" or expr.op in _INDEX_OPS:
            return self._indices.widened(self._index(expr, places, guards))
        if expr.op == "within":
            return self._indices.value(self._condition(expr, places, guards))
        if expr.op == "reduce":
            return self._reduce(expr, places)
        if expr.op == "load":
            return self._load(expr, places, guards)
        if expr.op == "select" and all(part.op == "within" for part in conjuncts(expr.args[0])):
            return self._select(expr, places, guards)
        expr = quickened(expr, self._precision)
        operands = [self.value(arg, places, guards) for arg in expr.args]
        text = op_source(expr.op, [each.name for each in operands], expr.args[0].dtype, expr.dtype, expr.data or "")
        result = self._source.let(text, *operands)
        if expr.op in ("extf", "truncf") and operands[0] in self._zero_outside:
            self._zero_outside[result] = self._zero_outside[operands[0]]
        return result

    def _select(self, expr: Expr, places: Places, guards: Guards) -> Value:
        """A pad or a concat. Each side is read only where it is chosen, and there it needs no clamps."""
        test, chosen, other = expr.args
        conditions = [self._condition(part, places, guards) for part in conjuncts(test)]
        if other.op == "const":
            return self.guarded(chosen, places, conditions, other, guards)
        if any(is_const(condition, False) for condition in conditions):
            return self.value(other, places, guards)
        inside = [condition for condition in conditions if condition.op != "const"]
        for common in _shared_floats(chosen, other):  # Both sides need it, so a guard would only have it done twice.
            value = self.value(common, places, guards)
            for more in (inside, _complement(inside)):
                self._known[self._key(common, places, (*guards, *more))] = value
        first = self.value(chosen, places, (*guards, *inside))
        if not inside:
            return first
        second = self.value(other, places, (*guards, *_complement(inside)))
        return self.apply("select", expr.dtype, self._indices.mask(inside), first, second)

    def _load(self, access: Expr, places: Places, guards: Guards) -> Value:
        if stage := self._producers.get(access.data):
            return self.value(stage.stores[0].value, self.places_read(access, places, guards), guards)
        offset = self.offset(access, places, guards)
        conditions = list(dict.fromkeys([*self._indices.live_lanes(offset), *guards]))
        pointers, mask = self._indices.access(access.data, offset, conditions)
        text = f"tl.load({pointers}, {mask}, 0)" if mask else f"tl.load({pointers})"
        value = self._source.let(text + " != 0" * (access.dtype == "i1"), *filter(None, [pointers, mask]))
        self._zero_outside[value] = frozenset(conditions)
        self.loaded.add(value)
        return value

    def offset(self, access: Expr, places: Places, guards: Guards = ()) -> Expr:
        return flatten([self._index(index, places, guards) for index in access.args], access.data.shape)

    def _condition(self, test: Expr, places: Places, guards: Guards) -> Expr:
        return within(self._index(test.args[0], places, guards), *test.data)

    def _index(self, index: Expr, places: Places, guards: Guards) -> Expr:
        """An index of a stage, as one over the tile."""
        if index.op == "const":
            return index
        if index.op == "var":
            return places[index]
        if index.op not in _INDEX_OPS:
            assert index.dtype == INDEX
            return self._indices.variable(self.value(index, places), -_INT64_LIMIT, _INT64_LIMIT)
        args = [self._index(arg, places, guards) for arg in index.args]
        if index.op in ("min", "max"):
            low, high = _range_under(args[0] - args[1], guards)
            if high <= 0 or low >= 0:
                return args[0] if (high <= 0) == (index.op == "min") else args[1]
        return rebuild(index, args)


def conjuncts(test: Expr) -> Iterator[Expr]:
    if test.op == "andi":
        for arg in test.args:
            yield from conjuncts(arg)
    else:
        yield test


def _shared_floats(first: Expr, second: Expr) -> list[Expr]:
    """The largest parts that two values have in common, outside their reductions."""
    seen, pending = set(walk(second)), [first]
    shared: list[Expr] = []
    visited: set[Expr] = set()
    while pending:
        if (expr := pending.pop()) in visited or not is_float(expr.dtype):
            continue
        visited.add(expr)
        if expr in seen:
            shared.append(expr)
        elif expr.op != "reduce":
            pending += expr.args
    return shared


def _complement(conditions: Sequence[Expr]) -> Guards:
    """Where the conditions fail, if one range can say it."""
    if len(conditions) == 1:
        (tested,), (start, stop) = conditions[0].args, conditions[0].data
        if start == tested.low:
            return (within(tested, stop, tested.high + 1),)
        if stop == tested.high + 1:
            return (within(tested, tested.low, start),)
    return ()


def _range_under(index: Expr, guards: Guards) -> tuple[int, int]:
    low, high = index.low, index.high
    for guard in guards:
        for sign in (1, -1):
            rest = index - guard.args[0] * sign
            if rest is as_index(rest.low):
                ends = [rest.low + sign * end for end in (guard.data[0], guard.data[1] - 1)]
                low, high = max(low, min(ends)), min(high, max(ends))
    return low, high
