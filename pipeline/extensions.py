"""Loading the modules that add rules from outside the package."""

import importlib
import runpy
from functools import cache
from importlib import metadata

from korch.dialects.errors import KorchError

ENTRY_POINT_GROUP = "korch.extensions"


@cache
def load_extension(name: str) -> None:
    """Run a `.py` file, or import a module, which registers its rules as it runs."""
    try:
        runpy.run_path(name) if name.endswith(".py") else importlib.import_module(name)
    except Exception as error:  # Whatever the extension's code raises.
        raise KorchError(f"cannot load the extension {name}: {error}") from error


@cache
def load_installed_extensions() -> None:
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        load_extension(entry_point.module)
