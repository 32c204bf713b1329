"""The importer reads `uint8` as signed in much of its arithmetic, as in `image / 255`. So that is done in `int16`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from korch.pipeline.frontends.pytorch.decompositions.table import Decomposition, aten

_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}
_ORDERING = (aten.sort.default, aten.topk.default, aten.scatter_reduce.two)


def unsigned_forms(graph: torch.fx.Graph) -> dict[Any, Decomposition]:
    """A table for the ops that compute with such a tensor."""
    tensors = [node for node in graph.nodes if getattr(node.meta.get("val"), "dtype", None) == torch.uint8]
    ops = {user.target for node in tensors for user in node.users if isinstance(user.target, torch._ops.OpOverload)}
    return {op: partial(_in_int16, op) for op in ops if op in _ORDERING or not _ARITHMETIC.isdisjoint(op.tags)}


def _in_int16(op: Any, *args: Any, **kwargs: Any) -> Any:
    types = {each.dtype for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
    if torch.uint8 not in types:
        return NotImplemented
    args, kwargs = _cast((args, kwargs), torch.uint8, torch.int16)
    is_asked_for = not types.isdisjoint({torch.int8, torch.int16}) or kwargs.get("dtype") == torch.int16
    return op(*args, **kwargs) if is_asked_for else _cast(op(*args, **kwargs), torch.int16, torch.uint8)


def _cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda each: each.to(new) if each.dtype == old else each, values)
