"""What a whole module means after fission, worked out with NumPy."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np
from iree.compiler import ir

from korch.dialects.constants import constant_attribute, read_array
from korch.dialects.errors import Unsupported
from korch.dialects.evaluate import Arrays, evaluate
from korch.dialects.expr import Expr, node, points, walk
from korch.dialects.primitive import Primitive
from korch.dialects.reader import read_graph
from korch.dialects.scalar import IMPLIED
from korch.dialects.tensor import NUMPY_TYPES, Tensor, is_float
from korch.pipeline.check.bounds import is_discrete, positional_nodes
from korch.pipeline.signature import entry_function

# A way to compute one primitive from the arrays that it reads.
Arithmetic = Callable[[Primitive, Arrays], np.ndarray]

_SAME_BYTES = ("flow.tensor.reshape", "flow.tensor.bitcast", "tensor.bitcast")


def in_float64(primitive: Primitive, arrays: Arrays) -> np.ndarray:
    """Only a cast that the model asks for rounds. Indices keep their declared types, even where those are floats."""
    positional = positional_nodes(primitive, ())
    wide: dict[Expr, Expr] = {}
    for expr in walk(primitive.body):
        args = tuple(wide[arg] for arg in expr.args)
        if expr in positional and is_discrete(expr):
            wide[expr] = _as_float64(expr)
        elif expr.op == "load" or (expr.op == "truncf" and expr.data != IMPLIED):
            wide[expr] = _as_float64(node(expr.op, expr.dtype, args, expr.data))
        else:
            dtype = "f64" if is_float(expr.dtype) else expr.dtype
            wide[expr] = node(expr.op, dtype, args, expr.data, expr.low, expr.high)
    body = wide[primitive.body]
    return evaluate(Primitive(replace(primitive.output, dtype=body.dtype), body), arrays)


def _as_float64(expr: Expr) -> Expr:
    return node("extf", "f64", (expr,)) if is_float(expr.dtype) else expr


def with_noise(rng: np.random.Generator) -> Arithmetic:
    """The declared types, with each sum off by about as much as one order of its terms is from another."""

    def compute(primitive: Primitive, arrays: Arrays) -> np.ndarray:
        body = primitive.body
        if body.op != "reduce" or body.data[0] != "addf":
            return evaluate(primitive, arrays)
        term = body.args[0]
        sizes = tuple(node("absf", body.dtype, (each,)) for each in (term.args if term.op == "mulf" else (term,)))
        term_size = node("mulf", body.dtype, sizes) if term.op == "mulf" else sizes[0]
        size = evaluate(replace(primitive, body=node("reduce", body.dtype, (term_size,), body.data)), arrays)
        total, dtype = in_float64(primitive, arrays), NUMPY_TYPES[body.dtype]
        spread = ml_dtypes.finfo(dtype).eps / 8 * (size + math.sqrt(points(primitive.reduced)) * np.abs(total))
        is_count = total == np.round(total)  # A sum of zeros and ones is exact in any order.
        return np.where(is_count, total, total + spread * rng.standard_normal(total.shape)).astype(dtype)

    return compute


class Interpreter:
    """Runs the entry function of a module after fission. It raises `Unsupported` where an op was left to IREE."""

    def __init__(self, module: ir.Operation, inputs: Sequence[np.ndarray], arithmetic: Arithmetic = in_float64) -> None:
        blocks = entry_function(module).regions[0].blocks
        if len(blocks) != 1:
            raise Unsupported("the model has control flow")
        self._block = blocks[0]
        self._graph = read_graph(self._block)
        self._arithmetic = arithmetic
        self._arguments = dict(zip(self._block.arguments, inputs, strict=True))
        self._sinks = {sink.value: sink.tensor for sink in self._graph.sinks}
        self._arrays: dict[Tensor, np.ndarray] = {}
        self._returned = list(self._block.operations[len(self._block.operations) - 1].operands)
        for value in (*self._graph.sources.values(), *self._returned):
            self._origin(value)

    def steps(self) -> Iterator[tuple[Primitive, np.ndarray]]:
        """Each primitive that depends on the inputs, with its value. Rewrites are left out."""
        primitives = self._original_primitives()
        readers = Counter(tensor for primitive in primitives for tensor in primitive.inputs)
        readers.update(self._sinks.values())
        for primitive in primitives:
            # Work on constants is folded in the declared types, which makes its results a part of the model.
            arithmetic = evaluate if primitive.output.constant else self._arithmetic
            with np.errstate(all="ignore"):
                self._arrays[primitive.output] = arithmetic(primitive, self._array_of)
            if not primitive.output.constant:
                yield primitive, self._arrays[primitive.output]
            for tensor in primitive.inputs:
                readers[tensor] -= 1
                if not readers[tensor]:
                    self._arrays.pop(tensor, None)

    def run(self) -> list[np.ndarray]:
        for _ in self.steps():
            pass
        return [self._value_of(value) for value in self._returned]

    def _original_primitives(self) -> list[Primitive]:
        originals = replace(self._graph, producers={each: ways[:1] for each, ways in self._graph.producers.items()})
        return originals.primitives()

    def _origin(self, value: ir.Value) -> ir.Value:
        """The argument, constant or primitive that has the bytes of `value`."""
        while not (value in self._arguments or value in self._sinks or constant_attribute(value) is not None):
            if value.owner.name not in _SAME_BYTES:
                raise Unsupported(f"{value.owner.name} is left to IREE")
            if ("f" in str(value.type.element_type)) != ("f" in str(value.owner.operands[0].type.element_type)):
                raise Unsupported("it reads the bits of a float")
            value = value.owner.operands[0]
        return value

    def _value_of(self, value: ir.Value) -> np.ndarray:
        origin = self._origin(value)
        if origin in self._arguments:
            array = self._arguments[origin]
        elif origin in self._sinks:
            array = self._array_of(self._sinks[origin])
        else:
            array = read_array(constant_attribute(origin))
        return array.reshape(value.type.shape)

    def _array_of(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._arrays:
            array = self._value_of(self._graph.sources[tensor])
            self._arrays[tensor] = array.view(NUMPY_TYPES[tensor.dtype]) if array.dtype.kind == "u" else array
        return self._arrays[tensor]


def interpret(
    module: ir.Operation, inputs: Sequence[np.ndarray], arithmetic: Arithmetic = in_float64
) -> list[np.ndarray] | None:
    """The float64 outputs of a module after fission, or None if some of its ops were left to IREE."""
    with module.context:
        try:
            return Interpreter(module, inputs, arithmetic).run()
        except Unsupported:
            return None
