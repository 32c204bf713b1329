"""Keeping IREE from updating a caller's array in place, as it does where a scatter or an insertion is its last use."""

from iree.compiler import ir

from korch.pipeline.signature import entry_function

_RETURNS = ("func.return", "util.return")
_VIEWS = ("flow.tensor.reshape", "flow.tensor.bitcast")


def keep_inputs(module: ir.Operation) -> None:
    """A later use makes IREE copy an input before it writes to it. Where it does not write, the use costs nothing."""
    blocks = list(entry_function(module).regions[0].blocks)
    exposed = [each for each in blocks[0].arguments if isinstance(each.type, ir.ShapedType) and _may_change(each)]
    for block in blocks if exposed else ():
        *_, terminator = block.operations
        if terminator.name in _RETURNS:
            with module.context, terminator.location, ir.InsertionPoint(terminator):
                ir.Operation.create("util.optimization_barrier", [each.type for each in exposed], exposed)


def _may_change(value: ir.Value) -> bool:
    """Our own kernels only read their operands."""
    users = [use.owner.operation for use in value.uses]
    return any(
        _may_change(user.result) if user.name in _VIEWS else user.name not in ("flow.dispatch", *_RETURNS)
        for user in users
    )
