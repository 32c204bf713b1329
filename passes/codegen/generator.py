"""What a kernel generator offers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from korch.dialects.kernel import Kernel
from korch.dialects.ops import attribute_data
from korch.dialects.tensor import tensor_type
from korch.dialects.writer import value_name
from korch.passes.target import Target

Config = Mapping[str, int]


@dataclass(frozen=True)
class Implementation:
    """A generator by name, and the values of its parameters."""

    generator: str
    parameters: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, generator: str, config: Config) -> "Implementation":
        return cls(generator, tuple(sorted(config.items())))

    @classmethod
    def parse(cls, text: str) -> "Implementation":
        fields = json.loads(text)
        return cls.of(fields.pop("generator"), fields)

    @classmethod
    def read(cls, kernel_op: ir.Operation) -> "Implementation":
        return cls.of(*(attribute_data(kernel_op.attributes[name]) for name in ("generator", "config")))

    @property
    def config(self) -> dict[str, int]:
        return dict(self.parameters)

    def __str__(self) -> str:
        return json.dumps({"generator": self.generator, **self.config})


@dataclass(frozen=True)
class Generator(ABC):
    """Any method may raise `Unsupported`, with the reason, for a kernel or a configuration that it does not cover."""

    name: ClassVar[str]
    target: Target

    @abstractmethod
    def seeds(self, kernel: Kernel) -> list[Config]:
        """A few configurations to start from, the most promising first."""

    @abstractmethod
    def estimate_us(self, kernel: Kernel) -> float:
        """The likely latency of a good configuration, launch included. Thousands of kernels are asked about."""

    def space(self, kernel: Kernel) -> Mapping[str, Sequence[int]]:
        """The values that each parameter may take, in rising order."""
        return {}

    def is_valid(self, kernel: Kernel, config: Config) -> bool:
        """Whether a point of the space is within the device's limits."""
        return True

    @abstractmethod
    def executable(self, kernel: Kernel, config: Config, symbol: str) -> str:
        """The module-level op that `call` refers to, in text. It is named `symbol`, as is its only export."""

    def source(self, kernel: Kernel, config: Config) -> str:
        """What a person would read to see what the kernel does."""
        return self.executable(kernel, config, "kernel") or self.call(kernel, config, "kernel")

    def scratch(self, kernel: Kernel, config: Config) -> int:
        """The bytes of a last buffer, which only the kernel itself reads."""
        return 0

    def call(self, kernel: Kernel, config: Config, symbol: str) -> str:
        """One dispatch, in text, that reads and defines the `value_name` of each input and output."""
        written = {value_name(tensor): tensor.type for tensor in kernel.outputs}
        if size := self.scratch(kernel, config):
            written["%scratch"] = tensor_type((size,), "i8")
        operands, types = ", ".join(map(value_name, kernel.inputs)), ", ".join(each.type for each in kernel.inputs)
        signature = f"({types}) -> ({', '.join(written.values())})"
        return f"{', '.join(written)} = flow.dispatch @{symbol}::@{symbol}({operands}) : {signature}"
