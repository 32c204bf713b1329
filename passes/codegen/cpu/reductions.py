"""The loops that fill a register tile's accumulators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr, as_index, points
from korch.dialects.scalar import const, substitute
from korch.dialects.scalar_ops import identity
from korch.passes.codegen.cpu.access import Group, spread
from korch.passes.codegen.cpu.emitter import Emitter, lane_of, lanes

_MAX_FULLY_UNROLLED = 150  # Accumulations.
# A long sum is taken in runs that start from zero, so that its error grows with neither the length nor the mean.
_RUN, _CONTRACTION_RUN = 256, 8192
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
        elif self._unrolls(extent * below):
            for position in map(as_index, range(extent)):
                self._nest(inner, {**values, **spread(group, position)}, totals, done, innermost)
        else:
            with self.out.loop(extent, None, totals, self._type) as position:
                here = {**values, **spread(group, position)}
                self._run(
                    totals,
                    extent * below,
                    lambda run: self._nest(inner, here, run, done * extent + position, innermost),
                )

    def _unrolls(self, length: int) -> bool:
        """A contraction has no registers to spare for the loads that unrolled windows share."""
        return not self.is_contraction and length * len(self.terms) <= _MAX_FULLY_UNROLLED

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
        unroll = extent if self._unrolls(extent) else min(self.unroll, extent)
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
            term = substitute(term, values)
            if self.combiner == "addf" and term.op == "mulf":
                # Vectors first: a tile's rows then need only one broadcast in a register at a time.
                factors = sorted(term.args, key=lambda factor: lane_of(factor) is None)
                left, right = (self.out.operand(factor, self.is_vector) for factor in factors)
                op = "vector.fma" if self.is_vector else "math.fma"
                totals[place] = self.out.emit(f"{op} {left}, {right}, {totals[place]} : {self._type}")
            else:
                totals[place] = self._combine(totals[place], self.out.operand(term, self.is_vector))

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
