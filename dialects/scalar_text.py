"""Expressions as `arith` and `math` ops, in text. Both the writer and the CPU's generator print with this."""

from collections.abc import Callable, Sequence

import numpy as np

from korch.dialects.expr import Expr, as_index
from korch.dialects.scalar_ops import CASTS, PREDICATES, SCALAR_OPS
from korch.dialects.tensor import NUMPY_TYPES, is_float

_INDEX_OPS = {"floordiv": "divui", "mod": "remui", "min": "minsi", "max": "maxsi"}


def literal(constant: Expr) -> str:
    if constant.dtype == "i1":
        return str(constant.data).lower()
    if not is_float(constant.dtype):
        return str(constant.data)
    if np.isfinite(constant.data):
        return np.format_float_scientific(constant.data, unique=True, trim="0")
    value = np.asarray(constant.data, NUMPY_TYPES[constant.dtype])
    return f"0x{value.view(f'u{value.itemsize}').item():X}"


def print_op(
    expr: Expr,
    args: Sequence[str],
    emit: Callable[[str], str],
    name: Callable[[Expr], str],
    typed: Callable[[str], str],
) -> str:
    """Print one node whose operands are called `args`, and give the name of its value.

    `emit` adds an op and names its result, `name` gives a constant, and `typed` may make a type a vector.
    """
    result, index = typed(expr.dtype), typed("index")
    if expr.op == "const":
        if result != expr.dtype:
            return emit(f"arith.constant dense<{literal(expr)}> : {result}")
        return emit(f"arith.constant {literal(expr)}" + f" : {result}" * (result != "i1"))
    if expr.op == "sum":
        terms = [
            arg if factor == 1 else emit(f"arith.muli {arg}, {name(as_index(factor))} : {index}")
            for arg, factor in zip(args, expr.data[1])
        ]
        total, *rest = [*terms, name(as_index(expr.data[0]))] if expr.data[0] else terms
        for term in rest:
            total = emit(f"arith.addi {total}, {term} : {index}")
        return total
    if expr.op in _INDEX_OPS:
        right = args[1] if len(args) > 1 else name(as_index(expr.data))
        return emit(f"arith.{_INDEX_OPS[expr.op]} {args[0]}, {right} : {index}")
    if expr.op == "within":
        (start, stop), tested = expr.data, expr.args[0]
        bounds = [("sge", start)] * (start > tested.low) + [("slt", stop)] * (stop <= tested.high)
        tests = [emit(f"arith.cmpi {test}, {args[0]}, {name(as_index(bound))} : {index}") for test, bound in bounds]
        return tests[0] if len(tests) == 1 else emit(f"arith.andi {', '.join(tests)} : {result}")
    operands, operand_type = ", ".join(args), typed(expr.args[0].dtype)
    if expr.op in PREDICATES:
        return emit(f"arith.{expr.op} {expr.data}, {operands} : {operand_type}")
    if expr.op in CASTS:
        return emit(f"arith.{expr.op} {operands} : {operand_type} to {result}")
    if expr.op == "select" and operand_type != "i1":
        return emit(f"arith.select {operands} : {operand_type}, {result}")
    return emit(f"{SCALAR_OPS[expr.op].dialect}.{expr.op} {operands} : {result}")
