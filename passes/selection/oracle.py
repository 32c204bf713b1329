"""Where selection gets its latencies from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from korch.dialects.kernel import Kernel
from korch.passes.candidates.growth import Candidate
from korch.passes.codegen.generator import Config, Generator, Implementation
from korch.passes.tuning.cost_model import CostModel
from korch.passes.tuning.predictor import Predictor


@dataclass(frozen=True)
class Trial:
    kernel: Kernel
    implementation: Implementation
    expected_us: float
    # An implementation of the same kernel, and its latency. The two take turns, so that drift cancels.
    rival: tuple[Implementation, float] | None = None


@dataclass(frozen=True)
class Outcome:
    """A latency, or the reason why the implementation is dropped."""

    latency_us: float | None
    failure: str | None = None
    noise: float = 0.01  # The standard error of the latency, as a fraction of it.


class Oracle:
    """Takes the generators at their word, unless it is given learned models. A subclass asks a device."""

    measures: ClassVar[bool] = False
    cost_model: CostModel = CostModel()
    predictor: Predictor = Predictor()

    def admits(self, candidate: Candidate) -> bool:
        return True

    def estimate_us(self, kernel: Kernel, generator: Generator) -> float:
        return self.cost_model.estimate_us(kernel, generator)

    def seeds(self, kernel: Kernel, generator: Generator) -> list[Config]:
        return self.predictor.seeds(kernel, generator)

    @property
    def has_time_to_spare(self) -> bool:
        return False

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        """An outcome for each trial. If they are `optional`, those for which time ran out give None."""
        return [Outcome(trial.expected_us) for trial in trials]
