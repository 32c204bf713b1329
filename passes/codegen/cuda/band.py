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


def visible_steps(nest: Nest, depth: int, places: Places, indices: Indices) -> tuple[Expr, ...]:
    """The range of steps outside which every score of the tile is -inf. It is left out if it would be all of them."""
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
    """Each `within` that must hold for a score to be above -inf. A finite fill counts in a row that sees no key."""
    scores = uncast(scores)
    if scores.op == "load" and (stage := nest.producers.get(scores.data)):
        here = {axis: index for axis, index in zip(stage.axes, scores.args) if axis.op == "var"}
        tests = (substitute(each, here) for each in _tests(stage.stores[0].value, nest))
        yield from (each for each in tests if each.op == "within")
    elif scores.op == "select" and is_const(uncast(scores.args[2]), -math.inf):
        yield from (each for each in conjuncts(scores.args[0]) if each.op == "within")
        yield from _tests(scores.args[1], nest)


def _range_over_tile(index: Expr, indices: Indices) -> tuple[Expr, Expr]:
    """The least and the greatest that it can be in a lane, as scalars."""
    offset, terms = split_sum(index)
    scalar = weighted_sum([term for term in terms.items() if indices.shape_of([term[0]]) == SCALAR], offset)
    by_lane = index - scalar
    return scalar + by_lane.low, scalar + by_lane.high
