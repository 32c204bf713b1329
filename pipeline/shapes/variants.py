"""From the user's lists of shapes to what each plan is made for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.arrays import format_shape
from korch.pipeline.frontends.model import Shapes

Shape = tuple[int, ...]
ShapeLists = Mapping[str, Shape | Sequence[Shape]]


@dataclass(frozen=True)
class Variant:
    shapes: Shapes
    arrays: Any


def variants(shapes: ShapeLists, arrays: Any) -> list[Variant]:
    """The i-th shapes of all inputs go together, and an input with one shape has it throughout.

    An array of the user's serves the variants whose shape it has.
    """
    lists = {name: _as_list(name, given) for name, given in shapes.items()}
    several = {name: len(each) for name, each in lists.items() if len(each) > 1}
    if len(set(several.values())) > 1:
        counts = ", ".join(f"{name!r} has {count}" for name, count in several.items())
        raise KorchError(f"inputs need the same number of shapes, or else just one: {counts}")
    rows = zip(*(each if name in several else each * max(several.values(), default=1) for name, each in lists.items()))
    pinned = [dict(zip(lists, row)) for row in dict.fromkeys(rows)] or [{}]
    if len(pinned) == 1 or not isinstance(arrays, Mapping):
        return [Variant(each, arrays) for each in pinned]

    sizes = {name: np.shape(array) for name, array in arrays.items()}
    for name, size in sizes.items():
        if size not in lists.get(name, [size]):
            raise KorchError(f"the array for input {name!r} is {format_shape(size)}, which is none of its shapes")
    return [
        Variant(each, {name: array for name, array in arrays.items() if each.get(name, sizes[name]) == sizes[name]})
        for each in pinned
    ]


def _as_list(name: str, given: Any) -> list[Shape]:
    is_list = isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], tuple | list)
    try:
        shapes = [tuple(each) for each in (given if is_list else [given])]
        hash(tuple(shapes))
    except TypeError:
        raise KorchError(f"malformed shape {given!r} for input {name!r}: give a tuple, or a list of tuples") from None
    return shapes
