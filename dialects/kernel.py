"""A kernel: what one launch computes, before any target has scheduled it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from korch.dialects.expr import Expr, extents, var, walk
from korch.dialects.primitive import Contraction, Primitive, as_contraction
from korch.dialects.scalar import substitute
from korch.dialects.tensor import Tensor


@dataclass(frozen=True)
class Store:
    """`target`, a load expression that visits each element of its tensor once, is given `value`."""

    target: Expr
    value: Expr

    @property
    def tensor(self) -> Tensor:
        return self.target.data


@dataclass(frozen=True, eq=False)
class Stage:
    """One loop nest. Its values share at most one `reduce` node, and `axes` themselves index what later nests read."""

    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    rows: tuple[Expr, ...] = ()  # Which of `axes` are the kernel's rows, in the kernel's order.

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(walk(*(store.value for store in self.stores)))

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.nodes if expr.op == "load"]

    @cached_property
    def reduction(self) -> Expr | None:
        return next((expr for expr in self.nodes if expr.op == "reduce"), None)

    @property
    def reduced(self) -> tuple[Expr, ...]:
        return self.reduction.data[1] if self.reduction else ()

    @cached_property
    def contraction(self) -> Contraction | None:
        return as_contraction(self.reduction, self.axes)

    @property
    def result(self) -> Tensor:
        """The only tensor of this stage that later stages may read."""
        return self.stores[0].tensor

    def split(self, steps: Mapping[Expr, int]) -> "Stage":
        """The same work with two axes for each one in `steps`, which gives the inner one's extent."""
        parts = {axis: (var(f"{axis}o", axis.extent // step), var(f"{axis}i", step)) for axis, step in steps.items()}
        values = {axis: outer * steps[axis] + inner for axis, (outer, inner) in parts.items()}
        axes, rows = (tuple(new for old in each for new in parts.get(old, (old,))) for each in (self.axes, self.rows))
        stores = tuple(Store(substitute(each.target, values), substitute(each.value, values)) for each in self.stores)
        return Stage(axes, stores, tuple(row for row in rows if row.op == "var"))


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stages that run in order. A stage reads earlier ones only at its own rows, so rows are independent.

    A stage's result that is no output needs no memory beyond the rows in flight. Tensors are numbered in a
    canonical order, so kernels of equal structure have one `key`. Buffers are bound inputs first, then outputs.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    primitives: tuple[Primitive, ...]  # What the stages were made from, and must agree with.

    @property
    def rows(self) -> tuple[int, ...]:
        """The extents of the axes that all stages share. A kernel of one stage has none."""
        return extents(self.stages[-1].rows)

    @property
    def form(self) -> str:
        contractions = sum(stage.contraction is not None for stage in self.stages)
        if contractions:
            return "contract" if contractions == 1 else "chain"
        return "reduce" if any(stage.reduction for stage in self.stages) else "map"

    @cached_property
    def key(self) -> str:
        return fingerprint(self.primitives, self.outputs)


@dataclass(frozen=True, eq=False)
class Group(Kernel):
    """Independent kernels in one launch. They are written over its tensors, and it has all their stages."""

    members: tuple[Kernel, ...]

    @property
    def form(self) -> str:
        return "group"


def fingerprint(primitives: Iterable[Primitive], outputs: Iterable[Tensor] = ()) -> str:
    """A name for the structure of primitives that is the same in every process."""
    digest = hashlib.sha256(repr(tuple(outputs)).encode())
    numbers: dict[Expr, int] = {}
    for primitive in primitives:
        for expr in walk(primitive.body):
            if expr not in numbers:
                numbers[expr] = len(numbers)
                data = (expr.data[0], extents(expr.data[1])) if expr.op == "reduce" else expr.data
                digest.update(repr((expr.op, expr.dtype, data, [numbers[arg] for arg in expr.args])).encode())
        digest.update(repr((primitive.output, numbers[primitive.body])).encode())
    return digest.hexdigest()[:20]
