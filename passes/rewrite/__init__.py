"""Offering other ways to compute a tensor. Selection takes the cheapest, so a rewrite cannot slow a model down."""

from dataclasses import dataclass, replace
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.dialects.graph import tensor_blocks
from korch.dialects.primitive import Primitive
from korch.dialects.reader import read_graph
from korch.dialects.writer import write_graph
from korch.passes.base import Pass
from korch.passes.rewrite import convolution, linear, norms, packing, phases, splitting
from korch.passes.rewrite.builder import REWRITE_RULES, Rewriter, Rule
from korch.passes.rewrite.layout import lay_out_channels_last
from korch.passes.rewrite.siblings import merge_siblings
from korch.passes.target import Target

__all__ = ["REWRITE_RULES", "Rewrite", "Rewriter"]

# Each runs once, in this order, and sees what the earlier ones offered.
REWRITE_RULES.update(
    {
        "concat": linear.distribute_over_concat,  # Frees the parts for the next two.
        "resize": linear.contract_before_resize,
        "in-a-row": linear.merge_in_a_row,
        "divide": linear.divide_afterwards,
        "phases": phases.skip_inserted_zeros,
        "upsampling": convolution.fold_upsampling,
        "winograd": convolution.winograd,
        "few-channels": convolution.widen_few_channels,
        "pad-channels": packing.pad_channels,
        "separable": convolution.separate_window,
        "norm": norms.scale_afterwards,
        "variance": norms.split_variance,
        "split": splitting.split_reduction,  # Last, so that it sees the sums of all the others.
    }
)
_LAYOUT, _SIBLINGS, _PACKING = "channels-last", "siblings", "pack"


@dataclass(frozen=True)
class Rewrite(Pass):
    """Lay tensors out channels last, offer each rule's alternatives, and pack the operands of all contractions."""

    name: ClassVar[str] = "korch-rewrite"
    rules: str = "all"  # Or the names of those to apply, joined by commas.

    def apply(self, module: ir.Operation) -> None:
        known = [_LAYOUT, _SIBLINGS, *REWRITE_RULES, _PACKING]
        chosen = known if self.rules == "all" else list(filter(None, self.rules.split(",")))
        if unknown := set(chosen) - set(known):
            raise KorchError(f"there is no rewrite called '{min(unknown)}': choose from {', '.join(known)}")
        for block in tensor_blocks(module):
            build = Rewriter(read_graph(block), Target.of(module))
            if _LAYOUT in chosen:
                lay_out_channels_last(build)
            if _SIBLINGS in chosen:
                merge_siblings(build)
            for name, rule in REWRITE_RULES.items():
                if name in chosen:
                    _offer(build, name, rule)
            if _PACKING in chosen:
                _offer(build, _PACKING, packing.pack_operand)
                _pack_weights(build)
            write_graph(build.graph)


def _offer(build: Rewriter, name: str, rule: Rule) -> None:
    graph = build.graph
    asked: set[Primitive] = set()
    while pending := [each for each in graph.primitives() if each not in asked and not each.output.constant]:
        for primitive in pending:
            asked.add(primitive)
            build.origins = primitive.origins
            if body := rule(build, primitive):
                offered = replace(primitive, body=body, rule=name)
                asked.add(offered)
                graph.producers[primitive.output].append(offered)


def _pack_weights(build: Rewriter) -> None:
    for primitive in build.graph.primitives():
        build.origins = primitive.origins
        if not primitive.output.constant and (body := packing.pack_weights(build, primitive)):
            choices = build.graph.producers[primitive.output]
            choices[choices.index(primitive)] = replace(primitive, body=body)
