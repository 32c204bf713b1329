"""A pass's options in text, as MLIR writes them: `max-primitives=4 merge=false`."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, TypeVar, get_args

from korch.dialects.errors import KorchError
from korch.passes.base import Pass

SomePass = TypeVar("SomePass", bound=Pass)

_BOOLEANS = {"true": True, "1": True, "": True, "false": False, "0": False}
_READERS: Mapping[type, Callable[[str], Any]] = {bool: _BOOLEANS.__getitem__, int: int, float: float, str: str}
# A comma separates options too, for flags that go through a shell's `$(...)`, which splits at spaces.
_OPTION = re.compile(r"""([^\s=,]+)(?:=(?:"([^"]*)"|'([^']*)'|(\S*?)(?=\s|,[\w-]+=|$)))?""")


def options_of(kind: type[Pass]) -> dict[str, tuple[dataclasses.Field, type]]:
    """The fields that can be given in text, with their types, by their names there."""
    return {
        field.name.replace("_", "-"): (field, plain)
        for field in dataclasses.fields(kind)
        for plain in (get_args(field.type) if isinstance(field.type, UnionType) else [field.type])
        if plain in list(_READERS)
    }


def with_options(kind: type[SomePass], text: str) -> SomePass:
    known, values = options_of(kind), {}
    for name, *spellings in _OPTION.findall(text):
        if name not in known:
            raise KorchError(f"{kind.name} has no option '{name}'; its options are: {', '.join(known) or 'none'}")
        (field, plain), value = known[name], "".join(spellings)
        try:
            values[field.name] = _READERS[plain](value)
        except (KeyError, ValueError):
            raise KorchError(f"option '{name}' of {kind.name} takes {plain.__name__} values, not '{value}'") from None
    return kind(**values)
