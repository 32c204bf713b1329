"""What the passes know about the device. It travels on the module, as its `korch.target` attribute."""

from dataclasses import asdict, dataclass

from iree.compiler import ir

from korch.dialects.errors import KorchError
from korch.dialects.ops import attribute_data, attribute_text

_ATTRIBUTE = "korch.target"


@dataclass(frozen=True)
class Target:
    backend: str = "cpu"  # Or "cuda".
    arch: str = "x86-64-v3"  # LLVM's name for a CPU, or "sm_90".
    processors: int = 2  # Threads on a CPU, multiprocessors on a GPU.
    precision: str = "exact"
    vector_bytes: int = 32  # This and `registers` describe a CPU's vector unit.
    registers: int = 16

    def validate(self) -> None:
        if self.backend not in ("cpu", "cuda"):
            raise KorchError(f"there is no backend called '{self.backend}': choose cpu or cuda")
        if self.backend == "cuda" and not self.arch.startswith("sm_"):
            raise KorchError("the cuda backend needs an architecture, such as arch=sm_90")
        if min(self.processors, self.registers) < 1 or self.vector_bytes < 4 or self.vector_bytes.bit_count() != 1:
            raise KorchError("a target needs processors, registers, and vectors of 4, 8, 16 or more bytes")

    def attach(self, module: ir.Operation) -> None:
        with module.context:
            module.attributes[_ATTRIBUTE] = ir.Attribute.parse(attribute_text(asdict(self)))

    @staticmethod
    def detach(module: ir.Operation) -> None:
        if _ATTRIBUTE in module.attributes:
            del module.attributes[_ATTRIBUTE]

    @classmethod
    def of(cls, module: ir.Operation) -> "Target":
        return cls(**attribute_data(module.attributes[_ATTRIBUTE])) if _ATTRIBUTE in module.attributes else cls()
