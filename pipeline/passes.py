"""The passes in order, and the one runner."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from iree.compiler import ir

from korch.passes.base import Pass
from korch.passes.candidates import Identify
from korch.passes.fission import Fission
from korch.passes.lower import Lower
from korch.passes.precision import Narrow
from korch.passes.rewrite import Rewrite
from korch.passes.selection.select import Select
from korch.pipeline.extensions import load_installed_extensions

PASSES: tuple[type[Pass], ...] = (
    Fission,
    Rewrite,  # On primitives, so that a rule holds for whatever operator they came from.
    Narrow,  # After the rewrites, so that they see one type, and weights are rounded once, when all is folded in.
    Identify,  # After the rewrites, so that candidates cover each way of computing a tensor.
    Select,
    Lower,  # Constants fold last, when it is known which of them are needed.
)

Hook = Callable[[Pass], AbstractContextManager[object]]


def run_passes(module: ir.Operation, passes: Iterable[Pass], around: Hook = lambda _: nullcontext()) -> None:
    """`around` wraps each pass, to time it, show progress or print the IR."""
    load_installed_extensions()
    for each in passes:
        with around(each):
            each(module)
