"""Checking what a kernel wrote against the float64 meaning of its primitives."""

from collections.abc import Sequence

import numpy as np

from korch.dialects.kernel import Kernel
from korch.dialects.tensor import NUMPY_TYPES, Tensor, is_float
from korch.pipeline.check.bounds import SubGrid, bound_primitives
from korch.pipeline.check.inputs import make_inputs
from korch.pipeline.check.intervals import Interval, held_as
from korch.pipeline.check.sampling import demands_for, samples

__all__ = ["find_fault", "make_inputs", "poison"]

# NaNs with a payload that no arithmetic makes. Other types are filled with one byte.
_POISON_BITS = {"f16": 0x7EAD, "bf16": 0x7FDE, "f32": 0x7FDEAD5A, "f64": 0x7FFDEAD5A5A5A5A5}
_POISON_BYTE = b"\xa5"
_SUSPECTS = 4


def poison(tensor: Tensor) -> np.ndarray:
    """What an output holds before the kernel runs, so that elements that it skips stand out."""
    return np.full(tensor.shape, _poison_bits(tensor.dtype)).view(NUMPY_TYPES[tensor.dtype])


def _poison_bits(dtype: str) -> np.ndarray:
    size = NUMPY_TYPES[dtype].itemsize
    return np.asarray(_POISON_BITS.get(dtype, int.from_bytes(_POISON_BYTE * size)), f"u{size}")


def find_fault(
    kernel: Kernel, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], precision: str = "exact"
) -> str | None:
    """How `outputs` are wrong for `inputs`, or None if they are right to within rounding."""
    arrays = {tensor: np.asarray(array, order="C") for tensor, array in zip(kernel.inputs, inputs, strict=True)}
    written = dict(zip(kernel.outputs, outputs, strict=True))
    checks = list(samples(kernel, arrays))
    for number, (tensor, array) in enumerate(written.items()):
        if (array.shape, array.dtype) != (tensor.shape, NUMPY_TYPES[tensor.dtype]):
            return f"output {number} is {array.dtype.name}{list(array.shape)}, not {tensor.type}"
        bits = _poison_bits(tensor.dtype)
        places = np.flatnonzero(array.view(bits.dtype) == bits)
        if places.size and (is_float(tensor.dtype) or tensor.dtype == "i1"):
            first = [int(index) for index in np.unravel_index(places[0], tensor.shape)]
            return f"output {number} has {places.size} elements that were never written, the first at {first}"
        checks += [demands_for(kernel, {tensor: at}, arrays) for at in _suspects(places, tensor)]

    for demands in checks:
        bounds = bound_primitives(kernel.primitives, demands, arrays, precision)
        for number, (tensor, array) in enumerate(written.items()):
            if tensor in demands and (fault := _first_outside(tensor, array, demands[tensor], bounds[tensor])):
                return f"output {number} {fault}"
    return None


def _suspects(places: np.ndarray, tensor: Tensor) -> list[SubGrid]:
    """An integer may equal the poison by right. Skipped elements come in runs, so those of the longest are checked."""
    if not places.size:
        return []
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    middles = [run[len(run) // 2] for run in sorted(runs, key=len)[-_SUSPECTS:]]
    return [tuple(np.array([index]) for index in np.unravel_index(place, tensor.shape)) for place in middles]


def _first_outside(tensor: Tensor, array: np.ndarray, at: SubGrid, allowed: Interval) -> str | None:
    with np.errstate(invalid="ignore"):
        found = np.asarray(array[np.ix_(*at)], held_as(tensor.dtype))
    wrong = np.argwhere(~allowed.holds(found))
    if not len(wrong):
        return None
    place = tuple(wrong[0])
    position = [int(taken[index]) for taken, index in zip(at, place)]
    expected = " to ".join(dict.fromkeys(f"{end[place]:.8g}" for end in allowed.ends))
    return f"is {found[place]:.8g} at {position}, not {expected} ({len(wrong)} of {found.size} checked are wrong)"
