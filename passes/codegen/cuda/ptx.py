"""Compiling generated Triton source to PTX, which takes no GPU, and wrapping that as an executable for IREE."""

import hashlib
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir as triton_ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.language.extra import libdevice
from triton.runtime import JITFunction

from korch.dialects.errors import Unsupported
from korch.passes.codegen.cuda.emitter import ENTRY
from korch.passes.codegen.cuda.hardware import VECTOR_BYTES, WARP_THREADS
from korch.passes.codegen.cuda.operations import memory_type

_DESCRIPTOR_BYTES = 128
_SCRATCH_EACH = 2 * _DESCRIPTOR_BYTES  # A program has one for each operand.
_POINTEES = {"f16": "fp16", "f32": "fp32", "f64": "fp64"}
# Line tables name this machine's files, and would make the same kernel differ from one machine to the next.
_DEBUG_TEXT = re.compile(r"^\s*\.(loc|file)\s.*\n|^\s*\.section\s+\.debug_\w+\s*\{[^}]*\}|[ \t]*//.*", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    ptx: str
    threads: int
    shared_bytes: int


def define(source: str, jit: Callable[..., Any] = JITFunction, library: Any = libdevice) -> Any:
    """The entry point of generated source. Triton reads a function's text back through `linecache`."""
    name = f"<korch {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names = {"__name__": "korch_generated", "tl": tl, "libdevice": library, "jit": jit}
    exec(compile(source, name, "exec"), names)
    return names[ENTRY]


@lru_cache(maxsize=512)
def compile_ptx(
    source: str, dtypes: tuple[str, ...], capability: int, warps: int, stages: int, has_scratch: bool = False
) -> Compiled:
    """Runs Triton's stages by hand, since `triton.compile` goes on to a cubin and writes to a cache on disk."""
    function = define(source)
    pointees = [_POINTEES.get(dtype, memory_type(dtype)) for dtype in dtypes]
    signature = {name: f"*{pointee}" for name, pointee in zip(function.arg_names, pointees)}
    aligned = {(position,): [["tt.divisibility", VECTOR_BYTES]] for position in range(len(dtypes))}
    program = ASTSource(function, signature, attrs=aligned)

    target = GPUTarget("cuda", capability, WARP_THREADS)
    backend = make_backend(target)
    # With no contraction of `a * b + c`, work that two kernels both do gives the same bits in each.
    exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
    options = backend.parse_options({"num_warps": warps, "num_stages": stages, **exact})
    steps: dict[str, Callable[..., Any]] = {}
    backend.add_stages(steps, options, program.language)
    context = triton_ir.context()
    triton_ir.load_dialects(context)
    backend.load_dialects(context)
    code = program.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    metadata: dict[str, Any] = {}
    for step in ("ttir", "ttgir", "llir", "ptx"):
        code = steps[step](code, metadata)

    # Triton appends two pointers: to scratch memory for descriptors, and to a profiler's.
    if metadata["global_scratch_size"] > _SCRATCH_EACH * has_scratch:
        raise Unsupported("it needs too many descriptors")
    code = _aligning(_DEBUG_TEXT.sub("", code), len(dtypes))
    for unused in range(len(dtypes) + has_scratch, len(dtypes) + 2):
        code = re.sub(rf",\s*\.param [^,)]*{ENTRY}_param_{unused}\b", "", code)
        assert f"_param_{unused}]" not in code
    return Compiled(code, warps * WARP_THREADS, metadata["shared"])


def scratch_bytes(programs: int) -> int:
    return programs * _SCRATCH_EACH + _DESCRIPTOR_BYTES


def _aligning(code: str, parameter: int) -> str:
    """A descriptor must lie at a multiple of its size, and IREE promises less. So the pointer is rounded up."""
    rounding = rf"\g<0>\n\tadd.s64 \1, \1, {_DESCRIPTOR_BYTES - 1};\n\tand.b64 \1, \1, -{_DESCRIPTOR_BYTES};"
    return re.sub(rf"ld\.param\.\w+\s+(%\w+), \[{ENTRY}_param_{parameter}\];", rounding, code)


def executable_text(compiled: Compiled, symbol: str, programs: int, inputs: int, outputs: int) -> str:
    code = compiled.ptx.replace(ENTRY, symbol).encode()
    data = f'dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
    objects = f'[#hal.executable.object<{{path = "{symbol}.ptx", data = {data}}}>]'
    bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * inputs
    bindings += ["#hal.pipeline.binding<storage_buffer>"] * outputs
    return f"""
hal.executable.source private @{symbol} <objects = <{{#hal.executable.target<"cuda", "cuda-nvptx-fb"> = {objects}}}>> {{
  hal.executable.export public @{symbol} ordinal(0) layout(#hal.pipeline.layout<bindings = [{", ".join(bindings)}]>)
      count(%device: !hal.device) -> (index, index, index) {{
    %programs = arith.constant {programs} : index
    %one = arith.constant 1 : index
    hal.return %programs, %one, %one : index, index, index
  }} <workgroup_size = [{compiled.threads} : index, 1 : index, 1 : index],
     workgroup_local_memory = {compiled.shared_bytes}>
}}"""
