"""All of korch as one pass, for `korch-opt` and the plugin."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.passes.base import Pass
from korch.pipeline.diagnostics import remark_at


def _print_remark(location: ir.Location, message: str) -> None:
    print(remark_at(location, message), file=sys.stderr)


@dataclass(frozen=True)
class Optimize(Pass):
    """Run every pass, measuring and checking on the module's device. The options are those of `korch optimize`."""

    name: ClassVar[str] = "korch"
    target: str | None = None  # Default: the device that IREE has assigned to the module, else this machine's.
    precision: str = "exact"
    threads: int | None = None
    budget: float | None = None
    solver: str = "auto"
    cache: str | None = None
    estimate: bool = False
    without: str | None = None  # Parts of tuning, with commas between them.
    plan: str | None = None  # A file to write the plan to.
    remark: Callable[[ir.Location, str], object] = _print_remark

    def apply(self, module: ir.Operation) -> None:
        from korch.pipeline.plugin.in_place import optimize_in_place  # The other passes start without the runtime.

        optimize_in_place(module, self)
