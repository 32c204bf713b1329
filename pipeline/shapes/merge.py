"""Joining one module for each shape into one, whose entry function picks by the sizes of its inputs."""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from korch.dialects.errors import KorchError
from korch.pipeline.compiler import bytecode
from korch.pipeline.frontends.arrays import format_shape, format_shapes
from korch.pipeline.frontends.lowering import new_context
from korch.pipeline.frontends.model import DYNAMIC, Model, TensorSpec
from korch.pipeline.signature import REFLECTION_KEY, VARIANT_KEY, Sizes, entry_function
from korch.pipeline.weights import WEIGHT_PREFIX

_VIEW = "!hal.buffer_view"


def input_sizes(model: Model) -> Sizes:
    return tuple(spec.shape for spec in model.inputs)


def common_specs(lists: Sequence[Sequence[TensorSpec]]) -> list[TensorSpec]:
    """One spec for each input or output of all the variants, which is DYNAMIC where they differ."""
    common = []
    for specs in zip(*lists):
        if len({len(spec.shape) for spec in specs}) > 1:
            shapes = " and ".join(format_shape(spec.shape) for spec in specs)
            raise KorchError(f"{specs[0].name!r} would be {shapes}: the shapes in one module need equal ranks")
        axes = zip(*(spec.shape for spec in specs))
        common.append(replace(specs[0], shape=tuple(sizes[0] if len(set(sizes)) == 1 else DYNAMIC for sizes in axes)))
    return common


def check_stateless(module: ir.Operation) -> None:
    if any("is_mutable" in op.attributes for op in module.regions[0].blocks[0].operations):
        raise KorchError("a module with mutable globals can have only one shape: each plan would keep its own state")


def merge(sources: Sequence[ir.Operation], models: Sequence[Model]) -> ir.Operation:
    """The weights of `sources` are parameters, so copying them to one context is cheap."""
    with new_context(), ir.Location.unknown():
        merged = ir.Operation.create("builtin.module", regions=1)
        end = ir.InsertionPoint(merged.regions[0].blocks.append())
        name = entry_function(sources[0]).attributes["sym_name"]
        present: set[str] = set()
        callees = []
        for number, source in enumerate(sources):
            part = ir.Module.parse(bytecode(source))
            callees.append(_rename(part.operation, f"__shape{number}_"))
            for op in part.body.operations:
                symbol = op.attributes["sym_name"].value if "sym_name" in op.attributes else None
                if symbol not in present:
                    op.operation.clone(end)
                present.update([symbol] if symbol else [])
        declarations = [f"util.func private @{callee}{_function_type(models[0])}" for callee in callees]
        parsed = ir.Module.parse("\n".join([_entry_text(str(name), callees, models), *declarations]))
        parsed.body.operations[0].operation.clone(ir.InsertionPoint.at_block_begin(end.block))
        return merged.operation


def _rename(part: ir.Operation, prefix: str) -> str:
    """Give a module's symbols names of their own, and give the name of its entry, which now takes buffer views.

    Kernels and weights are named by their contents, so the plans share those that keep their names. The entry
    stays public, as a scratch buffer requires. IREE's tools pass over functions whose names start with "__".
    """
    symbols = [op for op in part.regions[0].blocks[0].operations if "sym_name" in op.attributes]
    entry = entry_function(part)
    for op in symbols:
        old = op.attributes["sym_name"].value
        is_kernel = old.startswith("korch_") and "executable" in op.operation.name
        if not is_kernel and not old.startswith(WEIGHT_PREFIX):
            ir.SymbolTable.replace_all_symbol_uses(old, prefix + old, part)
            ir.SymbolTable.set_symbol_name(op, prefix + old)
        if op.operation != entry:
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    name = entry.attributes["sym_name"].value
    PassManager.parse("builtin.module(iree-abi-wrap-entry-points)").run(part)
    wrapper = ir.SymbolTable(part)[name]
    wrapper.attributes["inlining_policy"] = ir.Attribute.parse("#util.inline.never")
    signature = wrapper.attributes["iree.reflection"][REFLECTION_KEY]
    wrapper.attributes["iree.reflection"] = ir.DictAttr.get({VARIANT_KEY: signature})
    return str(ir.StringAttr.get(name))


def _function_type(model: Model) -> str:
    return f"({', '.join([_VIEW] * len(model.inputs))}) -> ({', '.join([_VIEW] * len(model.outputs))})"


def _entry_text(name: str, callees: Sequence[str], models: Sequence[Model]) -> str:
    """A chain of tests. Each callee checks all sizes again, and the ranks and types too."""
    inputs, count = common_specs([model.inputs for model in models]), len(models[0].outputs)
    open_axes = [(i, axis) for i, spec in enumerate(inputs) for axis, size in enumerate(spec.shape) if size == DYNAMIC]
    arguments = [f"%input{i}" for i in range(len(inputs))]
    result_types = ", ".join([_VIEW] * count)
    typed = ", ".join(f"{each}: {_VIEW}" for each in arguments)
    lines = [f"util.func public @{name}({typed}) -> ({result_types}) attributes {{iree.abi.stub}} {{"]
    lines += [f"%size{i}_{axis} = hal.buffer_view.dim<%input{i} : {_VIEW}>[{axis}] : index" for i, axis in open_axes]
    for number, (callee, model) in enumerate(zip(callees, models)):
        fits = f"%fits{number}"
        lines.append(f"{fits} = arith.constant true")
        for i, axis in open_axes:
            tag = f"{number}_{i}_{axis}"
            lines.append(f"%wanted{tag} = arith.constant {model.inputs[i].shape[axis]} : index")
            lines.append(f"%equal{tag} = arith.cmpi eq, %size{i}_{axis}, %wanted{tag} : index")
            lines.append(f"%fits{tag} = arith.andi {fits}, %equal{tag} : i1")
            fits = f"%fits{tag}"
        results = ", ".join(f"%result{number}_{each}" for each in range(count))
        lines += [
            f"cf.cond_br {fits}, ^run{number}, ^after{number}",
            f"^run{number}:",
            f"{results} = util.call @{callee}({', '.join(arguments)}) : {_function_type(model)}",
            f"util.return {results} : {result_types}",
            f"^after{number}:",
        ]
    known = "; ".join(format_shapes(inputs, input_sizes(model)) for model in models)
    message = ir.StringAttr.get(f"the module has no plan for these shapes. It takes: {known}")
    lines += [
        "%invalid_argument = arith.constant 3 : i32",
        f"util.status.check_ok %invalid_argument, {message}",
        f"%none = util.null : {_VIEW}",
        f"util.return {', '.join(['%none'] * count)} : {result_types}",
        "}",
    ]
    return "\n".join(lines)
