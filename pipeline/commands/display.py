"""What the commands show: progress on standard error, and results on standard output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn


def console(*, stderr: bool = False) -> Console:
    """Names from a model or a path are shown as they are, and never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Gives `progress(stage, done, total)`. A terminal gets a bar for each stage, and a log gets a line."""
    errors = console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=errors, transient=True, refresh_per_second=2)
    stages: dict[str, TaskID] = {}

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = bars.add_task(stage)
            if not errors.is_terminal:
                errors.print(f"{stage}...")
        bars.update(stages[stage], completed=done, total=total or None)

    with bars if errors.is_terminal else nullcontext():
        yield progress
