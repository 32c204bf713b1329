"""Building and changing the scalar expressions that are the bodies of primitives.

Beside the ops of `scalar_ops` and the index nodes, an expression holds:
- `load`: an element of a tensor. It is always inside the tensor, because `load` clamps its indices.
- `within`: whether an index is in a range. A pad is `select(within(i, ...), load(...), fill)`.
- `reduce`: its operand combined over the variables that it binds.
Arithmetic never has a narrow float type: such values are only loaded, converted, selected and stored.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from korch.dialects.expr import (
    Expr,
    as_index,
    axes_of,
    clamp,
    extents,
    flatten,
    maximum,
    minimum,
    node,
    split_sum,
    walk,
    weighted_sum,
)
from korch.dialects.scalar_ops import PREDICATES, SCALAR_OPS, compute
from korch.dialects.tensor import INDEX, NUMPY_TYPES, Tensor

# Marks a `truncf` that only follows from an op's type. Widening such a value again skips the rounding.
IMPLIED = "implied"


def const(value: float, dtype: str) -> Expr:
    if dtype == INDEX:
        return as_index(int(value))
    with np.errstate(over="ignore"):
        return node("const", dtype, (), np.asarray(value).astype(NUMPY_TYPES[dtype]).item())


def is_const(expr: Expr, value: float) -> bool:
    return expr.op == "const" and expr.data == value


def load(tensor: Tensor, indices: Iterable[Expr | int]) -> Expr:
    inside = [clamp(as_index(index), 0, extent - 1) for index, extent in zip(indices, tensor.shape, strict=True)]
    return node("load", tensor.dtype, tuple(inside), tensor)


@lru_cache(maxsize=1 << 16)
def offset_of(access: Expr) -> Expr:
    """Where in its tensor's memory a load reads, in elements."""
    return flatten(access.args, access.data.shape)


def within(index: Expr, start: int, stop: int) -> Expr:
    """Whether `start <= index < stop`."""
    offset = split_sum(index)[0]
    index -= offset
    start, stop = max(start - offset, index.low), min(stop - offset, index.high + 1)
    if start >= stop or (start, stop) == (index.low, index.high + 1):
        return const(start < stop, "i1")
    return node("within", "i1", (index,), (start, stop))


def apply(op: str, *args: Expr, dtype: str | None = None, data: str | None = None) -> Expr:
    """A scalar op. A cast needs `dtype`, and a comparison has its predicate in `data`."""
    dtype = "i1" if op in PREDICATES else dtype or args[-1].dtype
    if all(arg.op == "const" for arg in args):
        operands = [np.asarray(arg.data, NUMPY_TYPES[arg.dtype]) for arg in args]
        return const(compute(op, data if op in PREDICATES else None, operands, NUMPY_TYPES[dtype]).item(), dtype)
    return _simplified(op, args, dtype) or node(op, dtype, args, data)


def _simplified(op: str, args: Sequence[Expr], dtype: str) -> Expr | None:
    """Only identities that hold for every value, NaN and infinities included."""
    first, last = args[0], args[-1]
    if op == "select" and (first.op == "const" or args[1] is last):
        return args[1] if is_const(first, True) else last
    if op in ("mulf", "divf", "muli") and is_const(last, 1):
        return first
    if op in ("mulf", "muli") and is_const(first, 1):
        return last
    if op == "andi" and dtype == "i1":
        for flag, other in ((first, last), (last, first)):
            if flag.op == "const":
                return other if flag.data else flag
        if first.op == last.op == "within" and first.args == last.args:
            return within(first.args[0], max(first.data[0], last.data[0]), min(first.data[1], last.data[1]))
    undoes_cast = first.op == {"truncf": "extf", "index_cast": "index_cast"}.get(op) and first.dtype != INDEX
    if undoes_cast and op == "index_cast" and first.dtype != "i64":  # A narrower integer may have wrapped.
        undoes_cast = max(-first.args[0].low, first.args[0].high) < 2 ** (int(first.dtype[1:]) - 1)
    if (undoes_cast or (op == "extf" and first.data == IMPLIED)) and first.args[0].dtype == dtype:
        return first.args[0]
    return None


def calc(op: str, *operands: Expr | float, data: str | None = None) -> Expr:
    """A scalar op whose plain numbers take the type of the other operands."""
    dtype = next(each.dtype for each in operands if isinstance(each, Expr))
    return apply(op, *(each if isinstance(each, Expr) else const(each, dtype) for each in operands), data=data)


def holds(left: Expr, predicate: str, right: Expr | float) -> Expr:
    return calc("cmpf", left, right, data=predicate)


def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    return apply("select", condition, chosen, other)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = const(True, "i1")
    for condition in conditions:
        result = apply("andi", result, condition)
    return result


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = apply("fma", total, x, const(coefficient, x.dtype))
    return total


def convert(value: Expr, dtype: str, *, implied: bool = False) -> Expr:
    """A float as another float type."""
    if value.dtype == dtype:
        return value
    have, want = NUMPY_TYPES[value.dtype].itemsize, NUMPY_TYPES[dtype].itemsize
    if have == want:
        return convert(convert(value, "f32"), dtype)
    if have < want:
        return apply("extf", value, dtype=dtype)
    return apply("truncf", value, dtype=dtype, data=IMPLIED if implied else None)


def rounded(value: Expr, dtype: str | None) -> Expr:
    """The nearest value of `dtype`, if there is one, still in its own type."""
    return convert(convert(value, dtype), value.dtype) if dtype else value


def unwidened(value: Expr) -> Expr:
    return value.args[0] if value.op == "extf" else value


def reduce(combiner: str, body: Expr, variables: Iterable[Expr]) -> Expr:
    """`body` combined over `variables`, the first of them outermost. They are renamed r0, r1 and so on."""
    bound = [variable for variable in variables if variable.op == "var"]
    if not bound:
        return body
    prefix = "r"
    while not (body.vars - set(bound)).isdisjoint(names := axes_of(extents(bound), prefix)):
        prefix += "r"  # A variable that stays free must not be captured.
    return node("reduce", body.dtype, (substitute(body, dict(zip(bound, names))),), (combiner, names))


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands, simplified."""
    match expr.op:
        case "sum":
            return weighted_sum(zip(args, expr.data[1]), expr.data[0])
        case "floordiv":
            return args[0] // expr.data
        case "mod":
            return args[0] % expr.data
        case "min":
            return minimum(*args)
        case "max":
            return maximum(*args)
        case "load":
            return load(expr.data, args)
        case "within":
            return within(args[0], *expr.data)
        case "reduce":
            return node("reduce", args[0].dtype, tuple(args), expr.data)
    return apply(expr.op, *args, dtype=expr.dtype, data=expr.data)


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace free variables, all at once."""
    done = dict(values)
    replaced = values.keys()

    def visit(expr: Expr) -> Expr:
        if expr.vars.isdisjoint(replaced):
            return expr
        if expr not in done:
            done[expr] = rebuild(expr, [visit(arg) for arg in expr.args])
        return done[expr]

    return visit(root)


def transform(root: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild from the leaves up, replacing each node for which `change` gives another."""
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = tuple([done[arg] for arg in expr.args])
        rebuilt = expr if args == expr.args else rebuild(expr, args)
        done[expr] = change(rebuilt) or rebuilt
    return done[root]


def replace_loads(root: Expr, readers: Mapping[Tensor, Callable[[Sequence[Expr]], Expr]]) -> Expr:
    """Replace each load of the given tensors with what its reader gives for the same indices."""
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = tuple([done[arg] for arg in expr.args])
        if expr.op == "load" and expr.data in readers:
            done[expr] = readers[expr.data](args)
        else:
            done[expr] = expr if args == expr.args else rebuild(expr, args)
    return done[root]


def loads(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*roots) if expr.op == "load"]


def cost_of(expr: Expr) -> int:
    """Roughly how many vector instructions one node takes, apart from memory and index work."""
    if expr.op in PREDICATES:
        return 1
    return SCALAR_OPS[expr.op].cost if expr.op in SCALAR_OPS else 0
