"""Reading the scalar ops inside a `linalg` op as an expression."""

from collections.abc import Callable, Mapping, Sequence

from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.dialects.expr import UNBOUNDED, Expr, as_index, maximum, minimum
from korch.dialects.formulas import FORMULAS
from korch.dialects.scalar import apply, const, convert, within
from korch.dialects.scalar_ops import CASTS, PREDICATES, SCALAR_OPS
from korch.dialects.tensor import INDEX, NARROW_FLOATS, NUMPY_TYPES, is_float

Access = Callable[[ir.Value, Sequence[Expr]], Expr]
_MAX_UNROLLED_POWER = 8
_RANGES = {
    "eq": (0, 1),
    "slt": (-UNBOUNDED, 0),
    "sle": (-UNBOUNDED, 1),
    "sgt": (1, UNBOUNDED),
    "sge": (0, UNBOUNDED),
}


def scalar_type(mlir_type: ir.Type) -> str:
    name = str(mlir_type)
    if name not in NUMPY_TYPES:
        raise Unsupported(f"it has elements of type {name}")
    return name


def widen(value: Expr) -> Expr:
    return convert(value, "f32") if value.dtype in NARROW_FLOATS else value


def read_affine(expr: ir.AffineExpr, dims: Sequence[Expr]) -> Expr:
    if isinstance(expr, ir.AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, ir.AffineConstantExpr):
        return as_index(expr.value)
    if isinstance(expr, ir.AffineSymbolExpr):
        raise Unsupported("it has an affine map with symbols")
    left, right = read_affine(expr.lhs, dims), read_affine(expr.rhs, dims)
    if isinstance(expr, ir.AffineAddExpr):
        return left + right
    if isinstance(expr, ir.AffineMulExpr):
        return left * right.data
    if isinstance(expr, ir.AffineModExpr):
        return left % right.data
    return (left + (right.data - 1) * isinstance(expr, ir.AffineCeilDivExpr)) // right.data


class BodyReader:
    """Follows a value back to the block's arguments, so that ops which nothing needs are never looked at."""

    def __init__(self, arguments: Mapping[ir.Value, Callable[[], Expr]], loops: Sequence[Expr], access: Access):
        self._arguments = arguments
        self._loops = loops
        self._access = access
        self._known: dict[ir.Value, Expr] = {}

    def __call__(self, value: ir.Value) -> Expr:
        if value not in self._known:
            self._known[value] = self._arguments[value]() if value in self._arguments else self._read(value)
        return self._known[value]

    def _read(self, value: ir.Value) -> Expr:
        op, dtype = value.owner, scalar_type(value.type)
        if isinstance(op, ir.Block):
            raise Unsupported("it reads a scalar that is known only at run time")
        if op.name == "arith.constant":
            return const(op.attributes["value"].value, dtype)
        if op.name == "linalg.index":
            return self._loops[op.attributes["dim"].value]
        if op.name == "tensor.extract":
            return self._access(op.operands[0], [self(index) for index in list(op.operands)[1:]])
        dialect, _, name = op.name.partition(".")
        is_known = (name in SCALAR_OPS and name != "bitcast") or name in (*PREDICATES, *FORMULAS, "fpowi")
        if op.name != "affine.apply" and not (dialect in ("arith", "math") and is_known):
            raise Unsupported(f"there is no rule for '{op.name}'")
        args = [self(operand) for operand in op.operands]
        if op.name == "affine.apply":
            return read_affine(op.attributes["map"].value.results[0], args)
        predicate = list(PREDICATES[name])[op.attributes["predicate"].value] if name in PREDICATES else None
        if name in ("extf", "truncf"):
            return convert(args[0], dtype)
        if args[-1].dtype == INDEX and name != "index_cast":
            return _on_indices(name, args, predicate)
        if args[-1].dtype == "i1" and name not in (*CASTS, "andi", "ori", "xori", "select"):
            return _on_booleans(name, args, predicate)
        if name == "select":
            return apply(name, *args)
        wide = "f32" if dtype in NARROW_FLOATS else dtype
        result = _arithmetic(name, [widen(arg) for arg in args], wide, predicate)
        return convert(result, dtype, implied=name not in CASTS) if is_float(dtype) else result


def _arithmetic(name: str, args: Sequence[Expr], dtype: str, predicate: str | None) -> Expr:
    if name in FORMULAS:
        return FORMULAS[name](*args)
    if name == "fma":
        return apply("addf", apply("mulf", args[0], args[1]), args[2])
    if name in ("fpowi", "powf"):
        base, exponent = args
        if exponent.op == "const" and exponent.data in range(1, _MAX_UNROLLED_POWER + 1):
            return _power(base, int(exponent.data))
        return apply("powf", base, exponent if name == "powf" else apply("sitofp", exponent, dtype=dtype))
    return apply(name, *args, dtype=dtype, data=predicate)


def _power(base: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return base
    return apply("mulf", _power(base, exponent - exponent // 2), _power(base, exponent // 2))


def _on_booleans(name: str, args: Sequence[Expr], predicate: str | None) -> Expr:
    signed = name.endswith("si") or (predicate or "").startswith("s")
    result = apply(name, *(apply("extsi" if signed else "extui", arg, dtype="i8") for arg in args), data=predicate)
    return result if predicate else apply("trunci", result, dtype="i1")


def _on_indices(name: str, args: Sequence[Expr], predicate: str | None) -> Expr:
    """An op on indices, in the index algebra where that can say it, and else on 64-bit integers."""
    left, right = args[-2:] if len(args) > 1 else (args[0], args[0])
    is_bounded = max(-left.low, left.high, -right.low, right.high) < UNBOUNDED // 4
    divides = is_bounded and right.op == "const" and right.data > 0 and (left.low >= 0 or name == "floordivsi")
    match name:
        case "addi":
            return left + right
        case "subi":
            return left - right
        case "muli" if "const" in (left.op, right.op):
            return left * right.data if right.op == "const" else right * left.data
        case "divui" | "divsi" | "floordivsi" if divides:
            return left // right.data
        case "remui" | "remsi" if divides:
            return left % right.data
        case "minsi":
            return minimum(left, right)
        case "maxsi":
            return maximum(left, right)
        case "cmpi" if predicate in _RANGES and is_bounded:
            return within(left - right, *_RANGES[predicate])
    integers = [apply("index_cast", arg, dtype="i64") if arg.dtype == INDEX else arg for arg in args]
    result = apply(name, *integers, data=predicate)
    return result if predicate else apply("index_cast", result, dtype=INDEX)
