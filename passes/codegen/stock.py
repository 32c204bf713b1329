"""IREE's own generator, held to our choice of kernel by a `flow.dispatch.region`."""

from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.dialects.formulas import FORMULAS
from korch.dialects.kernel import Kernel
from korch.dialects.primitive_text import primitive_text
from korch.dialects.tensor import NARROW_FLOATS
from korch.dialects.writer import value_name
from korch.passes.codegen.generator import Config, Generator
from korch.passes.codegen.workload import workload

# Per microsecond: arithmetic operations and bytes, and then the launch in microseconds.
_SPEEDS = {"cpu": (8e3, 5e3, 10.0), "cuda": (5e3, 2e3, 5.0)}
# IREE's are wrong for negative bases, large angles or other values that a check's inputs may not reach.
_UNTRUSTED_OPS = frozenset(("powf", "sin", "cos", "tan", "remf", *FORMULAS))


def has_untrusted_op(module: ir.Operation) -> bool:
    names: set[str] = set()

    def visit(op: ir.Operation) -> ir.WalkResult:
        names.add(op.name.removeprefix("math."))
        if op.name == "arith.addf":  # IREE keeps a sum in the type that it is given.
            names.add(str(op.result.type))
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    return not names.isdisjoint({*_UNTRUSTED_OPS, *NARROW_FLOATS})


@dataclass(frozen=True)
class StockGenerator(Generator):
    name: ClassVar[str] = "iree"

    def seeds(self, kernel: Kernel) -> list[Config]:
        self.estimate_us(kernel)
        return [{}]

    def estimate_us(self, kernel: Kernel) -> float:
        # Larger regions are often refused, and were seen to hang the compiler or to give wrong numbers.
        if len(kernel.stages) > 1 or len(kernel.outputs) > 1 or len(kernel.primitives) > 2:
            raise Unsupported("IREE's generator is given one loop nest with one output")
        if kernel.primitives[-1].reduced and len(kernel.primitives) > 1:
            raise Unsupported("IREE's generator is given no work ahead of a reduction")
        if untrusted := _UNTRUSTED_OPS.intersection(expr.op for expr in kernel.stages[0].nodes):
            raise Unsupported(f"IREE's {min(untrusted)} is wrong for a part of its range")
        operations, traffic, launch_us = _SPEEDS[self.target.backend]
        work = workload(kernel)
        return (
            launch_us
            + ((work.multiply_adds + work.operations) / operations + work.bytes / traffic) / self.target.processors
        )

    def executable(self, kernel: Kernel, config: Config, symbol: str) -> str:
        return ""

    def call(self, kernel: Kernel, config: Config, symbol: str) -> str:
        (output,) = kernel.outputs
        names = {primitive.output: f"%inner{primitive.output.id}" for primitive in kernel.primitives}
        body = [
            primitive_text(primitive, names[primitive.output], lambda each: names.get(each, value_name(each)), None)
            for primitive in kernel.primitives
        ]
        return "\n".join(
            [
                f"{value_name(output)} = flow.dispatch.region -> ({output.type}) {{",
                *body,
                f"flow.return {names[output]} : {output.type}",
                "}",
            ]
        )
