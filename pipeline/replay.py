"""Replay: a module's commands are recorded once, over buffers that stay, and each call only submits them.

IREE records them anew on each call, at microseconds a dispatch. This rewrites its HAL-level module, in which IREE has
already packed the intermediates by lifetime, to export the functions that `binding` names.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.pipeline import hal
from korch.pipeline.binding import APPEND, BEGIN, BIND, END, LOADED, RUN, can_bind, name_for
from korch.pipeline.compiler import iree_compile
from korch.pipeline.frontends.model import TensorSpec
from korch.pipeline.signature import REFLECTION_KEY, VARIANT_KEY, Signature, entry_function
from korch.pipeline.spool import Spool

REPLAY_FORMAT = 2  # A part of the cache's key for a replayed module.
# With a table of bindings, the CUDA driver would walk the commands on the host at each submission.
_TO_HAL = ("--compile-to=hal", "--iree-hal-indirect-command-buffers=false")
_RESOURCES = b"{-#\n"
_COMMANDS, _VIEW = "!hal.command_buffer", "!hal.buffer_view"
_CREATE, _ALLOCA = "hal.command_buffer.create", "hal.device.queue.alloca"
_BARRIER = "hal.command_buffer.execution_barrier"
_SUBMITTING = (
    "hal.command_buffer.finalize",
    "hal.device.queue.execute",
    "hal.device.queue.dealloca",
    "hal.fence.",
    "util.status.check_ok",
    _CREATE,
    _ALLOCA,
)
# What does the same at every call, whatever the buffers hold.
_RECORDABLE = (
    *_SUBMITTING,
    "arith.",
    "hal.buffer.assert",
    "hal.buffer.length",
    "hal.buffer.subspan",
    "hal.buffer_usage",
    "hal.buffer_view.",
    "hal.command_buffer.",
    "hal.device.allocator",
    "hal.element_type",
    "hal.encoding_type",
    "hal.executable.lookup.",
    "hal.memory_type",
    "util.null",
    "util.optimization_barrier",
    "util.return",
)
_CONSTANTS = """
%any = arith.constant -1 : i64
%forever = arith.constant -1 : i32
%zero = arith.constant 0 : index
%none = util.null : !hal.fence
%memory = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
%usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
%dense = hal.encoding_type<dense_row_major> : i32
"""


def compile_replayed(source: str | bytes | Path, flags: Sequence[str], output: Path | None = None) -> bytes:
    """Raises `Unsupported` unless a call is always the same commands. Only a described entry function is replaced."""
    # Text, because bytecode loses the weights that IREE has packed into a `util.composite`.
    plain, rewritten = Spool(), Spool()
    iree_compile(source, [*flags, *_TO_HAL], output=plain.path)
    with plain.path.open("rb") as text, rewritten.writing() as file, ir.Context(), ir.Location.unknown():
        # The weights follow the ops, which only name them. They are passed on unread.
        module = ir.Module.parse(b"".join(takewhile(_RESOURCES.__ne__, text)))
        add_replay(module.operation)
        # With locations, or the code would hold this file's name, which differs from run to run.
        module.operation.print(file=file, binary=True, enable_debug_info=True)
        if text.peek():
            file.write(_RESOURCES)
            shutil.copyfileobj(text, file)
    return iree_compile(rewritten.path, [*flags, "--compile-from=hal"], output=output)


def add_replay(module: ir.Operation) -> None:
    """Where the entry function only picks a plan by its inputs' shapes, each plan's function is replayed."""
    ops = [op.operation for op in module.regions[0].blocks[0].operations]
    variants = [
        op for op in ops if "iree.reflection" in op.attributes and VARIANT_KEY in op.attributes["iree.reflection"]
    ]
    functions = variants or [entry_function(module)]
    device = _only_recording(functions[0]).operands[0].owner.attributes["global"]
    prelude = f"{_CONSTANTS}%device = util.global.load immutable {device} : !hal.device"
    # The parser verifies, so it has to be told of the module's symbols.
    known, texts = [f"util.global private {device} : !hal.device"], [_recording_functions(prelude)]
    for number, function in enumerate(functions):
        _only_recording(function)
        append = name_for(APPEND, number)
        known.append(f"util.func private @{append}{_add_append(function, append).attributes['function_type']}")
        reflection = function.attributes["iree.reflection"]
        if (key := VARIANT_KEY if variants else REFLECTION_KEY) in reflection:
            signature = Signature.from_json(reflection[key].value)
            if not can_bind(signature):
                raise Unsupported("it has a dynamic shape or an empty tensor")
            texts += _bind_function(prelude, signature, number)
            texts += _loaded_binding(signature, number)
            texts += _entry_function(prelude, signature, number, function.attributes["sym_name"], reflection)
            function.erase()

    parsed = ir.Module.parse("\n".join([*known, *texts]))
    for op in [each.operation for each in parsed.body.operations][len(known) :]:
        module.regions[0].blocks[0].append(op)


def _ops(function: ir.Operation) -> list[ir.Operation]:
    return [op.operation for block in function.regions[0].blocks for op in block.operations]


def _only_recording(entry: ir.Operation) -> ir.Operation:
    for op in _ops(entry):
        is_constant = op.name == "util.global.load" and "is_immutable" in op.attributes
        if not is_constant and not op.name.startswith(_RECORDABLE):
            raise Unsupported(f"a call does more than submit commands: it has '{op.name}'")
    recordings = [op for op in _ops(entry) if op.name == _CREATE]
    if len(recordings) != 1:
        raise Unsupported(f"a call has {len(recordings)} command buffers, not one")
    return recordings[0]


def _add_append(entry: ir.Operation, symbol: str) -> ir.Operation:
    """A copy of the entry function that records into its last argument, allocates for good, and submits nothing."""
    function = entry.clone(ip=ir.InsertionPoint(entry.parent.regions[0].blocks[0])).operation
    block, old_type = function.regions[0].blocks[0], function.attributes["function_type"].value
    commands = block.add_argument(ir.Type.parse(_COMMANDS), ir.Location.unknown())
    for name in ("iree.abi.stub", "iree.reflection", "arg_attrs"):
        if name in function.attributes:
            del function.attributes[name]
    function.attributes["sym_name"] = ir.StringAttr.get(symbol)
    new_type = ir.FunctionType.get([*old_type.inputs, commands.type], old_type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(new_type)

    for op in reversed(_ops(function)):
        if op.name == _CREATE:
            op.result.replace_all_uses_with(commands)
        elif op.name == _ALLOCA:
            device, affinity, *_, memory, usage, size = op.operands
            with ir.InsertionPoint(op):
                allocator = ir.Operation.create("hal.device.allocator", [ir.Type.parse("!hal.allocator")], [device])
                operands = [allocator.result, affinity, memory, usage, size]
                kept = ir.Operation.create("hal.allocator.allocate", [op.result.type], operands)
            op.result.replace_all_uses_with(kept.result)
        if op.name.startswith(_SUBMITTING):
            op.erase()
    _chain(function)
    return function


def _chain(function: ir.Operation) -> None:
    """One barrier after each command. CUDA launches a straight graph fastest, and IREE refuses 33 nodes abreast."""
    recorded = [op for op in _ops(function) if op.name.startswith("hal.command_buffer.")]
    barriers = [op for op in recorded if op.name == _BARRIER]
    for op in recorded:
        if op.name != _BARRIER:
            barriers[-1].clone(ip=ir.InsertionPoint.after(op))
    for op in barriers:
        op.erase()


def _recording_functions(prelude: str) -> str:
    return f"""
util.func public @{BEGIN}() -> {_COMMANDS} {{ {prelude}
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Transfer|Dispatch")
      affinity(%any) : {_COMMANDS}
  util.return %commands : {_COMMANDS}
}}
util.func public @{END}(%commands: {_COMMANDS}) {{
  hal.command_buffer.finalize<%commands : {_COMMANDS}>
  util.return
}}
util.func public @{RUN}(%commands: {_COMMANDS}) {{ {prelude}
  {_queued("execute", "none", "done", "commands(%commands)")}
  {_awaited("done")}
  util.return
}}"""


def _queued(op: str, wait: str, signal: str, operands: str, result: str = "") -> str:
    return f"""%{signal} = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  {result} hal.device.queue.{op}<%device : !hal.device> affinity(%any) wait(%{wait}) signal(%{signal})
      {operands} flags("None")"""


def _awaited(fence: str) -> str:
    return f"""%{fence}_status = hal.fence.await until([%{fence}]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %{fence}_status, "the recorded commands failed\""""


def _described(name: str, spec: TensorSpec) -> tuple[str, str]:
    """Constants for a tensor, among them `%<name>_bytes`, and the operands that describe a view of it."""
    sizes = [f"%{name}_{axis} = arith.constant {size} : index" for axis, size in enumerate(spec.shape)]
    constants = [
        f"%{name}_bytes = arith.constant {math.prod(spec.shape) * spec.dtype.itemsize} : index",
        f"%{name}_type = arith.constant {hal.element_type(spec.dtype)} : i32",
    ]
    shape = ", ".join(f"%{name}_{axis}" for axis in range(len(spec.shape)))
    return "\n".join([*sizes, *constants]), f"shape([{shape}]) type(%{name}_type) encoding(%dense)"


def _view(name: str, layout: str) -> str:
    whole = f"(%{name}_buffer : !hal.buffer)[%zero, %{name}_bytes]"
    return f"%{name} = hal.buffer_view.create buffer{whole} {layout} : {_VIEW}"


def _named(signature: Signature) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    inputs = {f"in{number}": spec for number, spec in enumerate(signature.inputs)}
    return inputs, {f"out{number}": spec for number, spec in enumerate(signature.outputs)}


def _values(names: Sequence[str]) -> str:
    return ", ".join(f"%{name}" for name in names)


def _types(names: Sequence[str]) -> str:
    return ", ".join(_COMMANDS if name == "commands" else _VIEW for name in names)


def _bind_function(prelude: str, signature: Signature, number: int) -> Iterator[str]:
    inputs, outputs = _named(signature)
    arguments, results = [*inputs, "commands"], ["commands", *inputs, *outputs]
    yield f"util.func public @{name_for(BIND, number)}() -> ({_types(results)}) {{ {prelude}"
    yield "%allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator"
    for name, spec in inputs.items():
        constants, layout = _described(name, spec)
        yield constants
        yield f"%{name}_buffer = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%memory)"
        yield f"usage(%usage) : !hal.buffer{{%{name}_bytes}}"
        yield _view(name, layout)
    yield f"%commands = util.call @{BEGIN}() : () -> {_COMMANDS}"
    yield f"{_values([*outputs])} = util.call @{name_for(APPEND, number)}({_values(arguments)})"
    yield f": ({_types(arguments)}) -> ({_types([*outputs])})"
    yield f"util.call @{END}(%commands) : ({_COMMANDS}) -> ()"
    yield f"util.return {_values(results)} : {_types(results)} }}"


def _loaded_binding(signature: Signature, number: int) -> Iterator[str]:
    inputs, outputs = _named(signature)
    kept, loaded = ["commands", *inputs, *outputs], name_for(LOADED, number)
    places = {name: f"@{loaded}_{name} : {_types([name])}" for name in kept}
    yield from (f"util.global private {place}" for place in places.values())
    yield f"util.initializer {{ {_values(kept)} = util.call @{name_for(BIND, number)}() : () -> ({_types(kept)})"
    yield from (f"util.global.store %{name}, {place}" for name, place in places.items())
    yield "util.return }"
    yield f"util.func public @{loaded}() -> ({_types(kept)}) {{"
    yield from (f"%{name} = util.global.load {place}" for name, place in places.items())
    yield f"util.return {_values(kept)} : {_types(kept)} }}"


def _entry_function(
    prelude: str, signature: Signature, number: int, symbol: ir.Attribute, reflection: ir.Attribute
) -> Iterator[str]:
    """Inputs are copied into the binding that was made at load, and outputs from it to new buffers."""
    inputs, outputs = _named(signature)
    arguments = ", ".join(f"%{name}: {_VIEW}" for name in inputs)
    yield f"util.func public @{symbol}({arguments}) -> ({_types([*outputs])})"
    yield f"attributes {{iree.abi.stub, iree.reflection = {reflection}}} {{ {prelude}"
    yield "%pool = arith.constant 0 : i64"
    kept = ["commands", *(f"{name}_view" for name in inputs | outputs)]
    yield f"{_values(kept)} = util.call @{name_for(LOADED, number)}() : () -> ({_types(kept)})"
    for name, spec in (inputs | outputs).items():
        constants, layout = _described(name, spec)
        yield constants
        yield f"%{name}_kept = hal.buffer_view.buffer<%{name}_view : {_VIEW}> : !hal.buffer"
        if name in inputs:
            yield f'hal.buffer_view.assert<%{name} : {_VIEW}> message("input{name[2:]}") {layout}'
            yield f"%{name}_buffer = hal.buffer_view.buffer<%{name} : {_VIEW}> : !hal.buffer"

    fences = ["none"]

    def then(op: str, operands: str) -> str:
        fences.append(f"fence{len(fences)}")
        return _queued(op, fences[-2], fences[-1], operands)

    def copy(name: str, source: str, target: str) -> str:
        ends = f"source(%{name}_{source} : !hal.buffer)[%zero] target(%{name}_{target} : !hal.buffer)[%zero]"
        return then("copy", f"{ends} length(%{name}_bytes)")

    yield from (copy(name, "buffer", "kept") for name in inputs)
    yield then("execute", "commands(%commands)")
    for name in outputs:  # While the device works. An allocation blocks until its fence, so it is given none.
        yield _queued("alloca", "none", f"{name}_made", "pool(%pool) type(%memory) usage(%usage)", f"%{name}_buffer =")
        yield f": !hal.buffer{{%{name}_bytes}}"
        yield _awaited(f"{name}_made")
    yield from (copy(name, "kept", "buffer") for name in outputs)
    yield _awaited(fences[-1])
    yield from (_view(name, _described(name, spec)[1]) for name, spec in outputs.items())
    yield f"util.return {_values([*outputs])} : {_types([*outputs])} }}"
