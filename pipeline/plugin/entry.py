"""What the shim runs: `python -m korch.pipeline.plugin.entry INPUT OUTPUT OPTIONS`.

The output is always a module. Its `korch.remarks` and `korch.errors` list locations and messages in turn.
"""

import signal
import sys
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.options import with_options
from korch.pipeline.frontends.lowering import new_context
from korch.pipeline.whole_pass import Optimize

_MAX_REMARKS = 20


def _run(module: ir.Module, text: str) -> ir.Module:
    remarks: list[tuple[ir.Location, str]] = []

    try:
        options = with_options(Optimize, text)
        plain: dict[str, Any] = {
            name: unquote(value) for name, value in vars(options).items() if isinstance(value, str)
        }
        replace(options, **plain, remark=lambda *remark: remarks.append(remark))(module.operation)
    except KorchError as error:
        return _with(ir.Module.create(), "korch.errors", [(module.operation.location, f"korch: {error}")])
    *left, summary = remarks
    if len(left) > _MAX_REMARKS:
        left[_MAX_REMARKS:] = [(summary[0], f"korch: {len(left) - _MAX_REMARKS} more ops are left to IREE")]
    return _with(module, "korch.remarks", [*left, summary])


def _with(module: ir.Module, name: str, diagnostics: list[tuple[ir.Location, str]]) -> ir.Module:
    parts = [part for location, message in diagnostics for part in (location.attr, ir.StringAttr.get(message))]
    module.operation.attributes[name] = ir.ArrayAttr.get(parts)
    return module


def main(request: str, answer: str, options: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with new_context(), ir.Location.unknown(), open(answer, "wb") as file:
        _run(ir.Module.parseFile(request), options).operation.write_bytecode(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
