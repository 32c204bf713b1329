"""What optimizing gives: a module that runs, with its plan and the MLIR that it was compiled from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, BinaryIO

from iree.compiler import ir

from korch.pipeline.check.module import Agreement
from korch.pipeline.plan import Plan, plans_of
from korch.pipeline.report.page import render
from korch.pipeline.runtime import Module


@dataclass
class Entrant:
    """A whole module that may be shipped."""

    source: ir.Operation
    code: bytes | str  # Or why it does not compile.
    agreement: Agreement | None = None  # None where it could not be run.
    archive: IO[bytes] | None = None  # A temporary .irpa, if its weights are not in `code`.

    @property
    def archive_path(self) -> str | None:
        return self.archive.name if self.archive else None

    @property
    def fault(self) -> str | None:
        if isinstance(self.code, str):
            return self.code
        return self.agreement.fault if self.agreement else None

    @property
    def vmfb(self) -> bytes:
        assert isinstance(self.code, bytes), self.code
        return self.code


class Optimized(Module):
    def __init__(self, entrant: Entrant, plan: Plan, listings: Mapping[str, Callable[[], str]]) -> None:
        super().__init__(entrant.vmfb, plan=plan, archive=entrant.archive_path)
        self.source = entrant.source
        self._archive_file, self._listings = entrant.archive, listings

    def report(self) -> str:
        """A page of HTML that explains the plan."""
        assert self.plan is not None
        return render(plans_of(self.plan), self._listings)

    def _write(self, file: BinaryIO, suffix: str) -> None:
        if suffix == ".mlir":
            self.source.print(file=file, binary=True, enable_debug_info=True)
        elif suffix == ".mlirbc":
            self.source.write_bytecode(file)
        else:
            super()._write(file, suffix)
