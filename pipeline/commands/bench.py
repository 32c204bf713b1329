"""`korch bench`: ours, stock IREE and the peers, taking turns."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

import korch
from korch.dialects.errors import KorchError
from korch.pipeline.cache import Cache
from korch.pipeline.commands import options
from korch.pipeline.commands.display import console, showing_progress
from korch.pipeline.report.wording import duration

if TYPE_CHECKING:
    from korch.pipeline.bench import Report
    from korch.pipeline.frontends.model import TensorSpec

_JSON_FORMAT = 1


def bench(
    model: options.ModelFile,
    module: Annotated[
        Path | None, typer.Option(metavar="OUT.vmfb", help="Time this module, and do not optimize the model.")
    ] = None,
    target: options.TargetName = None,
    shapes: options.Shapes = None,
    inputs: options.Inputs = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    budget: options.Budget = None,
    solver: options.Solver = "auto",
    cache: options.CacheDirectory = None,
    cluster: options.Cluster = None,
    from_plan: options.FromPlan = None,
    seconds: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to time each rival.")] = 3.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Time the optimized model beside stock IREE and its own framework, each with its error."""
    from korch.pipeline import bench as benchmarks
    from korch.pipeline.devices import find_device
    from korch.pipeline.frontends import load_model

    pinned, arrays = options.read_shapes(shapes), options.read_inputs(inputs)
    with showing_progress() as progress:
        if module:
            ours = korch.load(module, threads)
            sizes = (ours.signature.shapes or [[spec.shape for spec in ours.inputs]])[0]
            pinned = {spec.name: size for spec, size in zip(ours.inputs, sizes)} | pinned
        else:
            ours = korch.optimize(
                model,
                arrays or None,
                target=target,
                shapes=pinned,
                precision=precision,
                threads=threads,
                budget=budget,
                solver=solver,
                cache=cache,
                cluster=cluster,
                from_plan=from_plan,
                progress=progress,
            )
        imported = load_model(model, pinned, arrays)
        if not _fit((*imported.inputs, *imported.outputs), (*ours.inputs, *ours.outputs)):
            raise KorchError(f"{module} was not made from {model} with these shapes: their inputs or outputs differ")
        backend = "cuda" if ours.signature.driver == "cuda" else "cpu"
        device = find_device(backend, ours.signature.precision, ours.threads)
        with Cache(cache) as code_cache:
            report = benchmarks.bench(imported, ours, device, code_cache, seconds, progress)

    if as_json:
        typer.echo(json.dumps({"format": _JSON_FORMAT, **asdict(report)}, indent=1))
    else:
        _show(report)
    if fault := report.results[0].fault:
        raise KorchError(f"the module is wrong for this model: {fault}")


def _fit(specs: Sequence["TensorSpec"], declared: Sequence["TensorSpec"]) -> bool:
    from korch.pipeline.frontends.arrays import fits

    is_each_alike = all(fits(a.shape, b.shape) and a.dtype == b.dtype for a, b in zip(specs, declared))
    return len(specs) == len(declared) and is_each_alike


def _show(report: "Report") -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    for heading in ("time", "/ korch", "error"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    ours_us = report.results[0].latency_us
    for result in report.results:
        if result.latency_us is None or ours_us is None:
            table.add_row(result.name, "-", "-", "-", result.fault)
            continue
        error = "-" if result.error is None else f"{result.error:.1e}"
        note = "; ".join(filter(None, [result.flags, result.fault and f"WRONG: {result.fault}"]))
        table.add_row(result.name, duration(result.latency_us), f"{result.latency_us / ours_us:.2f}x", error, note)
    console().print(table)
    console().print(f"Medians on {report.device}. Errors are relative L2, to {report.reference}.", soft_wrap=True)
