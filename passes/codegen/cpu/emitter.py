"""Printing expressions as scalar and `vector` ops, each in the outermost loop where it can stand.

An expression is a vector when it depends on a lane variable. Equal expressions are printed once, which is all
that makes a register tile share its loads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from korch.dialects.expr import Expr, as_index, split_sum, var, weighted_sum
from korch.dialects.scalar import const, substitute
from korch.dialects.scalar_text import print_op
from korch.dialects.tensor import INDEX, Tensor

_LANE = "lane"


def lanes(count: int) -> Expr:
    """The variable for the first `count` lanes of a vector. One lane alone is a scalar."""
    return var(_LANE, count)


def lane_of(expr: Expr) -> Expr | None:
    return next((variable for variable in expr.vars if variable.data[0] == _LANE), None)


def contiguous_start(offset: Expr, lane: Expr) -> Expr | None:
    """Where the lanes start, if they lie side by side."""
    start = offset - lane
    return None if lane in start.vars else start


def memory_type(dtype: str) -> str:
    return "i8" if dtype == "i1" else dtype


@dataclass(frozen=True)
class Buffer:
    name: str
    type: str
    size: int
    is_written: bool
    origin: Expr  # The offset of its first element: scratch holds only the rows in flight.


@dataclass
class _Scope:
    guard: int = 0  # The depth of the innermost scope that only some workgroups enter.
    lines: list[str] = field(default_factory=list)
    placed: list[Expr] = field(default_factory=list)
    values: dict[object, str] = field(default_factory=dict)


class Emitter:
    def __init__(self, width: int) -> None:
        self.width = width
        self.buffers: dict[Tensor, Buffer] = {}
        self._scopes = [_Scope()]
        self._depths: dict[Expr, int] = {}
        self._numbers = itertools.count()

    @property
    def text(self) -> str:
        return "\n".join(self._scopes[0].lines)

    def fresh(self) -> str:
        return f"%v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def emit(self, op: str, depth: int = -1) -> str:
        name = self.fresh()
        self._scopes[depth].lines.append(f"{name} = {op}")
        return name

    def vector_type(self, dtype: str) -> str:
        return f"vector<{self.width}x{dtype}>"

    def type_of(self, dtype: str, is_vector: bool) -> str:
        return self.vector_type(dtype) if is_vector else dtype

    def bind(self, name: str, extent: int) -> Expr:
        """A variable for a value of the current scope."""
        variable = var(name, extent)
        if variable.op == "var":
            self.know(variable, name)
        return variable

    def know(self, expr: Expr, name: str) -> None:
        """Say that `expr` has been computed, in the current scope."""
        self._place(expr, len(self._scopes) - 1)
        self._scopes[-1].values[expr] = name

    @contextmanager
    def region(self, header: str, *, is_guard: bool) -> Iterator[None]:
        self._scopes.append(_Scope(len(self._scopes) if is_guard else self._scopes[-1].guard))
        yield
        scope = self._scopes.pop()
        for expr in scope.placed:
            self._depths.pop(expr, None)
        self._scopes[-1].lines += [f"{header} {{", *scope.lines, "}"]

    @contextmanager
    def loop(
        self, extent: int, bounds: tuple[Expr, Expr] | None = None, carried: list[str] | None = None, kind: str = ""
    ) -> Iterator[Expr]:
        """A loop over `range(extent)`, or the part of it within `bounds`. The body updates `carried` in place."""
        if extent == 1 and bounds is None:
            yield as_index(0)
            return
        start, stop, step = map(self.value, (*(bounds or (as_index(0), as_index(extent))), as_index(1)))
        counter, results = self.fresh(), [self.fresh() for _ in carried or ()]
        header = f"scf.for {counter} = {start} to {stop} step {step}"
        if carried:
            types, inner = ", ".join([kind] * len(carried)), [self.fresh() for _ in carried]
            arguments = ", ".join(f"{name} = {first}" for name, first in zip(inner, carried))
            header = f"{', '.join(results)} = {header} iter_args({arguments}) -> ({types})"
            carried[:] = inner
        with self.region(header, is_guard=bounds is not None):
            yield self.bind(counter, extent)
            if carried:
                self.line(f"scf.yield {', '.join(carried)} : {types}")
                carried[:] = results

    def _depth(self, expr: Expr) -> int:
        if expr not in self._depths:
            # A load of what the kernel itself writes must stay within the block that wrote it.
            floor = self._scopes[-1].guard if expr.op == "load" and self.buffers[expr.data].is_written else 0
            self._place(expr, max([floor, *map(self._depth, expr.args)]))
        return self._depths[expr]

    def _place(self, expr: Expr, depth: int) -> None:
        self._depths[expr] = depth
        self._scopes[depth].placed.append(expr)

    def value(self, expr: Expr) -> str:
        depth = self._depth(expr)
        values = self._scopes[depth].values
        if expr not in values:
            values[expr] = self._print(expr, depth)
        return values[expr]

    def vector(self, expr: Expr) -> str:
        """The value as a vector, whether or not its lanes differ."""
        if lane_of(expr):
            return self.value(expr)
        depth = self._depth(expr)
        values, emit = self._scopes[depth].values, partial(self.emit, depth=depth)
        if (expr, "vector") not in values:
            if expr.op == "const":
                values[expr, "vector"] = print_op(expr, (), emit, self.value, self.vector_type)
            else:
                types = f"{expr.dtype} to {self.vector_type(expr.dtype)}"
                values[expr, "vector"] = emit(f"vector.broadcast {self.value(expr)} : {types}")
        return values[expr, "vector"]

    def interleave(self, chains: Sequence[Sequence[Expr]]) -> None:
        """Print groups of alike expressions one step of each at a time."""
        for step in itertools.zip_longest(*map(self._steps, chains)):
            for expr in filter(None, step):
                self.value(expr)

    def _steps(self, roots: Sequence[Expr]) -> Iterator[Expr]:
        for expr in roots:
            if lane_of(expr) and expr not in self._scopes[self._depth(expr)].values:
                yield from self._steps(() if expr.op == "load" else expr.args)
                if expr.dtype != "i1":  # A comparison stays with its select, to become one instruction.
                    yield expr

    def operand(self, expr: Expr, is_vector: bool) -> str:
        return self.vector(expr) if is_vector else self.value(expr)

    def _print(self, expr: Expr, depth: int) -> str:
        emit, lane = partial(self.emit, depth=depth), lane_of(expr)
        if expr is lane:  # Spare lanes repeat the last one, so they are as safe as it is.
            numbers = [min(number, lane.high) for number in range(self.width)]
            return emit(f"arith.constant dense<{numbers}> : {self.vector_type(INDEX)}")
        if expr.op == "load":
            loaded = self._load(expr, lane, depth)
            types = [self.type_of(dtype, bool(lane)) for dtype in ("i8", "i1")]
            return emit(f"arith.trunci {loaded} : {' to '.join(types)}") if expr.dtype == "i1" else loaded
        if expr.op == "sum" and not lane and (parts := self._outer_and_inner(expr, depth)):
            return emit(f"arith.addi {', '.join(map(self.value, parts))} : index")
        name = self.vector if lane else self.value
        return print_op(expr, list(map(name, expr.args)), emit, name, self.vector_type if lane else str)

    def _outer_and_inner(self, total: Expr, depth: int) -> tuple[Expr, Expr] | None:
        """Split an address so that its constant is a displacement and its outer terms leave the loop."""
        offset, terms = split_sum(total)
        if offset:
            return total - offset, as_index(offset)
        outer = weighted_sum((atom, factor) for atom, factor in terms.items() if self._depth(atom) < depth)
        return (outer, total - outer) if outer.op != "const" else None

    def _address(self, tensor: Tensor, offset: Expr) -> str:
        buffer = self.buffers[tensor]
        return f"{buffer.name}[{self.value(offset - buffer.origin)}]"

    def mask(self, lane: Expr) -> str:
        flags = [str(number < lane.extent).lower() for number in range(self.width)]
        return self.emit(f"arith.constant dense<[{', '.join(flags)}]> : {self.vector_type('i1')}", 0)

    def _load(self, access: Expr, lane: Expr | None, depth: int) -> str:
        tensor, (offset,), dtype = access.data, access.args, memory_type(access.dtype)
        buffer, result = self.buffers[tensor], self.vector_type(dtype)
        if lane is None:
            return self.emit(f"memref.load {self._address(tensor, offset)} : {buffer.type}", depth)
        start = contiguous_start(offset, lane)
        if start is None:
            offsets = [substitute(offset, {lane: as_index(number)}) for number in range(lane.extent)]
            elements = [self.emit(f"memref.load {self._address(tensor, at)} : {buffer.type}", depth) for at in offsets]
            elements += elements[-1:] * (self.width - lane.extent)
            return self.emit(f"vector.from_elements {', '.join(elements)} : {result}", depth)
        address = self._address(tensor, start)
        if lane.extent == self.width or (tensor.constant and start.high + self.width <= buffer.size):
            return self.emit(f"vector.load {address} : {buffer.type}, {result}", depth)
        operands = f"{address}, {self.mask(lane)}, {self.vector(const(0, dtype))}"
        types = f"{buffer.type}, {self.vector_type('i1')}, {result}"
        return self.emit(f"vector.maskedload {operands} : {types} into {result}", depth)

    def store(self, target: Expr, value: Expr) -> None:
        tensor, (offset,), lane = target.data, target.args, lane_of(target)
        buffer, dtype = self.buffers[tensor], memory_type(target.dtype)
        name, stored = self.operand(value, bool(lane)), self.type_of(dtype, bool(lane))
        if target.dtype == "i1":
            name = self.emit(f"arith.extui {name} : {self.type_of('i1', bool(lane))} to {stored}")
        if lane is None:
            self.line(f"memref.store {name}, {self._address(tensor, offset)} : {buffer.type}")
        elif (start := contiguous_start(offset, lane)) is None:
            for number in range(lane.extent):
                element = self.emit(f"vector.extract {name}[{number}] : {dtype} from {stored}")
                address = self._address(tensor, substitute(offset, {lane: as_index(number)}))
                self.line(f"memref.store {element}, {address} : {buffer.type}")
        elif lane.extent == self.width:
            self.line(f"vector.store {name}, {self._address(tensor, start)} : {buffer.type}, {stored}")
        else:
            types = f"{buffer.type}, {self.vector_type('i1')}, {stored}"
            self.line(f"vector.maskedstore {self._address(tensor, start)}, {self.mask(lane)}, {name} : {types}")

    def prefetch(self, tensor: Tensor, offset: Expr) -> None:
        """Ask for a line to be brought to the second-level cache. The offset may lie outside the tensor."""
        address = self._address(tensor, offset)
        self.line(f"memref.prefetch {address}, read, locality<2>, data : {self.buffers[tensor].type}")

    def shuffled(self, name: str, order: Sequence[int], dtype: str) -> str:
        kind = self.vector_type(dtype)
        return self.emit(f"vector.shuffle {name}, {name} {list(order)} : {kind}, {kind}")
