"""Whether two sets of outputs agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from korch.pipeline.frontends.arrays import fits, format_shape, is_float
from korch.pipeline.frontends.model import TensorSpec


class Tolerance(NamedTuple):
    overall: float  # For the relative L2 error of an output.
    element: float  # For each element, relative to its own size plus the output's root mean square.


TOLERANCES = {
    "exact": Tolerance(1e-4, 1e-3),
    "tf32": Tolerance(1e-2, 5e-2),
    "f16": Tolerance(2e-2, 1e-1),
    "bf16": Tolerance(8e-2, 3e-1),
}
_PRECISION_OF_TYPE = {"float16": "f16", "bfloat16": "bf16"}
_NOISE_MARGIN = 8
# Masked scores are huge, and must not hide the errors of the elements beside them.
_MASKED = 1e30


@dataclass(frozen=True)
class Agreement:
    error: float  # The worst relative L2 error of an output.
    fault: str | None = None
    reference: str = ""  # What the outputs were compared with.


def loosest(*precisions: str) -> str:
    return max(precisions, key=TOLERANCES.__getitem__)


def compare(
    outputs: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    specs: Sequence[TensorSpec],
    precision: str = "exact",
    noise: Sequence[np.ndarray] | None = None,
) -> Agreement:
    """Floats must be within the tolerance of `precision`, or of their own type, and all else must be equal.

    `noise` says for each element how far rounding alone can move it, and widens the tolerance to match.
    """
    if not len(outputs) == len(expected) == len(specs):
        return Agreement(np.inf, f"there are {len(outputs)} outputs, not {len(expected)}")
    errors, faults = [0.0], []
    for number, (found, wanted, spec) in enumerate(zip(outputs, expected, specs)):
        tolerance = TOLERANCES[loosest(precision, _PRECISION_OF_TYPE.get(spec.dtype.name, "exact"))]
        slack = _NOISE_MARGIN * noise[number] if noise else np.zeros(())
        with np.errstate(all="ignore"):
            error, fault = _compare_output(np.asarray(found), np.asarray(wanted), spec, tolerance, slack)
        errors.append(error)
        faults += [f"output {spec.name!r} {fault}"] if fault else []
    return Agreement(max(errors), faults[0] if faults else None)


def _compare_output(
    found: np.ndarray, wanted: np.ndarray, spec: TensorSpec, tolerance: Tolerance, slack: np.ndarray
) -> tuple[float, str | None]:
    if found.dtype != spec.dtype:
        return np.inf, f"is {found.dtype.name}, not {spec.dtype.name}"
    if found.shape != wanted.shape or not fits(found.shape, spec.shape):
        shape = spec.shape if found.shape == wanted.shape else wanted.shape
        return np.inf, f"has shape {format_shape(found.shape)}, not {format_shape(shape)}"
    rounded = wanted.astype(spec.dtype)
    if not is_float(spec.dtype) and spec.dtype.kind != "c":
        error = _norm(found.astype(np.float64) - rounded) / (_norm(rounded.astype(np.float64)) or 1)
        return error, _first_wrong((found != rounded) & (slack == 0), found, rounded)

    wide = np.complex128 if spec.dtype.kind == "c" else np.float64
    found, rounded = found.astype(wide), rounded.astype(wide)
    is_same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    if fault := _first_wrong(~is_same & ~(np.isfinite(found) & np.isfinite(rounded)), found, rounded):
        return np.inf, fault
    gap, size = np.where(is_same, 0, np.abs(found - rounded)), np.where(np.isfinite(rounded), np.abs(rounded), 0)
    is_masked = (size >= _MASKED) & (size < _MASKED).any()
    gap_norm, norm = _norm(np.where(is_masked, 0, gap)), _norm(np.where(is_masked, 0, size))
    error = gap_norm / (norm or 1)
    slack_norm, root_count = _norm(np.where(is_masked, 0, slack)), np.sqrt(max(found.size, 1))
    if gap_norm > tolerance.overall * norm + slack_norm:
        return error, f"has a relative error of {error:.1e}, over the limit of {tolerance.overall:.0e}"
    allowed = tolerance.element * (size + norm / root_count) + slack + slack_norm / root_count
    return error, _first_wrong(gap > allowed, found, rounded)


def _norm(values: np.ndarray) -> float:
    largest = np.max(np.abs(values), initial=0)
    return float(largest * np.linalg.norm(values / largest)) if largest else 0.0


def _first_wrong(is_wrong: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> str | None:
    if not is_wrong.any():
        return None
    place = tuple(map(int, np.unravel_index(is_wrong.argmax(), found.shape)))
    got, want = (f"{x:.7g}" if isinstance(x, float) else str(x) for x in (found.item(place), wanted.item(place)))
    return f"is {got} at {list(place)}, not {want} ({is_wrong.sum()} of {found.size} elements are wrong)"
