"""Scalar ops as Triton source. Triton's own spellings are loose, so each is pinned here to its MLIR meaning."""

import math
from collections.abc import Sequence

from korch.dialects.expr import Expr
from korch.dialects.tensor import INDEX, NUMPY_TYPES, is_float
from korch.passes.codegen.cuda.quick_math import QUICK

TYPES = {
    "i1": "tl.int1",
    "i8": "tl.int8",
    "i16": "tl.int16",
    "i32": "tl.int32",
    "i64": "tl.int64",
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
    "f32": "tl.float32",
    "f64": "tl.float64",
    INDEX: "tl.int64",
}

# In a template, `x`, `y` and `z` are the operands, `ux` and `uy` are their bits as unsigned numbers,
# `sx` is `x` with a true i1 as -1, and `type` is the result's.
_LIBDEVICE = ["exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc", "tanh", "sin", "cos", "tan", "atan"]
TRITON_OPS: dict[str, str] = {
    "addf": "{x} + {y}",
    "subf": "{x} - {y}",
    "mulf": "{x} * {y}",
    "fma": "tl.fma({x}, {y}, {z})",
    "divf": "tl.div_rn({x}, {y})",
    "negf": "{x} * -1.0",  # Triton's `-x` is `0 - x`, which loses the sign of zero.
    "sqrt": "tl.sqrt_rn({x})",
    "rsqrt": "tl.div_rn(1.0, tl.sqrt_rn({x}))",
    "maximumf": "tl.maximum({x}, {y}, tl.PropagateNan.ALL)",
    "minimumf": "tl.minimum({x}, {y}, tl.PropagateNan.ALL)",
    "maxnumf": "tl.maximum({x}, {y})",
    "minnumf": "tl.minimum({x}, {y})",
    "absf": "tl.abs({x})",
    **{name: f"libdevice.{name}({{x}})" for name in [*_LIBDEVICE, "floor", "ceil", "trunc", "round"]},
    "roundeven": "libdevice.rint({x})",
    "copysign": "libdevice.copysign({x}, {y})",
    "remf": "libdevice.fmod({x}, {y})",
    "powf": "libdevice.pow({x}, {y})",
    "addi": "{x} + {y}",
    "subi": "{x} - {y}",
    "muli": "{x} * {y}",
    "andi": "{x} & {y}",
    "ori": "{x} | {y}",
    "xori": "{x} ^ {y}",
    "absi": "tl.abs({x})",
    "maxsi": "tl.maximum({x}, {y})",
    "minsi": "tl.minimum({x}, {y})",
    "maxui": "tl.maximum({ux}, {uy}).to({type})",
    "minui": "tl.minimum({ux}, {uy}).to({type})",
    "shli": "{x} << {y}",
    "shrsi": "{x} >> {y}",
    "shrui": "({ux} >> {uy}).to({type})",
    "divsi": "{x} // {y}",
    "remsi": "{x} % {y}",
    "floordivsi": "{x} // {y} - (({x} % {y} != 0) & (({x} < 0) != ({y} < 0))).to({type})",
    "divui": "({ux} // {uy}).to({type})",
    "remui": "({ux} % {uy}).to({type})",
    "select": "tl.where({x}, {y}, {z})",
    **dict.fromkeys(("extf", "truncf", "fptosi", "trunci"), "{x}.to({type})"),
    **dict.fromkeys(("sitofp", "extsi", "index_cast"), "{sx}.to({type})"),
    **dict.fromkeys(("uitofp", "extui"), "{ux}.to({type})"),
    "bitcast": "{x}.to({type}, bitcast=True)",
    "fptoui": "{x}.to(tl.uint64).to({type})",
}
_FOR_RESULT_TYPE = {
    ("divf", "f64"): "{x} / {y}",
    ("sqrt", "f64"): "tl.sqrt({x})",
    ("rsqrt", "f64"): "1.0 / tl.sqrt({x})",
    **dict.fromkeys([("trunci", "i1"), ("index_cast", "i1")], "({x} & 1) != 0"),
}

# Triton's own takes three more instructions, for results that are subnormal.
_EXP2 = 'tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [{}], tl.float32, True, 1)'
_QUICK_OPS = {
    "divf": "{x} / {y}",
    "sqrt": "tl.sqrt({x})",
    "rsqrt": "tl.rsqrt({x})",
    "exp2": _EXP2.format("{x}"),
    "exp": _EXP2.format(f"{{x}} * {math.log2(math.e)}"),
}

_SIGNS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_ORDERED = {name: f"{{x}} {sign} {{y}}" for name, sign in _SIGNS.items()}
_ORDERED |= {"eq": "{x} == {y}", "ne": "({x} < {y}) | ({x} > {y})"}
_UNORDERED = "({x} != {x}) | ({y} != {y})"
TRITON_PREDICATES: dict[str, dict[str, str]] = {
    "cmpf": {
        "false": "({x} < {y}) & ({x} > {y})",
        **{f"o{name}": test for name, test in _ORDERED.items()},
        "ord": "({x} == {x}) & ({y} == {y})",
        **{f"u{name}": f"({test}) | {_UNORDERED}" for name, test in _ORDERED.items()},
        "uno": _UNORDERED,
        "true": "({x} == {y}) | ({x} != {y})",
    },
    "cmpi": {
        "eq": "{x} == {y}",
        "ne": "{x} != {y}",
        **{f"s{name}": f"{{x}} {sign} {{y}}" for name, sign in _SIGNS.items()},
        **{f"u{name}": f"{{ux}} {sign} {{uy}}" for name, sign in _SIGNS.items()},
    },
}


def op_source(op: str, operands: Sequence[str], operand_type: str, result_type: str, variant: str = "") -> str:
    """The `variant` is a comparison's predicate, or `QUICK`."""
    if op in TRITON_PREDICATES:
        template = TRITON_PREDICATES[op][variant]
    elif variant == QUICK:
        template = _QUICK_OPS[op]
    else:
        template = _FOR_RESULT_TYPE.get((op, result_type), TRITON_OPS[op])
    names = dict(zip("xyz", operands))
    is_flag = operand_type == "i1"
    unsigned = f"tl.uint{8 * NUMPY_TYPES[operand_type].itemsize}"
    names |= {f"u{letter}": f"{name}.to({unsigned})" for letter, name in names.items()}
    names["sx"] = f"(-{operands[0]}.to(tl.int8))" if is_flag else operands[0]
    return template.format(type=TYPES[result_type], **names)


def constant_source(constant: Expr) -> str:
    value, dtype = constant.data, constant.dtype
    if not is_float(dtype):
        return f"tl.full([], {int(value)}, {TYPES[dtype]})"
    wide = "tl.float64" if dtype == "f64" else "tl.float32"
    if value == 0 and math.copysign(1, value) < 0:  # `tl.full` makes every zero positive.
        source = f"(tl.full([], 0, {wide}) * -1.0)"
    else:
        source = f"tl.full([], {value!r}, {wide})" if math.isfinite(value) else f'tl.full([], float("{value}"), {wide})'
    return source if wide == TYPES[dtype] else f"{source}.to({TYPES[dtype]})"


def memory_type(dtype: str) -> str:
    """An i1 takes a byte."""
    return {"i1": "i8", INDEX: "i64"}.get(dtype, dtype)
