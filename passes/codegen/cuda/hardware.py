"""The GPUs that we generate code for. Rates are rough peaks, for one multiprocessor unless they say otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    capability: int
    processors: int  # Of the usual card, for when no device is present.
    shared_bytes: int  # The most that one program may have.
    cycles_per_us: float
    tensor_multiply_adds: int  # In a cycle, on 16-bit floats with f32 sums.
    float_lanes: int
    memory_bytes_per_us: float  # Of the whole card, as are the next two.
    cache_bytes_per_us: float
    cache_bytes: int

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90


GPUS = {
    "sm_80": Gpu(80, 108, 163 << 10, 1410, 1024, 64, 1.55e6, 3.5e6, 40 << 20),  # A100
    "sm_86": Gpu(86, 82, 99 << 10, 1700, 256, 128, 0.93e6, 2.0e6, 6 << 20),  # RTX 3090
    "sm_89": Gpu(89, 128, 99 << 10, 2500, 256, 128, 1.0e6, 4.5e6, 72 << 20),  # RTX 4090
    "sm_90": Gpu(90, 132, 227 << 10, 1750, 4096, 128, 3.35e6, 7.0e6, 50 << 20),  # H100
}
WARP_THREADS = 32
VECTOR_BYTES = 16
