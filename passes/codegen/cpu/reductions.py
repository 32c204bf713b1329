"""The loops that fill a register tile's accumulators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from korch.dialects.expr import Expr, as_index, points, split_sum, walk
from korch.dialects.scalar import const, loads, substitute
from korch.dialects.scalar_ops import identity
from korch.passes.codegen.cpu.access import Group, joined_runs, spread
from korch.passes.codegen.cpu.edges import TESTS, is_neutral, live_taps
from korch.passes.codegen.cpu.emitter import Emitter, lane_of, lanes

_MAX_FULLY_UNROLLED = 150  # Accumulations.
# A long sum is taken in runs that start from zero, so that its error grows with neither the length nor the mean.
_RUN, _CONTRACTION_RUN = 256, 8192
_MAX_UNROLLED_TAPS = 11
_NAN_KEEPING = {"maximumf": "ogt", "minimumf": "olt"}

Values = Mapping[Expr, Expr]


@dataclass
class Accumulation:
    """One reduction at each place of a tile. `terms` are its operand there, with the reduced variables still free."""

    out: Emitter
    combiner: str
    terms: Sequence[Expr]
    is_vector: bool
    unroll: int
    is_contraction: bool = False
    each_step: Callable[[Expr], None] | None = None  # Is told the count of steps so far, in each innermost loop.
    _bounds: dict[Group, tuple[Expr, Expr]] = field(default_factory=dict)
    _edged: set[Expr] = field(default_factory=set)  # Taps that meet the pad at different places of the tile.

    @property
    def _type(self) -> str:
        return self.out.type_of(self.terms[0].dtype, self.is_vector)

    def _start(self) -> str:
        dtype = self.terms[0].dtype
        return self.out.operand(const(identity(self.combiner, dtype), dtype), self.is_vector)

    def over(self, groups: Sequence[Group]) -> list[str]:
        """The totals, where lanes are different results."""
        totals = [self._start()] * len(self.terms)
        self._nest(groups, {}, totals, as_index(0), self._along_scalars)
        return totals

    def over_windows(self, taps: Group) -> list[str]:
        """As `over`, for a tile that is known to be at an image's edge or known not to be. It skips the pad."""
        for tap in taps[:-1]:
            if live := live_taps(self.terms, self.combiner, tap, frozenset(taps)):
                self._bounds[tap,], self.terms = live
        tests = [expr for expr in walk(*self.terms) if expr.op in TESTS]
        self._edged = {tap for tap in taps if tap.extent <= _MAX_UNROLLED_TAPS and any(t.vars == {tap} for t in tests)}
        apart = [tap for tap in taps if (tap,) in self._bounds]
        return self.over(joined_runs(taps, [*tests, *apart, *(access.args[0] for access in loads(*self.terms))]))

    def over_lanes(self, groups: Sequence[Group]) -> list[str]:
        """The scalar totals, where lanes run along the last group."""
        ways = max(1, min(4 // len(self.terms), points(groups[-1]) // self.out.width))  # To hide the adder's latency.
        totals = [self._start()] * (len(self.terms) * ways)
        self._nest(groups, {}, totals, as_index(0), self._along_lanes)
        results = []
        for total, *others in (totals[row :: len(self.terms)] for row in range(len(self.terms))):
            for other in others:
                total = self._combine(total, other)
            step = self.out.width
            while step := step // 2:
                order = [lane ^ step for lane in range(self.out.width)]
                total = self._combine(total, self.out.shuffled(total, order, self.terms[0].dtype))
            results.append(self.out.emit(f"vector.extract {total}[0] : {self.terms[0].dtype} from {self._type}"))
        return results

    def _nest(
        self, groups: Sequence[Group], values: Values, totals: list[str], done: Expr, innermost: Callable[..., None]
    ) -> None:
        group, *inner = groups
        extent, below = points(group), points(variable for each in inner for variable in each)
        if not inner:
            innermost(group, values, totals, done)
        elif group not in self._bounds and self._unrolls(group, below):
            for position in map(as_index, range(extent)):
                self._nest(inner, {**values, **spread(group, position)}, totals, done, innermost)
        else:
            with self.out.loop(extent, self._bounds.get(group), totals, self._type) as position:
                here = {**values, **spread(group, position)}
                self._run(
                    totals,
                    extent * below,
                    lambda run: self._nest(inner, here, run, done * extent + position, innermost),
                )

    def _unrolls(self, group: Group, below: int = 1) -> bool:
        """A contraction has no registers to spare for the loads that unrolled windows share."""
        is_short = points(group) * below * len(self.terms) <= _MAX_FULLY_UNROLLED
        return self._edged.issuperset(group) or (is_short and not self.is_contraction)

    def _run(self, totals: list[str], length: int, fill: Callable[[list[str]], None]) -> None:
        if self.combiner != "addf" or length <= self._run_length:
            fill(totals)
            return
        run = [self._start()] * len(totals)
        fill(run)
        totals[:] = map(self._combine, totals, run)

    @property
    def _run_length(self) -> int:
        return _CONTRACTION_RUN if self.is_contraction else _RUN

    def _steps(self, count: int, totals: list[str], step: Callable[[Expr, list[str]], None], stride: int) -> None:
        """`count` steps, each of `stride` terms for an accumulator."""
        length = max(1, self._run_length // stride)
        runs, rest = divmod(count, length) if self.combiner == "addf" and count > length else (0, count)

        def loop(first: Expr, extent: int, into: list[str]) -> None:
            with self.out.loop(extent, None, into, self._type) as position:
                step(first + position, into)

        if runs:
            with self.out.loop(runs, None, totals, self._type) as run:
                self._run(totals, count * stride, lambda into: loop(run * length, length, into))
        if rest:
            self._run(totals, count * stride, lambda into: loop(as_index(runs * length), rest, into))

    def _along_scalars(self, group: Group, values: Values, totals: list[str], done: Expr) -> None:
        extent = points(group)
        if self._unrolls(group) and not self.is_contraction:
            self._slide(group, values, totals)
            return
        unroll = extent if self._unrolls(group) else min(self.unroll, extent)
        count = extent // unroll

        def add(position: Expr, into: list[str]) -> None:
            self._add({**values, **spread(group, position)}, into, 0)

        def step(position: Expr, into: list[str]) -> None:
            if self.each_step:
                self.each_step(done * count + position)
            for offset in range(unroll):
                add(position * unroll + offset, into)

        self._steps(count, totals, step, unroll)
        for position in range(count * unroll, extent):
            add(as_index(position), totals)

    def _slide(self, group: Group, values: Values, totals: list[str]) -> None:
        """Terms go in the order of the elements that they read, so that each is loaded once and soon let go."""
        steps = [
            (place, substitute(term, {**values, **spread(group, as_index(position))}))
            for position in range(points(group))
            for place, term in enumerate(self.terms)
        ]
        shared = [access for _, term in steps for access in loads(term) if not access.data.constant]
        if len(set(shared)) < len(shared):
            steps.sort(key=lambda step: _displacement(step[1]))
        for place, term in steps:
            totals[place] = self._added(totals[place], term)

    def _along_lanes(self, group: Group, values: Values, totals: list[str], _done: Expr) -> None:
        extent, width, ways = points(group), self.out.width, len(totals) // len(self.terms)
        count = extent // (width * ways)

        def step(position: Expr, into: list[str]) -> None:
            for way in range(ways):
                self._add({**values, **spread(group, (position * ways + way) * width + lanes(width))}, into, way)

        self._steps(count, totals, step, 1)
        for start in range(count * ways * width, extent, width):
            used, before = min(width, extent - start), totals[: len(self.terms)]
            self._add({**values, **spread(group, lanes(used) + start)}, totals, 0)
            for row, old in enumerate(before if used < width else ()):
                types = f"{self.out.vector_type('i1')}, {self._type}"
                totals[row] = self.out.emit(
                    f"arith.select {self.out.mask(lanes(used))}, {totals[row]}, {old} : {types}"
                )

    def _add(self, values: Values, totals: list[str], way: int) -> None:
        for place, term in enumerate(self.terms, way * len(self.terms)):
            totals[place] = self._added(totals[place], substitute(term, values))

    def _added(self, total: str, term: Expr) -> str:
        if is_neutral(term, self.combiner):
            return total
        if self.combiner != "addf" or term.op != "mulf":
            return self._combine(total, self.out.operand(term, self.is_vector))
        # Vectors first: a tile's rows then need only one broadcast in a register at a time.
        factors = sorted(term.args, key=lambda factor: lane_of(factor) is None)
        left, right = (self.out.operand(factor, self.is_vector) for factor in factors)
        return self.out.emit(f"{'vector' if self.is_vector else 'math'}.fma {left}, {right}, {total} : {self._type}")

    def _combine(self, total: str, term: str) -> str:
        emit, kind = self.out.emit, self._type
        if self.combiner not in _NAN_KEEPING:
            return emit(f"arith.{self.combiner} {total}, {term} : {kind}")
        # Half the instructions of `arith.maximumf` on x86, which also orders the two zeros.
        types = f"{self.out.vector_type('i1')}, {kind}" if self.is_vector else kind
        wins = emit(f"arith.cmpf {_NAN_KEEPING[self.combiner]}, {term}, {total} : {kind}")
        best = emit(f"arith.select {wins}, {term}, {total} : {types}")
        is_nan = emit(f"arith.cmpf uno, {term}, {term} : {kind}")
        return emit(f"arith.select {is_nan}, {term}, {best} : {types}")


def _displacement(term: Expr) -> int:
    return next((split_sum(access.args[0])[0] for access in loads(term) if not access.data.constant), 0)
