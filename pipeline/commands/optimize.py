"""`korch optimize`: from a model to a module."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

import korch
from korch.pipeline.commands import options
from korch.pipeline.commands.display import console, showing_progress
from korch.pipeline.files import atomic_write
from korch.pipeline.report.wording import duration, inputs_text


def optimize(
    model: options.ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="A .vmfb, or an .mlir or .mlirbc for iree-compile.")
    ],
    target: options.TargetName = None,
    shapes: options.Shapes = None,
    inputs: options.Inputs = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    budget: options.Budget = None,
    solver: options.Solver = "auto",
    cache: options.CacheDirectory = None,
    plan: Annotated[Path | None, typer.Option(metavar="PLAN.json", help="Also write the plan here.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="OUT.html", help="Also write a page that explains it.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Measure nothing: for a device that is away.")] = False,
    cluster: options.Cluster = None,
    from_plan: options.FromPlan = None,
    without: options.Without = None,
) -> None:
    """Find the fastest kernels for a model, check them, and write the module."""
    from korch.pipeline.archive import archive_path
    from korch.pipeline.plan import plans_of

    options.check_outputs([output, plan, report], [model, inputs])
    options.check_outputs([output, report], [from_plan])
    pinned, arrays = options.read_shape_lists(shapes), options.read_inputs(inputs)
    with showing_progress() as progress:
        module = korch.optimize(
            model,
            arrays or None,
            target=target,
            shapes=pinned,
            precision=precision,
            threads=threads,
            budget=budget,
            solver=solver,
            cache=cache,
            estimate=estimate,
            cluster=cluster,
            from_plan=from_plan,
            without=without or (),
            progress=progress,
        )
    assert module.plan is not None
    written = [output, archive_path(output)] if module.archive else [output]
    options.check_outputs([*written, plan, report], [model, inputs])
    with ExitStack() as drafts:  # The plan and the report appear only if the module has.
        if report:
            drafts.enter_context(atomic_write(report)).write(module.report().encode())
        if plan:
            drafts.enter_context(atomic_write(plan)).write(json.dumps(module.plan, indent=1).encode())
        module.save(output)
    for each in plans_of(module.plan):
        if "further_shapes" in module.plan:
            console().print(inputs_text(each), soft_wrap=True)
        console().print(summary(each))
    console().print(f"Wrote {' and '.join(map(str, written))}", soft_wrap=True)


def summary(plan: Mapping[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("target", plan["target"])
    table.add_row("primitives", f"{plan['primitives']:,}")
    table.add_row("candidates", f"{plan['candidates']:,}")
    table.add_row("kernels", f"{len(plan['kernels']):,}")
    if left := Counter(each["op"] for each in plan["left_to_iree"]):
        table.add_row("left to IREE", ", ".join(f"{count} {op}" for op, count in left.most_common()))

    measured_us, stock_us = plan["measured_us"], plan["stock_us"]
    if measured_us is None:
        table.add_row("time", f"{duration(plan['predicted_us'])}, an estimate: the module was not measured")
    else:
        table.add_row("time", duration(measured_us))
    stock = [duration(stock_us)] if stock_us else []
    if stock_us and measured_us:
        stock.append(f"{stock_us / measured_us:.2f}x as long")
    table.add_row("stock IREE", ", ".join(filter(None, [*stock, plan["stock_note"]])) or "not measured")
    if plan["shipped"] == "stock":
        reason = f"the plan failed: {plan['korch_note']}" if plan["korch_note"] else "no plan beat it"
        table.add_row("shipped", f"stock IREE's module, because {reason}")
    if plan.get("replay_note"):
        table.add_row("not replayed", plan["replay_note"])
    checked = "not checked" if plan["error"] is None else f"{plan['error']:.1e} (relative L2, to {plan['reference']})"
    table.add_row("error", checked)
    table.add_row("tuning", f"{plan['tuning_s']:.0f} s")
    return table
