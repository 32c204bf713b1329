"""Mending what import shredded: index arithmetic and masks done in floats or in tables, and pads built from slices."""

from collections.abc import Iterator
from fractions import Fraction
from functools import reduce as fold

import numpy as np

from korch.dialects.evaluate import Arrays, Evaluator, grid, tabulate
from korch.dialects.expr import Expr, as_index, clamp, extents, maximum, minimum, points, walk
from korch.dialects.primitive import Primitive, reads_only_constants
from korch.dialects.scalar import const, is_const, load, select, transform, within
from korch.dialects.tensor import INDEX, NUMPY_TYPES, Tensor, is_float

_MAX_TABLE_POINTS = 1 << 24
_MAX_DENOMINATOR = 64


def _no_arrays(tensor: Tensor) -> np.ndarray:
    raise AssertionError("a closed form loads nothing")


def _guesses(table: np.ndarray, x: Expr) -> Iterator[Expr]:
    low, high, last = int(table.min()), int(table.max()), len(table) - 1
    yield as_index(low)
    yield x * int(table[1] - table[0]) + int(table[0])
    # A slope between two clamps: a resize, or a pad that repeats the edge.
    steps = np.flatnonzero(np.diff(table)) + 1
    inner = steps[1:-1] if len(steps) > 3 else steps
    first, final = int(inner[0]), int(inner[-1])
    slope = Fraction(int(table[final] - table[first]), final - first) if final > first else Fraction(1)
    slope = slope.limit_denominator(_MAX_DENOMINATOR)
    for phase in range(slope.denominator):
        start = slope.denominator * int(table[first]) - slope.numerator * first + phase
        yield clamp((x * slope.numerator + start) // slope.denominator, low, high)
    # A mirror at each end, and a wrap.
    turn = int(table.argmin())
    away = maximum(x - turn, turn - x)
    yield minimum(away, 2 * (high - low) - away) + low
    yield (x + int(table[last]) - low - last) % (high - low + 1) + low


def fit(table: np.ndarray, x: Expr) -> Expr | None:
    """An index expression of `x` that has exactly these values."""
    if np.abs(table.astype(np.float64)).max() > 2**31:
        return None
    return next(
        (guess for guess in _guesses(table, x) if np.array_equal(tabulate(guess, [x], _no_arrays), table)), None
    )


def with_closed_forms(body: Expr, constants: Arrays) -> Expr:
    """Replace each index and guard that only one variable and constants decide with a formula, where one fits."""

    def closed(expr: Expr) -> Expr | None:
        is_index = expr.op == "index_cast" and expr.dtype == INDEX
        if not (is_index or expr.op == "cmpi") or len(expr.vars) > 1 or not reads_only_constants(expr):
            return None
        variables = list(expr.vars)
        table = tabulate(expr, variables, constants)
        if is_index:
            return fit(table, variables[0]) if variables else as_index(int(table))
        true = np.flatnonzero(table)
        is_range = variables and len(true) and true[-1] - true[0] == len(true) - 1
        return within(variables[0], int(true[0]), int(true[-1]) + 1) if is_range else None

    return transform(body, closed) if any(expr.op in ("index_cast", "cmpi") for expr in walk(body)) else body


def with_bands(body: Expr, constants: Arrays) -> Expr:
    """Replace each constant mask that has one value on a run of diagonals, and one elsewhere, with its formula."""

    def band(expr: Expr) -> Expr | None:
        is_table = expr.op == "cmpi" or (expr.op == "load" and (is_float(expr.dtype) or expr.dtype == "i1"))
        if not is_table or len(expr.vars) != 2 or points(expr.vars) > _MAX_TABLE_POINTS:
            return None
        if not reads_only_constants(expr):
            return None
        row, column = sorted(expr.vars, key=lambda variable: variable.data)
        values = Evaluator(grid([row, column]), constants)(expr).astype(NUMPY_TYPES[expr.dtype])
        table = np.broadcast_to(values, (row.extent, column.extent))
        bits = table.view(f"u{table.itemsize}")
        if not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
            return None
        diagonals = np.concatenate([bits[0, :0:-1], bits[:, 0]])
        same = np.flatnonzero(diagonals == bits[0, 0])
        others = np.delete(diagonals, same)
        if same[-1] - same[0] >= len(same) or (others != others[:1]).any():
            return None
        both = np.array([bits[0, 0], *others[:1]]).view(table.dtype)
        inside, outside = (const(each.item(), expr.dtype) for each in both[[0, -1]])
        test = within(row - column, int(same[0]) - column.high, int(same[-1]) - column.high + 1)
        return test if is_const(inside, True) and expr.dtype == "i1" else select(test, inside, outside)

    return transform(body, band)


def as_one_load(primitive: Primitive) -> Expr | None:
    """A patchwork of pieces of one tensor, such as a reflecting pad, as a single load."""
    if primitive.kind != "layout" or len(primitive.inputs) != 1 or len(primitive.loads) < 2:
        return None
    if any(access.op == "load" for access in walk(*(index for each in primitive.loads for index in each.args))):
        return None
    guards = [expr.args[0] for expr in walk(primitive.body) if expr.op == "select"]
    indices = []
    for position, choices in enumerate(zip(*(access.args for access in primitive.loads))):
        if len(set(choices)) == 1:
            indices.append(choices[0])
            continue
        deciding = fold(frozenset.union, (expr.vars for expr in (*guards, *choices)))
        variables = [axis for axis in primitive.axes if axis in deciding]
        if points(variables) > _MAX_TABLE_POINTS:
            return None
        table = _chosen_index(primitive.body, position, Evaluator(grid(variables), _no_arrays))
        index = _along_one_axis(np.broadcast_to(table, extents(variables)), variables)
        if index is None:
            return None
        indices.append(index)
    return load(primitive.inputs[0], indices)


def _chosen_index(expr: Expr, position: int, evaluate: Evaluator) -> np.ndarray:
    """One index of the load that the guards pick, or -1 where they pick a fill."""
    if expr.op == "select":
        return np.where(evaluate(expr.args[0]), *(_chosen_index(arg, position, evaluate) for arg in expr.args[1:]))
    return evaluate(expr.args[position]) if expr.op == "load" else np.asarray(-1)


def _along_one_axis(table: np.ndarray, variables: list[Expr]) -> Expr | None:
    if table.min() < 0:
        return None
    for axis, variable in enumerate(variables):
        lines = np.moveaxis(table, axis, -1).reshape(-1, variable.extent)
        if (lines == lines[0]).all():
            return fit(lines[0], variable)
    return None
