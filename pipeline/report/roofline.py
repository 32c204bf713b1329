"""The least time that a kernel could take, by the peaks that we assume for its device."""

from dataclasses import dataclass

from korch.passes.codegen.cuda.hardware import GPUS
from korch.pipeline.report.wording import Entry

# Of one CPU core.
_CYCLES_PER_US = 3000
_VECTOR_UNITS = 2
_MEMORY_BYTES_PER_US, _CACHE_BYTES_PER_US = 16e3, 40e3


@dataclass(frozen=True)
class Roofline:
    """Rates are per microsecond. Weights come from memory, and activations from a cache."""

    operations: float
    multiply_adds: float
    narrow_multiply_adds: float  # On 16-bit floats.
    memory_bytes: float
    cache_bytes: float
    basis: str

    @classmethod
    def of(cls, device: Entry) -> "Roofline":
        count = device["processors"]
        if device["backend"] == "cpu":
            lanes = device["vector_bytes"] // 4
            peak = count * _CYCLES_PER_US * _VECTOR_UNITS * lanes
            basis = f"{count} cores at {_CYCLES_PER_US / 1000:g} GHz, each with {_VECTOR_UNITS} units of {lanes} lanes"
            return cls(peak, peak, peak, count * _MEMORY_BYTES_PER_US, count * _CACHE_BYTES_PER_US, basis)
        gpu = GPUS[device["arch"]]
        cycles = count * gpu.cycles_per_us
        plain, narrow = cycles * gpu.float_lanes, cycles * gpu.tensor_multiply_adds
        wide = {"exact": plain, "tf32": narrow / 2}.get(device["precision"], narrow)
        basis = f"{count} multiprocessors at {gpu.cycles_per_us / 1000:g} GHz"
        return cls(plain, wide, narrow, gpu.memory_bytes_per_us, gpu.cache_bytes_per_us, basis)

    def bound(self, kernel: Entry) -> tuple[float, str]:
        """In microseconds, and what sets it."""
        rate = self.narrow_multiply_adds if kernel["is_narrow"] else self.multiply_adds
        arithmetic_us = kernel["multiply_adds"] / rate + kernel["operations"] / self.operations
        traffic_us = kernel["weight_bytes"] / self.memory_bytes + kernel["activation_bytes"] / self.cache_bytes
        return max((arithmetic_us, "arithmetic"), (traffic_us, "memory"))

    def share(self, kernel: Entry) -> float:
        """The fraction of the peak that a kernel reaches."""
        return self.bound(kernel)[0] / max(kernel["latency_us"], 1e-3)

    def __str__(self) -> str:
        peaks = dict.fromkeys(f"{rate / 500:,.0f}" for rate in (self.multiply_adds, self.narrow_multiply_adds))
        narrow = " (on 16-bit floats)" * (len(peaks) - 1)
        return (
            f"{' or '.join(peaks)} GFLOP/s{narrow} from {self.basis}; {self.memory_bytes / 1000:,.0f} GB/s for weights"
            f" and {self.cache_bytes / 1000:,.0f} GB/s for activations"
        )
