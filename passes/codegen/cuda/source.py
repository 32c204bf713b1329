"""Building the text of a Triton function. Each value is computed once, in the outermost loop that it can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

Shape = tuple[int, int]
SCALAR: Shape = (1, 1)  # Any other value is a tile of two axes.


@dataclass(eq=False)
class Scope:
    depth: int = 0
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape
    scope: Scope

    def __str__(self) -> str:
        return self.name


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    heights, widths = zip(SCALAR, *shapes)
    return max(heights), max(widths)


def along(axis: int, size: int, other: int = 1) -> Shape:
    return (size, other) if axis == 0 else (other, size)


class Source:
    def __init__(self) -> None:
        self.root = Scope()
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def scope_of(self, values: Iterable[Value]) -> Scope:
        return max((value.scope for value in values), key=lambda scope: scope.depth, default=self.root)

    def let(self, text: str, *operands: Value, shape: Shape | None = None) -> Value:
        """Name the result of `text`. Unless told otherwise, it has the shape that its operands broadcast to."""
        scope = self.scope_of(operands)
        if text not in scope.known:
            scope.known[text] = Value(self.fresh("v"), shape or joint_shape(each.shape for each in operands), scope)
            scope.lines.append(f"{scope.known[text]} = {text}")
        return scope.known[text]

    def broadcast(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self.let(f"tl.broadcast_to({value}, {list(shape)})", value, shape=shape)

    @contextmanager
    def loop(self, steps: int, parent: Scope, over: str = "") -> Iterator[Loop]:
        loop = Loop(self, steps, parent, over or f"range({steps})")
        yield loop
        if steps > 1:
            parent.lines.append(f"for {loop.counter} in {loop.over}:")
            parent.lines += [f"    {line}" for line in loop.body.lines]


class Loop:
    """A loop under construction. One of a single step leaves no trace in the text."""

    def __init__(self, source: Source, steps: int, parent: Scope, over: str) -> None:
        self.over = over  # The steps that are run, as text.
        self._source = source
        self._parent = parent
        self.steps = steps
        self.body = Scope(parent.depth + 1) if steps > 1 else parent
        self.counter = Value(source.fresh("step"), SCALAR, self.body)

    def carry(self, start: Value, shape: Shape) -> Value:
        """A value that each step reads as the step before left it."""
        start = self._source.broadcast(start, shape)
        if self.steps == 1:
            return start
        carried = Value(self._source.fresh("carried"), shape, self.body)
        self._parent.lines.append(f"{carried} = {start}")
        return carried

    def update(self, carried: Value, value: Value) -> Value:
        """End the step with a new value. Gives what the last step leaves."""
        if self.steps == 1:
            return value
        self.body.lines.append(f"{carried} = {value}")
        return Value(carried.name, carried.shape, self._parent)
