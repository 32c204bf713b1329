"""A primitive: one tensor, given element by element."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from korch.dialects.expr import Expr, axes_of, points, walk
from korch.dialects.scalar import load, loads, substitute, unwidened
from korch.dialects.tensor import INDEX, NARROW_FLOATS, Tensor


@dataclass(frozen=True)
class Contraction:
    """`sum(left * right for k)`, with its variables sorted by who reads them. Weights are on the right."""

    left: Expr
    right: Expr
    batch: tuple[Expr, ...]
    m: tuple[Expr, ...]
    n: tuple[Expr, ...]
    k: tuple[Expr, ...]

    @property
    def narrow_type(self) -> str | None:
        """f16 or bf16, if both operands are widened from it, as in a half-precision model."""
        left, right = (unwidened(side).dtype for side in (self.left, self.right))
        return left if left == right and left in NARROW_FLOATS else None


def reads_only_constants(expr: Expr) -> bool:
    return all(access.data.constant for access in loads(expr))


def as_contraction(reduction: Expr | None, axes: Sequence[Expr]) -> Contraction | None:
    """A sum of products in which a loaded value serves many results. A depthwise window is none."""
    if reduction is None or reduction.op != "reduce" or reduction.data[0] != "addf" or reduction.args[0].op != "mulf":
        return None
    left, right = reduction.args[0].args
    k = reduction.data[1]
    if left.vars.isdisjoint(k) or right.vars.isdisjoint(k):
        return None
    own = [axis for axis in axes if (axis in left.vars) != (axis in right.vars)]
    if not own:
        return None
    weights = [side for side in (right, left) if reads_only_constants(side)]
    if (weights[0] is left) if weights else (own[-1] in left.vars):
        left, right = right, left
    n = tuple(axis for axis in own if axis in right.vars)
    if not n:
        return None
    m = tuple(axis for axis in axes if axis not in right.vars and axis.op == "var")
    batch = tuple(axis for axis in axes if axis in left.vars and axis in right.vars)
    return Contraction(left, right, batch, m, n, k)


def covers_once(indices: Sequence[Expr], shape: Sequence[int], domain: Iterable[Expr]) -> bool:
    """Whether `indices` visit each element of `shape` exactly once as the variables run over `domain`."""
    unused = {variable for variable in domain if variable.op == "var"}
    for index, extent in zip(indices, shape):
        if index.low != 0 or index.high != extent - 1:
            return False
        digits = zip(index.args, index.data[1]) if index.op == "sum" else [(index, 1)] * (extent > 1)
        place = extent
        for digit, factor in digits:
            if digit not in unused or factor * digit.extent != place:
                return False
            unused.remove(digit)
            place = factor
        if place != 1:
            return False
    return not unused


@dataclass(frozen=True, eq=False)
class Primitive:
    """`output[d0, d1, ...] = body`. A reduction, if there is one, is the whole body."""

    output: Tensor
    body: Expr
    origins: tuple[str, ...] = ()  # The MLIR locations of the user's ops that it came from.
    rule: str | None = None  # The rewrite that offers it as another way to compute `output`.
    id: int = -1  # Its `korch.id`, once it has been read back from the IR.

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        return axes_of(self.output.shape)

    @cached_property
    def loads(self) -> list[Expr]:
        return loads(self.body)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(access.data for access in self.loads))

    @property
    def reduced(self) -> tuple[Expr, ...]:
        return self.body.data[1] if self.body.op == "reduce" else ()

    @property
    def domain(self) -> tuple[Expr, ...]:
        return (*self.axes, *self.reduced)

    @property
    def work(self) -> int:
        return points(self.domain)

    @cached_property
    def contraction(self) -> Contraction | None:
        return as_contraction(self.body, self.axes)

    @cached_property
    def kind(self) -> str:
        """The paper's kinds. Broadcasts count as layout."""
        if self.reduced:
            return "linear" if self.contraction else "reduce"
        return "layout" if _only_moves_data(self.body) else "elementwise"

    @cached_property
    def is_view(self) -> bool:
        """Whether it is a transpose, reshape, slice or broadcast, which costs a reader nothing."""
        if self.body.op != "load":
            return self.body.op == "const"
        return all(expr.op in ("var", "const", "sum", "floordiv", "mod") for expr in walk(*self.body.args))

    def at(self, indices: Sequence[Expr]) -> Expr:
        """The body's value at an element."""
        return substitute(
            self.body,
            {axis: index for axis, index in zip(self.axes, indices) if axis.op == "var" and axis is not index},
        )

    def read(self) -> Expr:
        """A load of the output at the primitive's own axes."""
        return load(self.output, self.axes)

    def with_body(self, body: Expr, *absorbed: "Primitive") -> "Primitive":
        origins = [origin for primitive in (*absorbed, self) for origin in primitive.origins]
        return replace(self, body=body, origins=tuple(dict.fromkeys(origins)))


def _only_moves_data(expr: Expr) -> bool:
    if expr.op == "select":
        is_guard = all(part.dtype in (INDEX, "i1") and part.op != "load" for part in walk(expr.args[0]))
        return is_guard and all(map(_only_moves_data, expr.args[1:]))
    return expr.op in ("load", "const")
