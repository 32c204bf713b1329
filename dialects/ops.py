"""The ops and attributes of the `korch` dialect, and the text of their generic form."""

import json
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

EITHER = "korch.either"
CANDIDATE = "korch.candidate"
KERNEL = "korch.kernel"
PRIMITIVE_ID = "korch.id"
PRIMITIVE_KIND = "korch.kind"
REDUCTION_START = "korch.start"  # On the fill that a reduction primitive starts from.
LEFT_TO_IREE = "korch.left"  # On an op that fission did not split, with the reason.


def ops_named(block: ir.Block, name: str) -> list[ir.Operation]:
    return [op.operation for op in block.operations if op.operation.name == name]


def attribute_text(value: Any) -> str:
    """Plain data as an MLIR attribute."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name} = {attribute_text(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(attribute_text, value))}]"
    if isinstance(value, str):
        return str(ir.StringAttr.get(value))
    return f"{value:.6e}" if isinstance(value, float) else json.dumps(value)


def attribute_data(attribute: ir.Attribute) -> Any:
    """The inverse of `attribute_text`."""
    if isinstance(attribute, ir.DictAttr):
        return {named.name: attribute_data(named.attr) for named in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [attribute_data(each) for each in attribute]
    return attribute.value
