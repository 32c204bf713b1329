"""Printing one nest: its tiles, their reductions and their stores."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr, as_index, extents, minimum, points
from korch.dialects.scalar import cost_of, loads, substitute, within
from korch.dialects.scalar_ops import SCALAR_OPS
from korch.dialects.tensor import Tensor
from korch.passes.codegen.cpu.access import Group, flattened, segments, spread
from korch.passes.codegen.cpu.emitter import Emitter, lane_of, lanes
from korch.passes.codegen.cpu.reductions import Accumulation, Values
from korch.passes.codegen.cpu.scalar_forms import for_cpu
from korch.passes.codegen.cpu.schedule import Nest
from korch.passes.codegen.cpu.tiles import even_sizes

Tile = tuple[Expr, int]  # Where one side of a tile starts, and its size.

_PREFETCHED_BYTES = 1 << 17
_LINE_ELEMENTS = 16
_INTERLEAVED = 4  # Long chains of arithmetic run this many abreast, since each step waits for the one before.


@dataclass(frozen=True)
class Share:
    """The part of a loop that a workgroup runs. The loop is cut at multiples of `unit`, as evenly as can be."""

    number: Expr
    count: int
    extent: int
    unit: int

    @property
    def units(self) -> int:
        return math.ceil(self.extent / self.unit)

    @property
    def start(self) -> Expr:
        return self.number * self.units // self.count * self.unit

    @property
    def stop(self) -> Expr:
        return (self.number + 1) * self.units // self.count * self.unit

    @property
    def longest(self) -> int:
        return min(self.extent, math.ceil(self.units / self.count) * self.unit)


@dataclass(frozen=True)
class Tiling:
    rows: int
    vectors: int
    unroll: int
    columns_first: bool = False  # Whether the loop over columns is the outer one.
    down: Share | None = None
    across: Share | None = None


class NestPrinter:
    def __init__(self, out: Emitter, nest: Nest, tiling: Tiling, strides: Mapping[Tensor, Sequence[int]]) -> None:
        self._out, self._nest, self._tiling = out, nest, tiling
        stage = nest.stage
        self._stores = [
            (flattened(each.target, strides), for_cpu(flattened(each.value, strides))) for each in stage.stores
        ]
        self._reduction = for_cpu(flattened(stage.reduction, strides)) if stage.reduction else None
        self._is_long = any(cost_of(expr) >= SCALAR_OPS["exp"].cost for expr in stage.nodes)

    def print(self, fixed: Values) -> None:
        nest, tiling = self._nest, self._tiling

        def rows() -> Iterator[Tile]:
            return self._tiles(0, points(nest.down), tiling.rows, tiling.down) if tiling.down else self._even_rows()

        with self._out.loop(points(nest.middle)) as position:
            outer = {**fixed, **spread(nest.middle, position)}
            if tiling.columns_first:
                for columns in self._columns():
                    for tile_rows in rows():
                        self._tile(outer, tile_rows, columns)
            else:
                for tile_rows in rows():
                    for columns in self._columns():
                        self._tile(outer, tile_rows, columns)

    def _even_rows(self) -> Iterator[Tile]:
        """Tiles that differ by a row at most. Those at an image's edge stand outside the loops."""
        extent = points(self._nest.down)
        inside = range(extent) if self._nest.interior is None else self._nest.interior
        sizes = even_sizes(extent, self._tiling.rows)
        tiles = zip(itertools.accumulate(sizes, initial=0), sizes)

        def kind(tile: tuple[int, int]) -> tuple[int, int | None]:
            return tile[1], None if tile[0] in inside and sum(tile) - 1 in inside else tile[0]

        for _, alike in itertools.groupby(tiles, kind):
            (start, size), *others = alike
            with self._out.loop(1 + len(others)) as position:
                yield position * size + start, size

    def _columns(self) -> Iterator[Tile]:
        across, share = self._nest.across, self._tiling.across
        parts = [(0, points(across))]
        if len(across) == 1 and not share and not self._nest.stage.contraction:
            parts = segments(across[0], [value for _, value in self._stores])
        for start, stop in parts:
            yield from self._tiles(start, stop - start, self._tiling.vectors * self._out.width, share)

    def _tiles(self, first: int, extent: int, tile: int, share: Share | None) -> Iterator[Tile]:
        """The start and size of the whole tiles, inside their loop, and then of the one that is left over."""
        whole, rest = divmod(extent, tile)
        if whole:
            bounds = (share.start // tile, minimum(share.stop // tile, whole)) if share else None
            with self._out.loop(whole, bounds) as position:
                yield position * tile + first, tile
        if rest and share:
            is_last = self._out.value(within(share.number, share.count - 1, share.count))
            with self._out.region(f"scf.if {is_last}", is_guard=True):
                yield as_index(first + whole * tile), rest
        elif rest:
            yield as_index(first + whole * tile), rest

    def _tile(self, outer: Values, rows: Tile, columns: Tile) -> None:
        nest, out = self._nest, self._out
        starts = range(0, columns[1], out.width)
        vectors = [columns[0] + start + lanes(min(out.width, columns[1] - start)) for start in starts]
        places = [
            {
                **outer,
                **spread(nest.down, rows[0] + row),
                **spread(nest.across, vector),
                **dict(zip(nest.unrolled, map(as_index, choice))),
            }
            for row in range(rows[1])
            for vector in vectors
            for choice in itertools.product(*map(range, extents(nest.unrolled)))
        ]
        if self._reduction:
            self._reduce(self._reduction, places, rows, columns)
        for start in range(0, len(places), _INTERLEAVED):
            some = places[start : start + _INTERLEAVED]
            stores = [
                [(substitute(target, at), substitute(value, at)) for target, value in self._stores] for at in some
            ]
            if self._is_long:
                out.interleave([[value for _, value in each] for each in stores])
            for target, value in itertools.chain(*stores):
                out.store(target, value)

    def _reduce(self, reduction: Expr, places: Sequence[Values], rows: Tile, columns: Tile) -> None:
        nest, out = self._nest, self._out
        needed = list(dict.fromkeys(substitute(reduction, place) for place in places))
        # A tail of one column is scalar, beside whole vectors.
        for is_vector, same in itertools.groupby(sorted(needed, key=_is_vector), _is_vector):
            results = list(same)
            terms = [each.args[0] for each in results]
            accumulation = Accumulation(
                out,
                reduction.data[0],
                terms,
                is_vector or nest.reduces_lanes,
                self._tiling.unroll,
                nest.stage.contraction is not None,
                self._prefetcher(terms[0], rows, columns) if is_vector else None,
            )
            if nest.reduces_lanes:
                totals = accumulation.over_lanes(nest.reduced)
            elif nest.interior is None:
                totals = accumulation.over(nest.reduced)
            else:
                totals = accumulation.over_windows(tuple(itertools.chain(*nest.reduced)))
            for result, total in zip(results, totals):
                out.know(result, total)

    def _prefetcher(self, term: Expr, rows: Tile, columns: Tile) -> Callable[[Expr], None] | None:
        """The operand that stays for the inner loop comes from far away. Each pass fetches a part of the next one."""
        nest, tiling = self._nest, self._tiling
        staying = [access for access in loads(term) if _is_vector(access) == tiling.columns_first]
        if not nest.stage.contraction or nest.interior is not None:
            return None
        if len(staying) != 1 or staying[0].data.nbytes < _PREFETCHED_BYTES:
            return None
        tensor, (offset,), depth = staying[0].data, staying[0].args, points(nest.stage.reduced)
        if tiling.columns_first:
            group, share, start, step, width = nest.down, tiling.down, rows[0], tiling.rows, columns[1]
        else:
            group, share, start, step, width = (
                nest.across,
                tiling.across,
                columns[0],
                tiling.vectors * self._out.width,
                rows[1],
            )
        first = substitute(offset, dict.fromkeys([*nest.stage.reduced, *filter(None, [lane_of(offset)])], as_index(0)))
        is_dense = tensor.constant if tiling.columns_first else (offset - first).high == depth - 1
        if not is_dense:
            return None
        stride = math.ceil(width * tiling.unroll / max(1, (share.longest if share else points(group)) // step))
        this_pass = (start - (share.start if share else 0)) // step
        ahead = first + width * depth + this_pass * (depth // tiling.unroll * stride)

        def prefetch(steps: Expr) -> None:
            for line in range(0, stride, _LINE_ELEMENTS):
                self._out.prefetch(tensor, ahead + steps * stride + line)

        return prefetch


def _is_vector(expr: Expr) -> bool:
    return lane_of(expr) is not None


def share_of(number: Expr, count: int, group: Group, unit: int) -> Share | None:
    return Share(number, count, points(group), unit) if count > 1 else None
