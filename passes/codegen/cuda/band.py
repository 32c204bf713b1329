"""The keys that a tile of queries can see, where a mask by position hides the rest: causal, or a sliding window."""

import math
from collections.abc import Iterator

from korch.dialects.expr import Expr, as_index, maximum, minimum, split_sum, walk, weighted_sum
from korch.dialects.scalar import is_const, substitute
from korch.passes.codegen.cuda.elements import conjuncts
from korch.passes.codegen.cuda.indices import Indices, Places
from korch.passes.codegen.cuda.nest import Nest
from korch.passes.codegen.cuda.softmax import uncast
from korch.passes.codegen.cuda.source import SCALAR

_HIDDEN = -1e30  # Models that avoid infinities mask with the least finite number.


def visible_steps(nest: Nest, depth: int, places: Places, indices: Indices) -> tuple[Expr, ...]:
    """The range of steps outside which every score of the tile is hidden. It is left out if it would be all of them."""
    softmax = nest.softmax
    if not softmax or len(softmax.stage.reduced) != 1:
        return ()
    (key,) = softmax.stage.reduced
    first, stop = as_index(0), as_index(key.extent)
    for test in _tests(softmax.scores, nest):
        slope = split_sum(test.args[0])[1].get(key, 0)
        rest = test.args[0] - key * slope
        if abs(slope) != 1 or key in rest.vars or any(each.op == "load" for each in walk(rest)):
            continue
        (low, high), (start, end) = _range_over_tile(substitute(rest, places), indices), test.data
        first = maximum(first, start - high if slope > 0 else low - end + 1)
        stop = minimum(stop, end - low if slope > 0 else high - start + 1)
    if first.high < depth and stop.low > (key.extent - 1) // depth * depth:
        return ()
    return first // depth, (maximum(stop, 0) + depth - 1) // depth


def _tests(scores: Expr, nest: Nest) -> Iterator[Expr]:
    """Each `within` that must hold for a score to count."""
    scores = uncast(scores)
    if scores.op == "load" and (stage := nest.producers.get(scores.data)):
        here = {axis: index for axis, index in zip(stage.axes, scores.args) if axis.op == "var"}
        tests = (substitute(each, here) for each in _tests(stage.stores[0].value, nest))
        yield from (each for each in tests if each.op == "within")
    elif scores.op == "addf":
        for term, other in (scores.args, scores.args[::-1]):
            yield from _hiding(uncast(term), other)
    elif scores.op == "select":
        yield from _hiding(scores, scores.args[1])
        if is_const(uncast(scores.args[2]), -math.inf):
            yield from _tests(scores.args[1], nest)


def _hiding(mask: Expr, rest: Expr) -> Iterator[Expr]:
    """A finite fill would count in a row that sees no key, or whose keys another mask puts lower still."""
    if mask.op != "select" or (fill := uncast(mask.args[2])).op != "const":
        return
    test = mask.args[0]
    if fill.data == -math.inf:
        yield from (each for each in conjuncts(test) if each.op == "within")
    elif fill.data <= _HIDDEN and _has_diagonal(test) and _is_scaled_product(rest):
        yield test


def _has_diagonal(test: Expr) -> bool:
    offset, terms = split_sum(test.args[0]) if test.op == "within" else (0, {})
    is_square = sorted(terms.values()) == [-1, 1] and len({(atom.op, atom.low, atom.high) for atom in terms}) == 1
    return is_square and all(atom.op == "var" for atom in terms) and test.data[0] <= offset < test.data[1]


def _is_scaled_product(value: Expr) -> bool:
    value = uncast(value)
    if value.op in ("mulf", "divf"):
        return all(arg.op == "const" or _is_scaled_product(arg) for arg in value.args)
    return value.op == "reduce"


def _range_over_tile(index: Expr, indices: Indices) -> tuple[Expr, Expr]:
    """The least and the greatest that it can be in a lane, as scalars."""
    offset, terms = split_sum(index)
    scalar = weighted_sum([term for term in terms.items() if indices.shape_of([term[0]]) == SCALAR], offset)
    by_lane = index - scalar
    return scalar + by_lane.low, scalar + by_lane.high
