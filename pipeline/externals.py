"""What a module needs from the program that loads it."""

from iree.compiler import ir


def has_externals(module: ir.Operation) -> bool:
    """Whether it has external parameters or functions, without which korch cannot run it."""
    return any(map(_is_defined_elsewhere, module.regions[0].blocks[0].operations))


def _is_defined_elsewhere(op: ir.OpView) -> bool:
    if op.operation.name in ("util.func", "func.func"):
        return not op.regions[0].blocks
    if "initial_value" not in op.attributes:
        return False
    value = op.attributes["initial_value"]
    return not isinstance(value, ir.DenseElementsAttr) and ".parameter.named<" in str(value)
