"""What a rewrite builds with, and the table of rewrites."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from korch.dialects.expr import Expr, axes_of, extents
from korch.dialects.graph import Graph
from korch.dialects.primitive import Contraction, Primitive
from korch.dialects.scalar import apply, convert, load, loads, rebuild, reduce, replace_loads, substitute
from korch.dialects.tensor import Tensor
from korch.passes.rule_table import RuleTable
from korch.passes.target import Target


@dataclass
class Rewriter:
    graph: Graph
    target: Target
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._known: dict[tuple[Expr, tuple[int, ...]], Tensor] = {}

    def store(self, value: Expr, variables: Iterable[Expr]) -> Expr:
        """Make a tensor of `value`, with an axis for each of `variables` that it uses. Gives the load of it."""
        if value.op == "extf":
            return convert(self.store(value.args[0], variables), value.dtype)
        used = [variable for variable in variables if variable in value.vars]
        assert value.vars == set(used), f"{value} has variables beside {used}"
        shape = extents(used)
        body = substitute(value, dict(zip(used, axes_of(shape))))
        if (body, shape) not in self._known:
            self._known[body, shape] = self.graph.define(shape, body, self.origins)
        return load(self._known[body, shape], used)

    def contract(self, left: Expr, right: Expr, summed: Sequence[Expr], variables: Iterable[Expr]) -> Expr:
        """`store` for a sum of products."""
        return self.store(reduce("addf", apply("mulf", left, right), summed), variables)

    def operand(self, value: Expr) -> Primitive | None:
        """The original producer of the one tensor that `value` reads beside constants."""
        tensors = {access.data for access in loads(value) if not access.data.constant}
        return self.graph.producer(tensors.pop()) if len(tensors) == 1 else None

    def look_through(self, value: Expr) -> Expr | None:
        """`value` with the body of its `operand` in place of the loads, unless that is a reduction."""
        producer = self.operand(value)
        return replace_loads(value, {producer.output: producer.at}) if producer and not producer.reduced else None

    def left_operand(self, product: Contraction) -> Expr:
        """`look_through` for a contraction, less the roundings that a half-precision model has after each step."""
        left = self.look_through(product.left) or product.left
        return _unrounded(left, product.k) if product.narrow_type else left


def _unrounded(value: Expr, summed: Sequence[Expr]) -> Expr:
    """Only along the arithmetic that leads to the sum. Elsewhere a rounding may decide an index or a branch."""
    if value.vars.isdisjoint(summed):
        return value
    if value.op == "extf" and value.args[0].op == "truncf" and value.args[0].args[0].dtype == value.dtype:
        return _unrounded(value.args[0].args[0], summed)
    is_arithmetic = value.op in ("addf", "subf", "mulf", "divf")
    return rebuild(value, [_unrounded(arg, summed) for arg in value.args]) if is_arithmetic else value


# A rule gives another body for a primitive, or None. It is asked about its own new primitives too.
Rule = Callable[[Rewriter, Primitive], Expr | None]
REWRITE_RULES: RuleTable[str, Rule] = RuleTable()


def in_memory_order(value: Expr, variables: Iterable[Expr]) -> list[Expr]:
    """The variables as the largest operand of `value` has them, slowest first. The others keep their places."""
    variables = list(variables)
    accesses = [access for access in loads(value) if not access.data.constant]
    if not accesses:
        return variables
    main = max(accesses, key=lambda access: (access.data.size, len(access.vars)))
    places: dict[Expr, tuple[int, int]] = {}
    for position, index in reversed(list(enumerate(main.args))):
        factors = dict(zip(index.args, index.data[1])) if index.op == "sum" else {}
        places |= {variable: (position, -abs(factors.get(variable, 1))) for variable in index.vars}
    moving = iter(sorted((variable for variable in variables if variable in places), key=places.__getitem__))
    return [next(moving) if variable in places else variable for variable in variables]
