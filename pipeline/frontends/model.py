"""What every front end gives: a linalg module, its signature, and the means to check it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # Running a module needs `TensorSpec`, and must not load the compiler.
    from iree.compiler import ir

DYNAMIC = -1

Shapes = Mapping[str, tuple[int, ...]]
Arrays = Mapping[str, np.ndarray]
Reference = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
# Takes a thread count, and gives a callable that runs the model once on its samples.
Peer = Callable[[int], Callable[[], object]]


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output, with the user's own name and element type."""

    name: str
    shape: tuple[int, ...]  # DYNAMIC marks a size that is known only at run time.
    dtype: np.dtype


@dataclass(frozen=True)
class Model:
    """An imported model. The first public function of `module` computes it."""

    module: "ir.Module"  # Linalg on tensors, in a context of its own that allows unregistered dialects.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    samples: tuple[np.ndarray, ...]  # Inputs for checks: the user's, else seeded and valid ones.
    reference: Reference | None = None  # The source framework's answer.
    reference_name: str = ""
    peers: Mapping[str, Peer] = field(default_factory=dict)
