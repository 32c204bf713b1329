"""Taking a model's work out of the wrapper that IREE's ABI has put around it, so that it can be run and checked."""

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from korch.dialects.ops import ops_named
from korch.pipeline.frontends.lowering import update_signature

_BODY = "korch_body"
_IMPORT = "hal.tensor.import"


def outline(module: ir.Module) -> None:
    """If a function takes buffers, move all but its `hal` ops to a first function on tensors, which it then calls.

    Work that is entangled with the `hal` ops leaves the module invalid.
    """
    functions = ops_named(module.body, "util.func")
    blocks = (function.regions[0].blocks for function in functions)
    wrapper = next((each[0] for each in blocks if len(each) == 1 and _has_imports(each[0])), None)
    if wrapper is None:
        return
    *ops, terminator = (op.operation for op in wrapper.operations)
    staying = [*(op for op in ops if op.name.startswith("hal.")), terminator]
    moving = [op for op in ops if op not in staying]
    inputs = [op.result for op in staying if op.name == _IMPORT]
    exported = [
        (op, place, value)
        for op in staying
        for place, value in enumerate(op.operands)
        if value in inputs or (isinstance(value, ir.OpResult) and value.owner.operation in moving)
    ]
    if not exported:
        return
    results = [value for _, _, value in exported]

    function = ir.Operation.parse(f"util.func public @{_BODY}() {{ util.return }}").operation
    module.body.append(function)
    function.move_before(functions[0])
    body = function.regions[0].blocks[0]
    with ir.InsertionPoint(body.operations[0]):
        returned = ir.Operation.create("util.return", operands=results)
    body.operations[1].erase()
    for op in moving:
        op.move_before(returned)
    with ir.InsertionPoint(exported[0][0]):
        callee = {"callee": ir.FlatSymbolRefAttr.get(_BODY)}
        call = ir.Operation.create("util.call", [value.type for value in results], inputs, callee)
    for (user, place, _), result in zip(exported, call.results):
        user.operands[place] = result
    for value in inputs:
        value.replace_all_uses_except(body.add_argument(value.type, value.location), call.operation)
    update_signature(function, call.results.types)


def _has_imports(block: ir.Block) -> bool:
    return any(op.operation.name == _IMPORT for op in block.operations)


def inline(module: ir.Operation) -> None:
    """The inverse of `outline`."""
    symbols = ir.SymbolTable(module)
    if _BODY in symbols:
        ir.SymbolTable.set_visibility(symbols[_BODY], "private")
        PassManager.parse("builtin.module(inline{default-pipeline=''}, symbol-dce)").run(module)
