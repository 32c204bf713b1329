"""Lowering the selected kernels to dispatches that stock IREE compiles."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from iree.compiler import ir

from korch.dialects.constants import make_constant
from korch.dialects.graph import Graph, tensor_blocks
from korch.dialects.kernel import Kernel
from korch.dialects.ops import KERNEL, LEFT_TO_IREE, ops_named
from korch.dialects.reader import read_graph
from korch.dialects.tensor import Keep, Tensor
from korch.dialects.writer import erase, splice, value_name
from korch.passes.base import Pass
from korch.passes.candidates.forming import Placement, place, place_group
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import generators
from korch.passes.target import Target

Prepare = Callable[[Iterable[tuple[Kernel, Implementation]]], Mapping[str, str]]


@dataclass(frozen=True)
class Lower(Pass):
    """Fold the work on constants, and replace each `korch.kernel` with a dispatch of its implementation."""

    name: ClassVar[str] = "korch-lower"
    keep: Keep | None = None  # For the folded constants.
    prepare: Prepare | None = None  # Is shown a block's kernels, and may give their executables' texts by symbol.

    def apply(self, module: ir.Operation) -> None:
        target = Target.of(module)
        for block in tensor_blocks(module):
            _fold_constants(read_graph(block), self.keep)
            ops = ops_named(block, KERNEL)
            chosen = ((_read_kernel(op)[1].kernel, Implementation.read(op)) for op in ops)
            executables = self.prepare(chosen) if self.prepare else {}
            for op in ops:
                _lower_kernel(op, target, executables)
            for op in block.operations:
                if LEFT_TO_IREE in op.attributes:
                    del op.attributes[LEFT_TO_IREE]
        Target.detach(module)


def symbol_for(kernel: Kernel, implementation: Implementation) -> str:
    digest = hashlib.sha256(f"{kernel.key}{implementation}".encode()).hexdigest()
    return f"korch_{kernel.form}_{digest[:12]}"


def _fold_constants(graph: Graph, keep: Keep | None) -> None:
    sinks = [sink for sink in graph.sinks if sink.tensor.constant]
    for sink in sinks:
        with ir.InsertionPoint(sink.user):
            array = graph.value_of(sink.tensor)
            is_for_iree = sink.user.name != KERNEL
            kept = array if keep is None or (is_for_iree and not _is_weight(array)) else keep(array)
            folded = make_constant(kept, sink.tensor.dtype, foldable=is_for_iree and kept is array)
        sink.value.replace_all_uses_with(folded)
    erase(graph.covered, graph.block)


def _is_weight(array: np.ndarray) -> bool:
    """Indices, masks and fills are none: IREE does better where it sees them."""
    return array.dtype not in (np.int64, np.bool_) and bool((array.ravel() != array.ravel()[:1]).any())


def _read_kernel(op: ir.Operation) -> tuple[Graph, Placement, list[Tensor]]:
    """The last are the tensors that it returns."""
    graph = read_graph(op.regions[0].blocks[0])
    results = {sink.value: sink.tensor for sink in graph.sinks}
    returned = [results[value] for value in graph.sinks[0].user.operands]
    is_group = op.attributes["form"].value == "group"
    return graph, (place_group if is_group else place)(graph.primitives(), returned), returned


def _lower_kernel(op: ir.Operation, target: Target, executables: Mapping[str, str]) -> None:
    graph, placement, returned = _read_kernel(op)
    kernel, implementation = placement.kernel, Implementation.read(op)
    generator, symbol = generators(target)[implementation.generator], symbol_for(kernel, implementation)

    function = op
    while function.parent.name != "builtin.module":
        function = function.parent
    if symbol not in ir.SymbolTable(function.parent):
        parsed = ir.Module.parse(executables.get(symbol) or generator.executable(kernel, implementation.config, symbol))
        for executable in [each.operation for each in parsed.body.operations]:
            executable.move_before(function)

    sources = {name: graph.sources[tensor] for name, tensor in zip(kernel.inputs, placement.inputs)}
    names = dict(zip(placement.outputs, kernel.outputs))
    texts = [f"{generator.call(kernel, implementation.config, symbol)} {op.location}", *[""] * len(returned)]
    splice(sources, [(op, text, old, value_name(names[new])) for text, old, new in zip(texts, op.results, returned)])
    op.erase()
