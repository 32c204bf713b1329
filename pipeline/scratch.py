"""Keeping a CPU module's intermediate tensors in memory of its own from call to call."""

import math

from iree.compiler import ir
from iree.compiler.dialects import hal

from korch.dialects.tensor import NUMPY_TYPES
from korch.pipeline.hal import ALIGNMENT
from korch.pipeline.signature import entry_function

# IREE's pool serves allocations up to this size. A larger one is mapped, and faulted in, anew on each call.
POOLED_BYTES = 64 << 20
_MAX_RESERVED_BYTES = 4 << 30
_CONSTANTS = ("arith.constant", "util.global.load")
_SIZED = ("flow.dispatch", "flow.tensor.reshape", "flow.tensor.bitcast")
_GLOBAL = "korch_scratch"
_DECLARATION = """
util.global private @{name} : !hal.buffer
util.initializer {{
  %bytes = tensor.empty() : tensor<{size}xi8>
  %buffer = hal.tensor.export %bytes : tensor<{size}xi8> -> !hal.buffer
  util.global.store %buffer, @{name} : !hal.buffer
  util.return
}}"""


def reserve_scratch(module: ir.Operation, pooled_bytes: int = POOLED_BYTES) -> None:
    """Give a lowered module a buffer for its intermediates, if they may outgrow the pool and their size is known.

    The buffer could hold them all at once. IREE packs them at its start, and the rest is never touched.
    """
    function = entry_function(module)
    *ops, terminator = (op.operation for op in function.regions[0].blocks[0].operations)
    computing = [op for op in ops if op.name not in _CONSTANTS]
    if len(function.regions[0].blocks) > 1 or any(op.name not in _SIZED for op in computing):
        return
    types = [result.type for op in computing for result in op.results]
    if not all(each.has_static_shape and str(each.element_type) in NUMPY_TYPES for each in types):
        return
    size = sum(math.prod(each.shape) * NUMPY_TYPES[str(each.element_type)].itemsize + ALIGNMENT for each in types)
    if not pooled_bytes < size <= _MAX_RESERVED_BYTES:
        return

    with module.context, ir.Location.unknown():
        declaration = ir.Module.parse(_DECLARATION.format(name=_GLOBAL, size=size))
        for op in [each.operation for each in declaration.body.operations]:
            op.move_before(function)
        with ir.InsertionPoint(terminator):
            symbol = {"global": ir.FlatSymbolRefAttr.get(_GLOBAL)}
            buffer = ir.Operation.create("util.global.load", [ir.Type.parse("!hal.buffer")], attributes=symbol).result
            for position, value in enumerate(list(terminator.operands)):
                if value.owner in computing:
                    terminator.operands[position] = hal.TensorTransientsOp(value, [], buffer).result
