"""PyTorch sorts a NaN as the greatest value. The imported comparison is false for one, which unsorts the others too."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from korch.pipeline.modules import all_operations

_GREATER_OPERAND = {arith.CmpFPredicate.OGE: 0, arith.CmpFPredicate.OLE: 1}


def rank_nan_highest(module: ir.Module) -> None:
    for op in all_operations(module):
        if op.name == "arith.cmpf" and op.parent.name == "iree_linalg_ext.sort":
            greater = op.operands[_GREATER_OPERAND[op.attributes["predicate"].value]]
            with module.context, op.location, ir.InsertionPoint.after(op):
                either = arith.ori(op.result, arith.cmpf(arith.CmpFPredicate.UNO, greater, greater))
            op.result.replace_all_uses_except(either, either.owner.operation)
