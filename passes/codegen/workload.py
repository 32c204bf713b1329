"""How much a kernel computes and moves, whatever its schedule."""

from dataclasses import dataclass

from korch.dialects.expr import points
from korch.dialects.kernel import Kernel
from korch.dialects.scalar import cost_of


@dataclass(frozen=True)
class Workload:
    multiply_adds: int  # In contractions.
    operations: int  # All other arithmetic, weighted by `cost_of`.
    weight_bytes: int
    activation_bytes: int

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes


def workload(kernel: Kernel) -> Workload:
    multiply_adds = operations = 0
    read = dict.fromkeys(kernel.inputs, 0)
    for stage in kernel.stages:
        terms = points(stage.axes) * points(stage.reduced)
        product = stage.reduction.args[0] if stage.contraction and stage.reduction else None
        multiply_adds += terms * bool(product)
        operations += terms * bool(stage.reduction and not product)
        operations += sum(cost_of(expr) * points(expr.vars) for expr in stage.nodes if expr is not product)
        for access in stage.loads:
            if access.data in read:
                read[access.data] += points(access.vars)
    # A gather or a slice reads only a part of its operand.
    sizes = {tensor: tensor.nbytes * min(count, tensor.size) // tensor.size for tensor, count in read.items()}
    weights = sum(size for tensor, size in sizes.items() if tensor.constant)
    return Workload(
        multiply_adds, operations, weights, sum(sizes.values()) - weights + sum(t.nbytes for t in kernel.outputs)
    )
