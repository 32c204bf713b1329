"""Optimizing a module that another compiler owns, with the checks of `korch optimize` wherever it can be run."""

import json
from pathlib import Path

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.fission import Fission
from korch.pipeline.commands.display import showing_progress
from korch.pipeline.compiler import bytecode
from korch.pipeline.diagnostics import remarks_after_fission
from korch.pipeline.externals import has_externals
from korch.pipeline.files import atomic_write, check_writable
from korch.pipeline.frontends import Model, load_model
from korch.pipeline.frontends.model import DYNAMIC
from korch.pipeline.modules import take_over
from korch.pipeline.plan import Plan
from korch.pipeline.plugin.module_device import device_of
from korch.pipeline.plugin.outline import inline, outline
from korch.pipeline.shipping import optimize_model
from korch.pipeline.tuner import Settings, Tuner, open_tuner
from korch.pipeline.whole_pass import Optimize


def optimize_in_place(module: ir.Operation, options: Optimize) -> None:
    if options.plan:
        check_writable(options.plan)
    device = device_of(module, options.target, options.precision, options.threads)
    estimate = options.estimate or not device.is_present
    notes = [] if device.is_present else [f"there is no {device.target.arch} device here"]
    _remark_on_what_is_left(module, options)
    with showing_progress() as progress:
        settings = Settings(
            options.budget,
            options.solver,
            options.cache,
            estimate,
            progress=progress,
            calls_may_overlap=True,
            without=tuple(options.without.split(",")) if options.without else (),
        )
        with open_tuner(device, settings) as tuner:
            model = _as_model(module) if device.is_present else "it cannot run here"
            if isinstance(model, str):
                plan = tuner.lower(module)
                notes.append(f"the module was not checked as a whole, because {model}")
            else:
                plan = _replace_with_checked(module, model, tuner)
    if plan.get("shipped") == "stock":
        summary = f"no plan beat stock IREE, so the module is unchanged ({plan['korch_note'] or 'ours is slower'})"
    else:
        summary = f"{len(plan['kernels'])} kernels, chosen by {'estimates' if estimate else 'measuring'}"
    options.remark(module.location, "; ".join([f"korch: {summary}", *notes]))
    if options.plan:
        with atomic_write(Path(options.plan)) as file:
            file.write(json.dumps(plan, indent=1).encode())


def _remark_on_what_is_left(module: ir.Operation, options: Optimize) -> None:
    split = module.clone(ip=False).operation
    Fission(merge=False)(split)
    for location, message in remarks_after_fission(split):
        options.remark(location, message)


def _as_model(module: ir.Operation) -> Model | str:
    """The module's first function as a model that can be run on made-up inputs, or why it cannot be."""
    if has_externals(module):
        return "it has external parameters or functions"
    copy = ir.Module.create()
    take_over(copy.operation, module.clone(ip=False).operation)
    try:
        outline(copy)
        copy.operation.verify()
        model = load_model(copy)
    except (ir.MLIRError, KorchError):
        return "it has no plain function of tensors"
    return "it has dynamic shapes" if any(DYNAMIC in spec.shape for spec in model.inputs) else model


def _replace_with_checked(module: ir.Operation, model: Model, tuner: Tuner) -> Plan:
    optimized = optimize_model(model, tuner)
    assert optimized.plan is not None
    if optimized.plan["shipped"] != "stock":
        result = ir.Module.parse(bytecode(optimized.source))
        inline(result.operation)
        take_over(module, result.operation)
    return optimized.plan
