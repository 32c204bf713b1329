"""An inference optimizer for MLIR and IREE."""

from importlib import import_module
from typing import TYPE_CHECKING

from korch.dialects.errors import KorchError

if TYPE_CHECKING:
    from korch.pipeline.optimize import optimize
    from korch.pipeline.runtime import load

__all__ = ["KorchError", "load", "optimize"]

# Imported on first use, so that a program that only runs modules never loads the compiler.
_HOMES = {"optimize": "korch.pipeline.optimize", "load": "korch.pipeline.runtime"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'korch' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
