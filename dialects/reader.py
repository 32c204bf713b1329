"""The one reader: from a block of MLIR to its primitive graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import linalg

from korch.dialects.body_reader import BodyReader, read_affine, scalar_type, widen
from korch.dialects.constants import constant_attribute
from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, as_index, axes_of, var, walk
from korch.dialects.graph import Graph, Sink
from korch.dialects.ops import EITHER, PRIMITIVE_ID, REDUCTION_START
from korch.dialects.scalar import apply, const, convert, load, reduce
from korch.dialects.scalar_ops import COMBINERS, identity
from korch.dialects.tensor import INDEX, Tensor, is_float

# A rule gives the tensor for one result of an op, or raises `Unsupported`.
Rule = Callable[["GraphReader", ir.OpResult], Tensor]


def static_type(value: ir.Value) -> tuple[tuple[int, ...], str]:
    """The shape and element type of a value that a primitive can read or write."""
    shaped = value.type
    if not isinstance(shaped, ir.RankedTensorType) or shaped.encoding is not None:
        raise Unsupported(f"it has a value of type {shaped}")
    if not shaped.has_static_shape:
        raise Unsupported("it has a dynamic shape")
    if 0 in shaped.shape:
        raise Unsupported("it has an empty tensor")
    if (dtype := scalar_type(shaped.element_type)) == INDEX:
        raise Unsupported("it has a tensor of indices")
    return tuple(shaped.shape), dtype


class GraphReader:
    """What a rule builds with."""

    def __init__(self, block: ir.Block) -> None:
        self.graph = Graph(block)
        self._tensors: dict[ir.Value, Tensor] = {}
        self._computed: dict[ir.Value, Tensor] = {}  # Results of primitives that are no sinks yet.
        self._places: dict[ir.Value, int] = {}
        self._origins: tuple[str, ...] = ()

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            source = self.graph.new_tensor(*static_type(value), constant_attribute(value) is not None)
            self._tensors[value] = source
            self.graph.sources[source] = value
            self.graph.ranks[source] = self._places.get(value, -1)
        return self._tensors[value]

    def load(self, value: ir.Value, indices: Iterable[Expr | int]) -> Expr:
        if not isinstance(value.owner, ir.Block) and value.owner.name == "tensor.empty":
            return const(0, static_type(value)[1])
        return load(self.tensor(value), indices)

    def scalar(self, value: ir.Value) -> Expr:
        return BodyReader({}, (), self.load)(value)

    def define(self, shape: Iterable[int], body: Expr) -> Tensor:
        """Add a primitive whose body is written over `axes_of(shape)`."""
        return self.graph.define(shape, body, self._origins)

    def read(self, rule_for: Callable[[ir.OpView], Rule | None]) -> Graph:
        for place, op in enumerate(self.graph.block.operations):
            self._places.update(dict.fromkeys(op.results, place))
            rule = rule_for(op)
            if rule and self._apply(rule, op, place):
                self.graph.covered.append(op.operation)
                continue
            for value in _operands_within(op.operation):
                if self._computed.pop(value, None):
                    self.graph.sinks.append(Sink(op.operation, value, self._tensors[value]))
        return self.graph

    def _apply(self, rule: Rule, op: ir.OpView, place: int) -> bool:
        self._origins = tuple(_leaves(op.location))
        try:
            if not op.results:
                raise Unsupported("it works on memory")
            tensors = {result: rule(self, result) for result in op.results if any(True for _ in result.uses)}
        except Unsupported as reason:
            self.graph.left_out.append((op.operation, str(reason)))
            return False
        self._tensors.update(tensors)
        self._computed.update(tensors)
        self.graph.ranks.update(dict.fromkeys(tensors.values(), place))
        return True


def _leaves(location: ir.Location) -> list[str]:
    if isinstance(location, ir.FusedLoc):
        return [leaf for part in location.locations for leaf in _leaves(part)]
    return [] if location == ir.Location.unknown(location.context) else [str(location)[len("loc(") : -1]]


def _operands_within(op: ir.Operation) -> list[ir.Value]:
    inner = [each.operation for region in op.regions for block in region.blocks for each in block.operations]
    return [*op.operands, *(value for each in inner for value in _operands_within(each))]


def read_structured(build: GraphReader, result: ir.OpResult) -> Tensor:
    """The rule for `linalg.generic` and every named op that is one in disguise: matmuls, convolutions, pools..."""
    op = result.owner
    shape, dtype = static_type(result)
    attribute = linalg.get_indexing_maps(op.operation)
    if attribute is None or not op.regions:
        raise Unsupported("there is no rule for it")
    maps = [each.value for each in attribute]
    block = op.regions[0].blocks[0]
    first_out = len(op.operands) - len(op.results)
    out = first_out + result.result_number
    loops, reduced = _loops(op, maps, out)

    def element(position: int) -> Expr:
        operand = op.operands[position]
        if reduced and position >= first_out:
            raise Unsupported("its reduction is no plain sum, product, maximum or minimum")
        if not isinstance(operand.type, ir.ShapedType):
            return build.scalar(operand)
        return build.load(operand, [read_affine(each, loops) for each in maps[position].results])

    body = BodyReader({each: partial(element, i) for i, each in enumerate(block.arguments)}, loops, build.load)
    yielded = block.operations[len(block.operations) - 1].operands[result.result_number]
    if not reduced:
        return build.define(shape, body(yielded))

    combiner, term = _split_combiner(yielded, block.arguments[out])
    start = widen(build.load(op.operands[out], axes_of(shape)))
    # Narrow floats are combined in f32, and rounded once at the end.
    total = build.define(shape, reduce(combiner, widen(body(term)), reduced))
    value = load(total, axes_of(shape))
    if not _is_uniformly(build.graph, start, const(identity(combiner, total.dtype), total.dtype)):
        value = apply(combiner, value, start)
    elif total.dtype == dtype:
        return total
    return build.define(shape, convert(value, dtype, implied=True) if is_float(dtype) else value)


def _loops(op: ir.OpView, maps: Sequence[ir.AffineMap], out: int) -> tuple[list[Expr], list[Expr]]:
    """A variable for each loop, and those among them that are reduced."""
    sizes = {}
    for operand, indexing in zip(op.operands, maps):
        if isinstance(operand.type, ir.ShapedType):
            for expr, size in zip(indexing.results, static_type(operand)[0]):
                if isinstance(expr, ir.AffineDimExpr):
                    sizes[expr.position] = size
    parallel = {}
    for axis, expr in zip(axes_of(op.operands[out].type.shape), maps[out].results):
        if isinstance(expr, ir.AffineDimExpr) and expr.position not in parallel:
            parallel[expr.position] = axis
        elif axis is not as_index(0) or not isinstance(expr, ir.AffineConstantExpr):
            raise Unsupported("it writes only a part of its result")
    loops = [parallel.get(dim) or var(f"loop{dim}", sizes[dim]) for dim in range(maps[out].n_dims)]
    return loops, [loop for dim, loop in enumerate(loops) if dim not in parallel]


def _split_combiner(yielded: ir.Value, accumulator: ir.Value) -> tuple[str, ir.Value]:
    op = yielded.owner
    if not isinstance(op, ir.Block) and (combiner := op.name.removeprefix("arith.")) in COMBINERS:
        terms = [operand for operand in op.operands if operand != accumulator]
        if len(terms) == 1 and (str(yielded.type) != "i1" or combiner in ("andi", "ori", "xori")):
            return combiner, terms[0]
    raise Unsupported("its reduction is no plain sum, product, maximum or minimum")


def _is_uniformly(graph: Graph, value: Expr, expected: Expr) -> bool:
    """Whether `value` only reads a fill or a splat, perhaps through reshapes."""
    while value.op != "const":
        access = next(expr for expr in reversed(list(walk(value))) if expr.op == "load")
        producer = graph.producer(access.data)
        if producer is None and access.data.constant and (uniform := graph.uniform_value(access.data)) is not None:
            return const(uniform, expected.dtype) is expected
        if producer is None or not producer.is_view:
            return False
        value = producer.body
    return const(value.data, expected.dtype) is expected


def _read_primitive(build: GraphReader, result: ir.OpResult) -> Tensor:
    tensor = read_structured(build, result)
    identifier = result.owner.attributes[PRIMITIVE_ID].value
    build.graph.producers[tensor] = [replace(build.graph.producers[tensor][0], id=identifier)]
    return tensor


def _read_either(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, producers = result.owner, build.graph.producers
    choices = [producers.pop(build.tensor(operand))[0] for operand in op.operands]
    tensor = build.graph.new_tensor(*static_type(result))
    rules = [None, *(rule.value for rule in op.attributes["rules"])]
    producers[tensor] = [replace(choice, output=tensor, rule=rule) for choice, rule in zip(choices, rules)]
    return tensor


def _rule_after_fission(op: ir.OpView) -> Rule | None:
    if op.operation.name == EITHER:
        return _read_either
    if op.operation.name == "linalg.fill" and REDUCTION_START in op.attributes:
        return read_structured
    return _read_primitive if PRIMITIVE_ID in op.attributes else None


def read_graph(block: ir.Block) -> Graph:
    """The graph of a block that has been through fission."""
    return GraphReader(block).read(_rule_after_fission)
