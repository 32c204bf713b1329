"""`korch cache`: show, export, merge and prune what earlier runs measured."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from korch.dialects.errors import KorchError
from korch.pipeline.cache import Cache, Row
from korch.pipeline.cache_export import read_export, write_export

app = typer.Typer(help="Show, export, merge and prune what earlier runs measured.", no_args_is_help=True)

Directory = Annotated[Path | None, typer.Option("--cache", metavar="DIR", help="Default: the user's cache directory.")]

DAY_S = 24 * 60 * 60


@app.command()
def show(directory: Directory = None) -> None:
    """Count the measurements by device and compiler, and the compiled code."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    with _existing(directory) as cache:
        for row in cache:
            groups[row.device, row.compiler].append(row)
        blobs, size = cache.blob_usage()

    typer.echo(f"Cache: {cache.directory}")
    table = Table(box=None, pad_edge=False)
    for heading in ("device", "compiler"):
        table.add_column(heading, overflow="fold")
    for heading in ("kernels", "measured", "failed"):
        table.add_column(heading, justify="right")
    for (device, compiler), rows in sorted(groups.items()):
        failed = sum(row.measurement.latency_us is None for row in rows)
        kernels = len({row.key for row in rows})
        table.add_row(Text(device), Text(compiler), str(kernels), str(len(rows) - failed), str(failed))
    Console().print(table if groups else "No measurements.")
    typer.echo(f"Compiled code: {_count(blobs, 'item')}, {filesize.decimal(size)}")


@app.command()
def export(file: Annotated[Path, typer.Argument(help="The JSON file to write.")], directory: Directory = None) -> None:
    """Write the measurements, and no code, to a file that another machine can merge."""
    with _existing(directory) as cache:
        rows = list(cache)
    write_export(rows, file)
    typer.echo(f"Wrote {_count(len(rows), 'measurement')} to {file}")


@app.command()
def merge(
    files: Annotated[list[Path], typer.Argument(help="Files from `korch cache export`.")], directory: Directory = None
) -> None:
    """Add exported measurements. Where the cache has its own, it keeps them."""
    rows = [row for file in files for row in read_export(file)]
    with Cache(directory, strict=True) as cache:
        added = cache.merge(rows)
    typer.echo(f"Added {added} of {_count(len(rows), 'measurement')}")


@app.command()
def prune(
    older_than: Annotated[float | None, typer.Option(min=0, metavar="DAYS", help="Measurements this old.")] = None,
    device: Annotated[str | None, typer.Option(help="Measurements on this device.")] = None,
    compiler: Annotated[str | None, typer.Option(help="Measurements with this compiler.")] = None,
    failures: Annotated[bool, typer.Option("--failures", help="Failures, so that they are tried again.")] = False,
    keep_code: Annotated[int | None, typer.Option(min=0, metavar="MB", help="Cut compiled code to this size.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All measurements and all code.")] = False,
    directory: Directory = None,
) -> None:
    """Delete the measurements that meet all the given conditions, or the code that went unused for longest."""
    filtered = failures or any(condition is not None for condition in (older_than, device, compiler))
    if everything == (filtered or keep_code is not None):
        raise KorchError("give either --all, or some of --older-than, --device, --compiler, --failures and --keep-code")

    measurements = blobs = 0
    with _existing(directory) as cache:
        if everything or filtered:
            age_s = None if older_than is None else older_than * DAY_S
            measurements = cache.prune(older_than_s=age_s, device=device, compiler=compiler, failures_only=failures)
        if everything or keep_code is not None:
            blobs = cache.prune_blobs((keep_code or 0) * 10**6)
        cache.compact()
    typer.echo(f"Deleted {_count(measurements, 'measurement')} and {_count(blobs, 'item')} of code")


def _existing(directory: Path | None) -> Cache:
    if directory is not None and not directory.is_dir():
        raise KorchError(f"there is no cache directory {directory}")
    return Cache(directory, strict=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
