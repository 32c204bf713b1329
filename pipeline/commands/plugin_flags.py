"""`korch plugin-flags`: the flags that make the stock `iree-compile` run korch."""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from korch.dialects.errors import KorchError
from korch.pipeline.commands import options


def plugin_flags(
    target: Annotated[str | None, typer.Option(metavar="cuda:sm_90", help="Default: the module's own.")] = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    budget: options.Budget = None,
    solver: options.Solver = "auto",
    cache: options.CacheDirectory = None,
    plan: Annotated[Path | None, typer.Option(metavar="PLAN.json", help="Also write the plan here.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Choose kernels with no measuring.")] = False,
    without: options.Without = None,
    load_only: Annotated[bool, typer.Option("--load-only", help="For iree-opt, or a pipeline of your own.")] = False,
) -> None:
    """Print the flags that make the stock iree-compile run korch: iree-compile MODEL $(korch plugin-flags) ..."""
    from korch.pipeline.plugin.build import find_shim
    from korch.pipeline.whole_pass import Optimize

    shim = find_shim(cache)
    if re.search(r"[\s*?\[]", str(shim)):
        raise KorchError(f"a shell would split or expand the plugin's path, {shim}: choose another folder with --cache")
    cache_path, plan_path = (None if path is None else os.path.abspath(path) for path in (cache, plan))
    parts = ",".join(without or ()) or None
    chosen = Optimize(target, precision, threads, budget, solver, cache_path, estimate, parts, plan_path)
    given = [
        f"{name}={'true' if value is True else quote(str(value), safe='/:')}"
        for name, value in vars(chosen).items()
        if value != getattr(Optimize, name)
    ]
    step = f"korch{{{','.join(given)}}}" if given else "korch"
    pipeline = [] if load_only else [f"--iree-preprocessing-pass-pipeline=builtin.module({step})"]
    typer.echo(" ".join([f"--iree-load-plugin={shim}", *pipeline]))
