"""MLIR's diagnostics as plain data, placed in the user's source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir

from korch.dialects.graph import tensor_blocks
from korch.dialects.ops import LEFT_TO_IREE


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
    match ir.Location.from_attr(location.attr, location.context):  # A captured error's is not of its own class.
        case ir.FileLineColLoc(filename=file, start_line=line, start_col=column):
            return Place(file, line, column)
        case ir.NameLoc(child_loc=child):
            return place_of(child)
        case ir.CallSiteLoc(callee=callee, caller=caller):
            return place_of(callee) or place_of(caller)
        case ir.FusedLoc(locations=parts):
            return next(filter(None, map(place_of, parts)), None)
    return None


def remark_at(location: ir.Location, message: str) -> Diagnostic:
    return Diagnostic("remark", message, place_of(location))


def remarks_after_fission(module: ir.Operation) -> list[tuple[ir.Location, str]]:
    """What was left to IREE, and why. MLIR's bindings cannot emit a plain remark, so the caller reports these."""
    return [
        (op.location, f"'{op.operation.name}' is left to IREE: {op.attributes[LEFT_TO_IREE].value}")
        for block in tensor_blocks(module)
        for op in block.operations
        if LEFT_TO_IREE in op.attributes
    ]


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
