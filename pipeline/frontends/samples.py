"""Seeded inputs for checking a model when the user gives none."""

from collections.abc import Mapping, Sequence

import numpy as np

from korch.pipeline.frontends.arrays import conform, is_float
from korch.pipeline.frontends.model import DYNAMIC, Arrays, TensorSpec

# The half-open range of values that are valid for an input.
Range = tuple[float, float]
# What a sample has along every dynamic axis: equal sizes are the likeliest to fit together.
DYNAMIC_SIZE = 8


def make_samples(specs: Sequence[TensorSpec], given: Arrays, ranges: Mapping[str, Range]) -> tuple[np.ndarray, ...]:
    """One array for each of `specs`: the user's, or else a made-up one."""
    rng = np.random.default_rng(0)
    return tuple(
        conform(spec, given[spec.name])
        if spec.name in given
        else np.asarray(_make_up(_static(spec), ranges.get(spec.name), rng)).astype(spec.dtype)
        for spec in specs
    )


def _static(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.name, tuple(DYNAMIC_SIZE if size == DYNAMIC else size for size in spec.shape), spec.dtype)


def _make_up(spec: TensorSpec, valid: Range | None, rng: np.random.Generator) -> np.ndarray:
    real = is_float(spec.dtype) or spec.dtype.kind == "c"
    if valid is None and spec.dtype.kind in "iu" and spec.dtype.itemsize == 1 and "mask" not in spec.name.lower():
        valid = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max + 1)
    if valid is not None:
        low, high = valid
        return rng.uniform(low, high, spec.shape) if real else rng.integers(int(low), int(high), spec.shape)
    if real and "mask" not in spec.name.lower():
        return rng.standard_normal(spec.shape, np.float32)
    return _padding_mask(spec.shape, rng)


def _padding_mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Rows of ones followed by a few zeros. These are valid as masks, and as indices of nearly any table."""
    if not shape:
        return np.ones(())
    width = shape[-1]
    lengths = rng.integers(width // 2, max(width, 1), (*shape[:-1], 1))
    return np.arange(width) < np.maximum(lengths, 1)
