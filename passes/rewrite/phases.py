"""A transposed convolution, which is a plain one with zeros between its pixels, as convolutions that skip them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from korch.dialects.evaluate import tabulate
from korch.dialects.expr import Expr, clamp, var, walk
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.scalar import all_of, const, convert, is_const, select, substitute, transform, unwidened, within
from korch.passes.rewrite.builder import Rewriter, in_memory_order
from korch.passes.rewrite.windows import Window, apart_from, sliding


@dataclass(frozen=True)
class _Spacing:
    """Along a window, the image is zero but at the sources in `live`."""

    window: Window
    live: range

    @property
    def end(self) -> Expr:
        """Of the filter, counted in step with `live`. Its remainder is the output's phase."""
        return self.window.pixel + (self.window.tap.high + self.live.step - self.live.start % self.live.step)

    @property
    def place(self) -> Expr:
        """In the image without its zeros. It starts a step early, so that no index is negative."""
        return var(f"dense{self.window.source}", self.end.high // self.live.step + 1)

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        """The phases from a start to a stop, with how many taps each of them has."""
        count, longer = divmod(self.window.tap.extent, self.live.step)
        return [run for run in ((0, longer, count + 1), (longer, self.live.step, count)) if run[0] < run[1] and run[2]]


def _spacing(build: Rewriter, image: Expr, window: Window) -> _Spacing | None:
    source = window.source
    guards = [expr for expr in walk(image) if expr.op == "within" and expr.vars == {source}]
    needed = [guard for guard in guards if is_const(transform(image, {guard: const(False, "i1")}.get), 0)]
    if not needed or not reads_only_constants(all_of(needed)):
        return None
    live = np.flatnonzero(tabulate(all_of(needed), [source], build.graph.value_of)).tolist()
    step = math.gcd(*np.diff(live).tolist())
    return _Spacing(window, range(live[0], live[-1] + 1, step)) if step > 1 else None


def skip_inserted_zeros(build: Rewriter, primitive: Primitive) -> Expr | None:
    """Phases with equally many taps share a convolution. A zero tap that evened them out would spread NaN."""
    term = primitive.body.args[0] if primitive.reduced and primitive.body.data[0] == "addf" else None
    if term is None or term.op != "mulf":
        return None
    for left, right in (term.args, term.args[::-1]):
        producer = build.operand(left)
        if not producer or producer.kind != "layout":
            continue
        pixels = [axis for axis in primitive.axes if axis not in right.vars]
        windows, image = sliding(unwidened(left), pixels, primitive.reduced)
        image = build.look_through(image) or image
        if spacings := list(filter(None, (_spacing(build, image, window) for window in windows))):
            return _by_phases(build, primitive, _dense(build, primitive, image, windows, spacings), right, spacings)
    return None


def _dense(
    build: Rewriter, primitive: Primitive, image: Expr, windows: Sequence[Window], spacings: Sequence[_Spacing]
) -> Expr:
    """A load of the image without its zeros, at each spacing's `place`."""
    for each in spacings:
        live, start = each.live, each.live.start // each.live.step + 1
        number = var("number", len(live))  # Its range rids the image of its guards and clamps.
        inside = substitute(image, {each.window.source: number * live.step + live.start})
        inside = substitute(inside, {number: clamp(each.place - start, 0, number.high)})
        image = select(within(each.place, start, start + len(live)), inside, const(0, image.dtype))
    plain = {window.source: window.pixel + window.tap for window in windows if window.source in image.vars}
    variables = [*(each.place for each in spacings), *plain, *apart_from(primitive.domain, windows)]
    return substitute(build.store(image, in_memory_order(image, variables)), plain)


def _by_phases(build: Rewriter, primitive: Primitive, dense: Expr, right: Expr, spacings: Sequence[_Spacing]) -> Expr:
    result = const(0, right.dtype)
    for runs in itertools.product(*(each.runs for each in spacings)):
        places, taps, guards = {}, {}, []
        parts: dict[Expr, list[Expr]] = {}
        writing: dict[Expr, Expr] = {}
        for axis, (each, (start, stop, count)) in enumerate(zip(spacings, runs)):
            window, factor, least = each.window, each.live.step, each.end.low // each.live.step
            coarse = var(f"coarse{axis}", each.place.extent - least)
            phase, tap = var(f"phase{axis}", stop - start), var(f"tap{axis}", count)
            back = count - 1 - tap
            places[each.place] = coarse + least - back
            taps[window.tap] = window.tap.high - (phase + start) - back * factor
            parts |= {window.pixel: [coarse, phase], window.tap: [tap]}
            writing |= {coarse: each.end // factor - least, phase: each.end % factor - start}
            guards.append(within(each.end % factor, start, stop))
        axes, summed = (
            [part for whole in group for part in parts.get(whole, [whole])]
            for group in (primitive.axes, primitive.reduced)
        )
        total = build.contract(convert(substitute(dense, places), right.dtype), substitute(right, taps), summed, axes)
        total = substitute(total, {variable: index for variable, index in writing.items() if variable.op == "var"})
        result = select(all_of(guards), total, result)
    return result
