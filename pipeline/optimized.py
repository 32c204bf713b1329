"""What optimizing gives: a module that runs, with its plan and the MLIR that it was compiled from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from korch.pipeline.check.module import Agreement
from korch.pipeline.contest import Source
from korch.pipeline.plan import Plan, plans_of
from korch.pipeline.report.page import render
from korch.pipeline.runtime import Module
from korch.pipeline.spool import Spool


@dataclass
class Entrant:
    """A whole module that may be shipped."""

    source: Source
    code: Spool | str  # Or why it does not compile.
    agreement: Agreement | None = None  # None where it could not be run.
    archive: Spool | None = None  # An .irpa, if its weights are not in `code`.

    @property
    def fault(self) -> str | None:
        if isinstance(self.code, str):
            return self.code
        return self.agreement.fault if self.agreement else None

    @property
    def vmfb(self) -> Spool:
        assert isinstance(self.code, Spool), self.code
        return self.code


class Optimized(Module):
    def __init__(self, entrant: Entrant, plan: Plan, listings: Mapping[str, Callable[[], str]]) -> None:
        super().__init__(entrant.vmfb.path, plan=plan, archive=entrant.archive.path if entrant.archive else None)
        self.source = entrant.source.module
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
