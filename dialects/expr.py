"""Expression nodes, and the algebra of the index expressions among them.

Nodes are interned, so equal expressions are one object and `is` compares them. An index is kept as a
constant plus a weighted sum of atoms (variables, `//`, `%`, `min`, `max`, loaded values), and is simplified
with the ranges of its parts as it is built.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from korch.dialects.tensor import INDEX

UNBOUNDED = 2**63


class Expr:
    """`op` applied to `args`. `data` holds what is no expression: a value, a tensor, a divisor, a predicate."""

    __slots__ = ("__weakref__", "args", "data", "digest", "dtype", "high", "low", "op", "vars")
    op: str
    dtype: str
    args: tuple[Expr, ...]
    data: Any
    vars: frozenset[Expr]  # The free variables.
    low: int  # An index lies in [low, high].
    high: int
    digest: int  # Orders terms alike in every process.

    @property
    def extent(self) -> int:
        """How many values a variable takes."""
        return self.high + 1

    def __add__(self, other: Expr | int) -> Expr:
        return weighted_sum([(self, 1), (as_index(other), 1)])

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Expr:
        return weighted_sum([(self, 1), (as_index(other), -1)])

    def __rsub__(self, other: int) -> Expr:
        return as_index(other) - self

    def __mul__(self, factor: int) -> Expr:
        return weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Expr:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Expr:
        return _divide(self, divisor)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.data, self.low, self.high)

    def __repr__(self) -> str:
        if self.op == "var":
            return str(self.data[0])
        if self.op == "const":
            return str(self.data)
        if self.op == "sum":
            offset, terms = split_sum(self)
            parts = [repr(atom) if factor == 1 else f"{factor}*{atom}" for atom, factor in terms.items()]
            return f"({' + '.join(parts + [str(offset)] * bool(offset))})"
        if self.op == "load":
            return f"{self.data}{list(self.args)}"
        return f"{self.op}({', '.join(map(repr, self.args if self.data is None else (*self.args, self.data)))})"


_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def node(
    op: str, dtype: str, args: tuple[Expr, ...] = (), data: Any = None, low: int = -UNBOUNDED, high: int = UNBOUNDED
) -> Expr:
    """The one node with these parts, with no simplification."""
    # Floats go by their text, which tells -0.0 from 0.0 and makes NaN equal itself.
    key = (op, dtype, args, repr(data) if isinstance(data, float) else data)
    expr = _NODES.get(key)
    if expr is None:
        expr = _NODES[key] = Expr()
        expr.op, expr.dtype, expr.args, expr.data, expr.low, expr.high = op, dtype, args, data, low, high
        expr.vars = frozenset([expr]) if op == "var" else frozenset().union(*(arg.vars for arg in args))
        if op == "reduce":
            expr.vars -= set(data[1])
        label = op if op == "load" else f"{op}{data}"
        expr.digest = hash((zlib.crc32(label.encode()), *(arg.digest for arg in args)))
    return expr


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands before their users."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend([(arg, False) for arg in reversed(expr.args)])


def as_index(value: Expr | int) -> Expr:
    if isinstance(value, Expr):
        return value
    value = int(value)
    return node("const", INDEX, (), value, value, value)


def var(name: str, extent: int) -> Expr:
    """A variable over `range(extent)`. One that can only be 0 is that constant."""
    return as_index(0) if extent == 1 else node("var", INDEX, (), (name, extent), 0, extent - 1)


def axes_of(shape: Iterable[int], prefix: str = "d") -> tuple[Expr, ...]:
    return tuple(var(f"{prefix}{position}", extent) for position, extent in enumerate(shape))


def extents(variables: Iterable[Expr]) -> tuple[int, ...]:
    return tuple(variable.extent for variable in variables)


def points(variables: Iterable[Expr]) -> int:
    return math.prod([variable.high + 1 for variable in variables])


def split_sum(index: Expr) -> tuple[int, dict[Expr, int]]:
    """The constant of an index, and the factor of each of its atoms."""
    if index.op == "const":
        return index.data, {}
    if index.op == "sum":
        return index.data[0], dict(zip(index.args, index.data[1]))
    return 0, {index: 1}


def weighted_sum(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    terms: dict[Expr, int] = {}
    for part, weight in parts:
        constant, atoms = split_sum(part)
        offset += constant * weight
        for atom, factor in atoms.items():
            terms[atom] = terms.get(atom, 0) + factor * weight
    terms = {atom: factor for atom, factor in terms.items() if factor}
    if not terms:
        return as_index(offset)
    if len(terms) > 1 and (rejoined := _rejoin(terms)):
        return weighted_sum(rejoined, offset)
    atoms_in_order = tuple(sorted(terms, key=lambda atom: (-terms[atom], atom.digest)))
    if not offset and list(terms.values()) == [1]:
        return atoms_in_order[0]
    low = offset + sum(factor * (atom.low if factor > 0 else atom.high) for atom, factor in terms.items())
    high = offset + sum(factor * (atom.high if factor > 0 else atom.low) for atom, factor in terms.items())
    return node("sum", INDEX, atoms_in_order, (offset, tuple(terms[atom] for atom in atoms_in_order)), low, high)


def _rejoin(terms: Mapping[Expr, int]) -> list[tuple[Expr, int]] | None:
    """Put `x % c + c * (x // c)` back together, so that a reshape and its inverse cancel."""
    for atom, factor in terms.items():
        if atom.op != "mod":
            continue
        whole, divisor = atom.args[0], atom.data
        quotient = whole // divisor
        for upper, upper_factor in terms.items():
            if upper_factor != factor * divisor:
                continue
            rest = [(other, weight) for other, weight in terms.items() if other not in (atom, upper)]
            if upper is quotient:
                return [*rest, (whole, factor)]
            if upper.op == "mod" and upper.args[0] is quotient:
                joined = whole % (divisor * upper.data)
                if joined.op == "mod":
                    return [*rest, (joined, factor)]
    return None


@lru_cache(maxsize=1 << 16)
def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The floor quotient and the remainder. What stays under a `//` or `%` is never negative."""
    offset, terms = split_sum(index)
    rest = weighted_sum([(atom, factor) for atom, factor in terms.items() if factor % divisor], offset % divisor)
    turns = rest.low // divisor
    rest -= turns * divisor
    exact = [(atom, factor // divisor) for atom, factor in terms.items() if not factor % divisor]
    quotient, remainder = _divide_rest(rest, divisor)
    return weighted_sum([*exact, (quotient, 1)], offset // divisor + turns), remainder


def _divide_rest(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    if index.high < divisor:
        return as_index(0), index
    offset, terms = split_sum(index)
    for step in sorted({math.gcd(factor, divisor) for factor in terms.values()} - {1}, reverse=True):
        # In `step * coarse + fine`, a fine part below `step` cannot carry into the quotient.
        fine = weighted_sum([(atom, factor) for atom, factor in terms.items() if factor % step], offset % step)
        if fine.low >= 0 and fine.high < step:
            coarse = [(atom, factor // step) for atom, factor in terms.items() if not factor % step]
            quotient, remainder = _divide(weighted_sum(coarse, offset // step), divisor // step)
            return quotient, remainder * step + fine
    if index.op == "mod" and index.data % divisor == 0:
        quotient, remainder = _divide(index.args[0], divisor)
        return quotient % (index.data // divisor), remainder
    remainder = node("mod", INDEX, (index,), divisor, 0, divisor - 1)
    if index.op == "floordiv":
        return index.args[0] // (index.data * divisor), remainder
    return node("floordiv", INDEX, (index,), divisor, index.low // divisor, index.high // divisor), remainder


def minimum(left: Expr | int, right: Expr | int) -> Expr:
    return _extreme("min", as_index(left), as_index(right))


def maximum(left: Expr | int, right: Expr | int) -> Expr:
    return _extreme("max", as_index(left), as_index(right))


@lru_cache(maxsize=1 << 16)
def _extreme(op: str, left: Expr, right: Expr) -> Expr:
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return left if (gap.high <= 0) == (op == "min") else right
    pick = min if op == "min" else max
    low, high = pick(left.low, right.low), pick(left.high, right.high)
    total = left + right
    if total.op == "const":  # Mirror images, as in a reflecting pad, meet in the middle.
        low, high = (low, min(high, total.data // 2)) if op == "min" else (max(low, -(-total.data // 2)), high)
    return node(op, INDEX, (left, right), None, low, high)


def clamp(index: Expr, low: int, high: int) -> Expr:
    return index if low <= index.low and index.high <= high else minimum(maximum(index, low), high)


def flatten(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset of an element."""
    return weighted_sum((index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(indices))


def unflatten(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(offset // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape))
