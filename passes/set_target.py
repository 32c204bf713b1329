"""The pass that names the device for the passes after it."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.passes.base import Pass
from korch.passes.target import Target


@dataclass(frozen=True)
class SetTarget(Target, Pass):
    """Say which device the later passes work for."""

    name: ClassVar[str] = "korch-set-target"

    def apply(self, module: ir.Operation) -> None:
        if self.backend not in ("cpu", "cuda"):
            raise KorchError(f"there is no backend called '{self.backend}': choose cpu or cuda")
        if self.backend == "cuda" and not self.arch.startswith("sm_"):
            raise KorchError("the cuda backend needs an architecture, such as arch=sm_90")
        if min(self.processors, self.registers) < 1 or self.vector_bytes < 4 or self.vector_bytes.bit_count() != 1:
            raise KorchError("a target needs processors, registers, and vectors of 4, 8, 16 or more bytes")
        Target(**asdict(self)).attach(module)
