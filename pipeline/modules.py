"""Walking a module, and changing one that others hold."""

from iree.compiler import ir


def take_over(module: ir.Operation, other: ir.Operation) -> None:
    """Give `module` the contents and attributes of `other`."""
    body = module.regions[0].blocks[0]
    for op in list(body.operations):
        op.erase()
    for op in list(other.regions[0].blocks[0].operations):
        body.append(op)
    for name in other.attributes:
        module.attributes[name] = other.attributes[name]


def all_operations(module: ir.Module | ir.Operation) -> list[ir.Operation]:
    found = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    return found
