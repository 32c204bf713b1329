"""The `korch` command. Its subcommands import their libraries when they run, so that `--help` is quick."""

import signal
import sys

import typer

from korch.dialects.errors import KorchError
from korch.pipeline.commands import bench, cache, explain, optimize, plugin_flags, run

app = typer.Typer(
    help="Make a model fast on IREE, by measuring the ways to cut it into kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(optimize.optimize)
app.command()(run.run)
app.command()(bench.bench)
app.command()(explain.explain)
app.command()(plugin_flags.plugin_flags)
app.add_typer(cache.app, name="cache")


def main() -> None:
    # A `kill` then ends a run as Ctrl-C does: workers stop, and drafts of output files go.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="korch")
    except KorchError as error:
        sys.exit(f"korch: {error}")
    except MemoryError:
        sys.exit("korch: out of memory")


if __name__ == "__main__":
    main()
