"""`korch explain`: the short form of the report."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.table import Table

from korch.dialects.errors import KorchError
from korch.pipeline.commands.display import console
from korch.pipeline.commands.optimize import summary
from korch.pipeline.report.wording import Entry, duration, gap_text, inputs_text, main_op


def explain(
    plan: Annotated[Path, typer.Argument(metavar="PLAN.json", help="From `korch optimize --plan`.")],
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many kernels and reasons to list.")] = 10,
) -> None:
    """Show where a plan's time goes, and what it was chosen over."""
    from korch.pipeline.plan import plans_of, read_plan

    plans = plans_of(read_plan(plan))
    try:
        parts = [part for each in plans for part in _explain(each, top)]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise KorchError(f"{plan} is a damaged plan, or lacks what explains it: {error!r}") from error
    console().print(*parts, sep="\n")


def _explain(plan: Entry, top: int) -> list[RenderableType]:
    from korch.pipeline.report.roofline import Roofline

    figures, roofline = summary(plan), Roofline.of(plan["device"])
    figures.add_row("predicted", f"{duration(plan['predicted_us'])}, the sum of the kernels")
    figures.add_row("solver's gap", f"{gap_text(plan)} ({plan['solver']})")

    copies = defaultdict(list)
    for kernel in plan["kernels"]:
        copies[kernel["name"]].append(kernel)
    kernels = Table(box=None, pad_edge=False)
    kernels.add_column("kernel", overflow="fold")
    for heading in ("form", "runs", "time", "share", "roofline", "runner-up"):
        kernels.add_column(heading, justify="right", no_wrap=True)
    for same in sorted(copies.values(), key=lambda same: -len(same) * same[0]["latency_us"])[:top]:
        kernel, total_us = same[0], len(same) * same[0]["latency_us"]
        shares = f"{total_us / plan['predicted_us']:.0%}", f"{roofline.share(kernel):.0%}"
        name = _printable(main_op(kernel))
        kernels.add_row(name, kernel["form"], str(len(same)), duration(total_us), *shares, _margin(kernel))

    notes = (
        "Runner-up: what the next best cut adds to one run, with ~ if that is an estimate.\n"
        f"Roofline: the share reached of assumed peaks: {roofline}."
    )
    parts: list[RenderableType] = [_printable(inputs_text(plan)), figures, "", kernels, "", notes, ""]
    for heading, counts in ("Candidates", plan["fates"]), ("Dropped implementations", plan["dropped"]):
        lines = [f"{count:8,}  {_printable(reason)}" for reason, count in list(counts.items())[:top]]
        parts += [heading, *lines, ""] if lines else []
    return parts


def _margin(kernel: Entry) -> str:
    cut = kernel["other_cut"]
    return "none" if cut is None else f"{'' if cut['is_measured'] else '~'}{duration(cut['extra_us'])}"


def _printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
