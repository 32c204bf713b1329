"""What every pass has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir


@dataclass(frozen=True)
class Pass(ABC):
    """A step over an MLIR module. Its fields are its options."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, module: ir.Operation) -> None:
        """Change the `builtin.module` op in place."""

    def __call__(self, module: ir.Operation, _pass: object = None) -> None:
        """Run as a Python pass of MLIR's own `PassManager`."""
        with module.context, ir.Location.unknown():
            self.apply(module)
