"""The pass that names the device for the passes after it."""

from dataclasses import asdict, dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.passes.base import Pass
from korch.passes.target import Target


@dataclass(frozen=True)
class SetTarget(Target, Pass):
    """Say which device the later passes work for."""

    name: ClassVar[str] = "korch-set-target"

    def apply(self, module: ir.Operation) -> None:
        self.validate()
        Target(**asdict(self)).attach(module)
