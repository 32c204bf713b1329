"""Generating a group: one launch whose workgroups are divided between independent kernels.

After Pati et al., "GOLDYLOC". The best tile alone is not the best in company, so the members' parameters are tuned
as one configuration, in which those of member 0 are `m0_rows` and so on.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from korch.dialects.errors import Unsupported
from korch.dialects.kernel import Group, Kernel
from korch.passes.codegen.generator import Config, Generator

_Value = TypeVar("_Value")


def members_of(kernel: Kernel) -> tuple[Kernel, ...]:
    if not isinstance(kernel, Group):
        raise Unsupported("it is no group")
    return kernel.members


@dataclass(frozen=True)
class GroupGenerator(Generator):
    name: ClassVar[str] = "group"
    common: ClassVar[tuple[str, ...]] = ()  # The parameters of which a launch has only one.
    # Of its members' time, the most that a group may take. Their latencies each count a barrier, which IREE leaves out
    # between independent launches, so a smaller gain does not show in a model.
    max_ratio: ClassVar[float] = 0.85

    @property
    @abstractmethod
    def alone(self) -> Generator:
        """What generates each member."""

    @abstractmethod
    def idle_share(self, member: Kernel) -> float:
        """How much of the device a kernel leaves unused when it runs alone, from 0 to 1. Its launch counts."""

    @abstractmethod
    def variants(self, members: Sequence[Kernel], configs: Sequence[Config]) -> Iterable[Sequence[Config]]:
        """Configurations for the members in company, the most promising first, given those that suit them alone."""

    def seeds_from(self, kernel: Kernel, configs: Sequence[Config]) -> list[Config]:
        joint = map(self._joined, self.variants(members_of(kernel), configs))
        distinct = {tuple(sorted(each.items())): each for each in joint}
        valid: list[Config] = [each for each in distinct.values() if self.is_valid(kernel, each)]
        if not valid:
            raise Unsupported("its members do not fit in one launch")
        return valid

    def seeds(self, kernel: Kernel) -> list[Config]:
        return self.seeds_from(kernel, [self.alone.seeds(member)[0] for member in members_of(kernel)])

    def space(self, kernel: Kernel) -> Mapping[str, Sequence[int]]:
        return self._joined([self.alone.space(member) for member in members_of(kernel)])

    def is_valid(self, kernel: Kernel, config: Config) -> bool:
        return all(self.alone.is_valid(*each) for each in self.parts(kernel, config))

    def parts(self, kernel: Kernel, config: Config) -> list[tuple[Kernel, Config]]:
        """Each member, with its own configuration."""
        common = {name: value for name, value in config.items() if name in self.common}
        parts: list[tuple[Kernel, Config]] = []
        for number, member in enumerate(members_of(kernel)):
            prefix = f"m{number}_"
            own = {name.removeprefix(prefix): value for name, value in config.items() if name.startswith(prefix)}
            parts.append((member, own | common))
        return parts

    def _joined(self, mappings: Sequence[Mapping[str, _Value]]) -> dict[str, _Value]:
        """The first member has the say in what is common."""
        joined: dict[str, _Value] = {}
        for number, mapping in enumerate(mappings):
            for name, value in mapping.items():
                joined.setdefault(name if name in self.common else f"m{number}_{name}", value)
        return joined
