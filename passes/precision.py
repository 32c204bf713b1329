"""Narrowing: which tensors are stored, and which operands multiplied, in f16, bf16 or TF32."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.expr import Expr, axes_of, walk
from korch.dialects.graph import Graph, tensor_blocks
from korch.dialects.primitive import Primitive
from korch.dialects.reader import read_graph
from korch.dialects.scalar import apply, const, convert, load, loads, rebuild, replace_loads, select
from korch.dialects.tensor import NARROW_FLOATS, Tensor
from korch.dialects.writer import write_graph
from korch.passes.base import Pass
from korch.passes.target import Target

_WIDE = "f32"
_TF32_SPLITTER = 2**13 + 1  # Veltkamp's factor, for dropping the last 13 bits.
# These turn an operand's rounding into another element or phase, however small it is beside the operand.
_POSITIONAL_OPS = ("fptosi", "fptoui", "sin", "cos", "tan")

Readers = Mapping[Tensor, Sequence[Primitive]]


@dataclass(frozen=True)
class Narrow(Pass):
    """Under f16 or bf16, store activations and multiply operands in that type. All arithmetic stays f32."""

    name: ClassVar[str] = "korch-narrow"

    def apply(self, module: ir.Operation) -> None:
        target = Target.of(module)
        if target.precision in NARROW_FLOATS or (target.precision, target.backend) == ("tf32", "cuda"):
            for block in tensor_blocks(module):
                graph = read_graph(block)
                if target.precision == "tf32":
                    _round_weights_to_tf32(graph)
                else:
                    _Narrower(graph, target.precision).run()
                write_graph(graph)


def _round_weights_to_tf32(graph: Graph) -> None:
    """Tensor cores cut an operand's last bits off, which shrinks every product. Weights can be rounded for free."""

    def rounded(weights: Tensor) -> Callable[[Sequence[Expr]], Expr]:
        value = load(weights, axes_of(weights.shape))
        scaled = apply("mulf", value, const(_TF32_SPLITTER, _WIDE))
        nearest = apply("subf", scaled, apply("subf", scaled, value))
        stays_finite = apply("cmpf", apply("absf", scaled), const(math.inf, _WIDE), data="olt")
        return partial(load, graph.define(weights.shape, select(stays_finite, nearest, value)))

    readers = cache(rounded)
    for primitive in graph.primitives():
        weights = primitive.contraction.right if primitive.contraction and not primitive.output.constant else None
        if weights and weights.op == "load" and weights.data.constant and weights.dtype == _WIDE:
            choices, body = (
                graph.producers[primitive.output],
                replace_loads(primitive.body, {weights.data: readers(weights.data)}),
            )
            choices[choices.index(primitive)] = replace(primitive, body=body)


class _Narrower:
    def __init__(self, graph: Graph, dtype: str) -> None:
        self._graph, self._dtype = graph, dtype
        self._weights: dict[Tensor, Tensor] = {}

    def run(self) -> None:
        graph, stored = self._graph, _stored_narrow(self._graph)
        readers: dict[Tensor, Callable[[Sequence[Expr]], Expr]] = {}
        for tensor in graph.needed_for(graph.results):
            if tensor.constant:
                continue
            choices = [
                self._with_narrow_operands(replace(each, body=replace_loads(each.body, readers)))
                for each in graph.producers[tensor]
            ]
            graph.producers[tensor] = choices
            if tensor in stored:
                readers[tensor] = partial(_widened, self._store(tensor, choices))

    def _store(self, tensor: Tensor, choices: Sequence[Primitive]) -> Tensor:
        """A reduction is a whole body, so its rounding is a primitive of its own, which candidates tie to it."""
        if any(each.reduced for each in choices):
            return self._graph.define(tensor.shape, self._rounded(choices[0].read()), choices[0].origins)
        narrow = self._graph.new_tensor(tensor.shape, self._dtype)
        self._graph.producers[narrow] = [
            replace(each, output=narrow, body=self._rounded(each.body)) for each in choices
        ]
        return narrow

    def _with_narrow_operands(self, primitive: Primitive) -> Primitive:
        if not primitive.contraction or primitive.body.dtype != _WIDE:
            return primitive
        sides = primitive.body.args[0].args
        operands = [side if side.op == "extf" else convert(self._rounded(side), _WIDE) for side in sides]
        return replace(primitive, body=rebuild(primitive.body, [apply("mulf", *operands)]))

    def _rounded(self, value: Expr) -> Expr:
        """Rounding goes inside a pad or a concat, which then only moves narrow values, and into the weights."""
        if value.op == "select" and all(arg.op in ("select", "extf", "load", "const") for arg in value.args[1:]):
            return select(value.args[0], *map(self._rounded, value.args[1:]))
        if value.op == "load" and value.data.constant:
            weights = value.data
            if weights not in self._weights:
                element = convert(load(weights, axes_of(weights.shape)), self._dtype)
                self._weights[weights] = self._graph.define(weights.shape, element)
            return load(self._weights[weights], value.args)
        return convert(value, self._dtype)


def _widened(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    return convert(load(tensor, indices), _WIDE)


def _stored_narrow(graph: Graph) -> set[Tensor]:
    """The operands of contractions and the activations that follow from them, less all that needs its digits."""
    readers, tensors = graph.consumers(), [each for each in graph.needed_for(graph.results) if not each.constant]
    statistics: set[Tensor] = set()
    activations: set[Tensor] = set()
    for tensor in tensors:
        original = graph.producers[tensor][0]
        inputs = {each for each in original.inputs if not each.constant}
        if _is_statistic(original) or (inputs <= statistics and not original.contraction):
            statistics.add(tensor)
        elif original.contraction or inputs & activations or any(each.contraction for each in readers[tensor]):
            activations.add(tensor)
    wide = {*graph.results, *_with_sources(graph, _delicate_operands(graph))}
    return {
        tensor
        for tensor in activations - wide
        if tensor.dtype == _WIDE
        and not _is_inside_norm(graph.producers[tensor][0], statistics, readers)
        and not _is_accumulator(graph.producers[tensor], readers)
    }


def _is_statistic(primitive: Primitive) -> bool:
    """A reduction that is no contraction, nor a maximum pool or a sum over windows that overlap."""
    reduced = set(primitive.reduced)
    if not reduced or primitive.contraction:
        return False
    indices = [index for access in primitive.loads for index in access.args]
    windowed = [index for index in indices if index.vars & reduced and index.vars - reduced]
    is_in_blocks = primitive.body.data[0] == "addf" and primitive.work <= max(each.size for each in primitive.inputs)
    return not windowed or is_in_blocks


def _is_inside_norm(primitive: Primitive, statistics: set[Tensor], readers: Readers) -> bool:
    """Whether it lies between two statistics of a norm or a softmax, as `x - mean` does."""
    inputs = [each for each in primitive.inputs if not each.constant]
    is_shifted = len(inputs) == 2 and not statistics.isdisjoint(inputs)
    return is_shifted and any(each.output in statistics for each in readers[primitive.output])


def _is_accumulator(choices: Sequence[Primitive], readers: Readers) -> bool:
    """Whether it is a sum that only goes on into a bias, an activation or a further sum."""
    users = readers[choices[0].output]
    if not any(each.reduced for each in choices) or len({each.output for each in users}) > 1:
        return False
    is_enlarged = any(each.output.size > choices[0].output.size for each in users)  # Then it has to be stored.
    return not is_enlarged and all(each.kind == "elementwise" or _is_statistic(each) for each in users)


def _delicate_operands(graph: Graph) -> Iterator[Tensor]:
    """Coordinates, angles, and whatever a maximum is taken of: a softmax's scores, an argmax's logits."""
    for primitive in graph.primitives():
        for expr in walk(primitive.body):
            if expr.op in _POSITIONAL_OPS:
                yield from (access.data for access in loads(expr))
        if _is_statistic(primitive) and primitive.body.data[0] != "addf":
            yield from primitive.inputs


def _with_sources(graph: Graph, tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors, and all that they are computed from since the last contraction: a score's mask, say."""
    found: set[Tensor] = set()
    pending = list(tensors)
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            choices = graph.producers.get(tensor, ())
            pending += [each for choice in choices if not choice.contraction for each in choice.inputs]
    return found
