"""The table of our decompositions, and what they share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from korch.passes.rule_table import RuleTable

aten = torch.ops.aten
Decomposition = Callable[..., Any]  # It gives NotImplemented to leave an op as it is.
OWN: RuleTable[Any, Decomposition] = RuleTable()
replaces = OWN.register


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.size(dim), device=x.device).view([-1] + [1] * (x.ndim - 1 - dim % x.ndim))
