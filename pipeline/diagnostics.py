"""MLIR's diagnostics as plain data, placed in the user's source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir


class Place(NamedTuple):
    file: str
    line: int
    column: int


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    message: str
    place: Place | None = None

    def __str__(self) -> str:
        return f"{':'.join(map(str, self.place or ('<unknown>', 0)))}: {self.severity}: {self.message}"


def place_of(location: ir.Location) -> Place | None:
    """The first position in a file that a location holds."""
    match location:
        case ir.FileLineColLoc():
            return Place(location.filename, location.start_line, location.start_col)
        case ir.NameLoc():
            return place_of(location.child_loc)
        case ir.CallSiteLoc():
            return place_of(location.callee) or place_of(location.caller)
        case ir.FusedLoc():
            return next(filter(None, map(place_of, location.locations)), None)
    return None


def flattened(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> list[Diagnostic]:
    """A diagnostic, and then its notes. Those that only print the whole op again are left out."""
    parts = [diagnostic, *(note for note in diagnostic.notes if not note.message.startswith("see current operation"))]
    return [Diagnostic(part.severity.name.lower(), part.message, place_of(part.location)) for part in parts]


@contextmanager
def collecting(context: ir.Context) -> Iterator[list[Diagnostic]]:
    """A list that takes every diagnostic of the block. An `MLIRError` ends the block and joins the list."""
    found: list[Diagnostic] = []

    def keep(diagnostic: ir.Diagnostic) -> bool:
        found.extend(flattened(diagnostic))
        return True

    with context.attach_diagnostic_handler(keep):
        try:
            yield found
        except ir.MLIRError as error:
            reported = [each for diagnostic in error.error_diagnostics for each in flattened(diagnostic)]
            found += reported or [Diagnostic("error", error.message)]
