"""The edges of an image, where a window meets the pad. Handling them apart leaves the inner loops with no tests."""

from collections.abc import Sequence

from korch.dialects.expr import Expr, as_index, clamp, split_sum, var, walk
from korch.dialects.kernel import Stage
from korch.dialects.primitive import reads_only_constants
from korch.dialects.scalar import const, is_const, substitute, transform
from korch.dialects.scalar_ops import identity
from korch.passes.codegen.cpu.emitter import lane_of

TESTS = ("within", "min", "max")
_WIDEST_EDGE = 8


def interior(stage: Stage, pixel: Expr) -> range | None:
    """Where along an axis whole windows lie inside the image. None if that is everywhere, or is not known."""
    taps = frozenset(stage.reduced)
    tests = [
        expr
        for expr in stage.nodes
        if expr.op in TESTS and pixel in expr.vars and not expr.vars.isdisjoint(taps) and expr.vars <= taps | {pixel}
    ]

    def is_inside(place: Expr) -> bool:
        return not any(expr.op in TESTS for expr in walk(*(substitute(test, {pixel: place}) for test in tests)))

    if not tests:
        return None
    edge = range(min(_WIDEST_EDGE, pixel.extent))
    start = next((at for at in edge if is_inside(as_index(at))), None)
    last = next((pixel.high - at for at in edge if is_inside(as_index(pixel.high - at))), None)
    if start is None or last is None:
        return range(0) if pixel.extent <= _WIDEST_EDGE else None
    return range(start, last + 1) if is_inside(var("inside", last + 1 - start) + start) else None


def is_neutral(term: Expr, combiner: str) -> bool:
    """Whether a term leaves a reduction as it is. A weight is taken to be finite, as an activation cannot be."""
    if combiner == "addf" and term.op == "mulf":
        return any(is_const(zero, 0) and reads_only_constants(other) for zero, other in (term.args, term.args[::-1]))
    return is_const(term, identity(combiner, term.dtype))


def live_taps(
    terms: Sequence[Expr], combiner: str, tap: Expr, taps: frozenset[Expr]
) -> tuple[tuple[Expr, Expr], list[Expr]] | None:
    """The bounds of `tap` outside of which all the terms are pad, and the terms within those."""
    for guard in walk(*terms):
        if guard.op != "within" or guard.vars & taps != {tap} or lane_of(guard):
            continue
        step = split_sum(guard.args[0])[1].get(tap, 0)
        rest = guard.args[0] - tap * step
        if (
            step > 0
            and tap not in rest.vars
            and all(is_neutral(_given(term, guard, False), combiner) for term in terms)
        ):
            start, stop = (clamp((end - rest + step - 1) // step, 0, tap.extent) for end in guard.data)
            return (start, stop), [_given(term, guard, True) for term in terms]
    return None


def _given(term: Expr, guard: Expr, holds: bool) -> Expr:
    return transform(term, {guard: const(holds, "i1")}.get)
