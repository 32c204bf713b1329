"""Index expressions against Python's integers."""

import pickle
import random

import numpy as np
import pytest

from korch.dialects.evaluate import Evaluator, grid, tabulate
from korch.dialects.expr import as_index, axes_of, extents, flatten, maximum, minimum, unflatten, var, walk
from korch.dialects.primitive import covers_once
from korch.dialects.scalar import apply, substitute, within
from korch.passes.fission.closed_forms import fit

VARIABLES = (var("i", 6), var("j", 4), var("k", 7))
POINTS = np.indices(extents(VARIABLES)).astype(object)


def draw_index(draw, depth, leaves=POINTS):
    """An expression, and its values by Python's own arithmetic. Equal draws give the same expression."""
    if not depth:
        which = draw.randrange(len(VARIABLES))
        return VARIABLES[which], leaves[which]
    (left, x), (right, y) = draw_index(draw, depth - 1, leaves), draw_index(draw, draw.randrange(depth), leaves)
    number, step = draw.randint(-9, 9), draw.choice([1, 2, 3, 4, 6, 8, 12])
    return draw.choice(
        [
            lambda: (left * step + right, x * step + y),
            lambda: (left * number - right + step, x * number - y + step),
            lambda: (left // step, x // step),
            lambda: (left % step, x % step),
            lambda: (left // step % 3 * step + left % step, x // step % 3 * step + x % step),
            lambda: (minimum(left, right + number), np.minimum(x, y + number)),
            lambda: (maximum(left, number - left), np.maximum(x, number - x)),
            lambda: (minimum(left, number - left), np.minimum(x, number - x)),
        ]
    )()


def table_of(expr):
    return tabulate(expr, VARIABLES, None)


def test_values_and_ranges():
    for seed in range(500):
        index, values = draw_index(random.Random(seed), 4)
        assert (table_of(index) == values).all(), index
        evaluate = Evaluator(grid(VARIABLES), None)
        for part in walk(index):
            assert part.low <= evaluate(part).min() and evaluate(part).max() <= part.high, part
            if part.op in ("floordiv", "mod"):  # Generated code divides without a sign.
                assert evaluate(part.args[0]).min() >= 0, part


def test_substitution_and_guards():
    for seed in range(200):
        draw = random.Random(seed)
        inner = [draw_index(draw, 2) for _ in VARIABLES]
        mapping = {old: new % old.extent for old, (new, _) in zip(VARIABLES, inner)}
        leaves = [values % old.extent for old, (_, values) in zip(VARIABLES, inner)]
        index, values = draw_index(random.Random(seed), 3, leaves)
        start, stop = sorted(draw.randint(-5, 15) for _ in range(2))
        assert (table_of(substitute(index, mapping)) == values).all(), index
        guard = substitute(within(index, start, stop), mapping)
        assert (table_of(guard) == ((start <= values) & (values < stop))).all(), guard


@pytest.mark.parametrize(("shape", "other"), [((6, 4), (4, 6)), ((24,), (2, 3, 4)), ((5, 1, 14), (7, 10))])
def test_a_reshape_and_its_inverse_cancel(shape, other):
    axes = axes_of(shape)
    assert unflatten(flatten(unflatten(flatten(axes, shape), other), other), shape) == axes


def test_an_expression_is_the_same_object_after_a_trip_to_a_worker():
    index, _ = draw_index(random.Random(1), 4)
    assert pickle.loads(pickle.dumps(index)) is index


def test_covering_once_means_a_bijection():
    i, j, k = VARIABLES
    assert covers_once([k, i * 4 + j], (7, 24), VARIABLES)
    for indices, shape in [([k, i + j], (7, 9)), ([k, i], (7, 6)), ([k, k, i * 4 + j], (7, 7, 24))]:
        assert not covers_once(indices, shape, VARIABLES)
    assert not covers_once([k, i * 4 + j, as_index(0)], (7, 24, 2), VARIABLES)


def test_a_closed_form_has_the_values_of_its_table():
    ramp, rng = np.arange(9), np.random.default_rng(0)
    known = [np.pad(ramp, (2, 3), mode) for mode in ("edge", "reflect", "wrap")] + [ramp.repeat(3), ramp[::-2]]
    for number, table in enumerate([*known, *rng.integers(0, 3, (100, 4))]):
        x = var("x", len(table))
        formula = fit(table, x)
        assert formula is not None or number >= len(known)
        assert formula is None or np.array_equal(tabulate(formula, [x], None), table)


def test_an_index_wraps_in_a_narrow_integer():
    x = var("x", 300)
    there_and_back = apply("index_cast", apply("index_cast", x, dtype="i8"), dtype="index")
    assert np.array_equal(tabulate(there_and_back, [x], None), np.arange(300).astype(np.int8))
