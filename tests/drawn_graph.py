"""An ONNX graph that works out its own answers as it is built, in float64 and with none of korch's code.

Each value is also computed a few times with noise of the size of its roundings. How far those runs stray is the
tolerance, so cancellation and overflow need no rules of their own.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

NOISY_RUNS = 6
MARGIN = 8
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype):
    return dtype.kind == "f" or dtype == BFLOAT16


def held(array):
    return array.astype(np.float64) if is_float(array.dtype) else array


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: np.dtype
    runs: list  # The exact one first.

    @property
    def shape(self):
        return self.runs[0].shape

    @property
    def is_exact(self):
        return all(np.array_equal(run, self.runs[0], equal_nan=True) for run in self.runs[1:])

    @property
    def is_finite(self):
        return all(np.isfinite(run).all() for run in self.runs)

    def fault(self, found):
        """How `found` is wrong, or None."""
        exact, runs = self.runs[0], np.stack(self.runs)
        if found.shape != exact.shape:
            return f"{self.name} has shape {found.shape}, not {exact.shape}"
        with np.errstate(all="ignore"):
            found = held(found.astype(self.dtype))
            is_right = (found == exact) | (np.isnan(found) & np.isnan(exact))
            if is_float(self.dtype):
                gaps = np.where((runs == exact) | (np.isnan(runs) & np.isnan(exact)), 0, np.abs(runs - exact))
                spread = gaps.max(0)
                rounding = float(ml_dtypes.finfo(self.dtype).eps) * np.abs(exact) * (spread > 0)
                is_right |= ~np.isfinite(spread) | (np.abs(found - exact) <= MARGIN * spread + rounding)
        if is_right.all():
            return None
        place = tuple(map(int, np.argwhere(~is_right)[0]))
        return f"{self.name}{list(place)} is {found[place]}, not {exact[place]} ({(~is_right).sum()} of {found.size})"


class DrawnGraph:
    def __init__(self, prefix, seed):
        self.prefix, self.rng = prefix, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.outputs = [], {}, {}, []
        self._count = 0

    def __str__(self):
        arrays = {**self.inputs, **self.constants}
        lines = [f"{name}: {x.dtype}{list(x.shape)} {x.tolist() if x.size < 9 else ''}" for name, x in arrays.items()]
        return "\n".join([*lines, *self.nodes, f"return {', '.join(value.name for value in self.outputs)}"])

    def _name(self, letter):
        self._count += 1
        return f"{self.prefix}{letter}{self._count}"

    def given(self, array, *, constant=False):
        name, array = self._name("w" if constant else "x"), np.asarray(array)
        (self.constants if constant else self.inputs)[name] = array
        return Value(name, array.dtype, [held(array)] * (1 + NOISY_RUNS))

    def ints(self, values):
        return self.given(np.array(values, np.int64), constant=True)

    def node(self, op, operands, function, *, dtype=None, size=None, mixes=False):
        """`size` gives, from the result and the operands, what rounding errors are relative to. Else there are none.

        An op that `mixes` may be rewritten to group its terms otherwise, which decides between NaN and infinity.
        """
        name, dtype = self._name("v"), np.dtype(dtype or operands[0].dtype)
        self.nodes.append(f"{name} = {op}({', '.join(each.name if each else '' for each in operands)})")
        runs = []
        for number, arrays in enumerate(zip(*(each.runs for each in operands if each))):
            with np.errstate(all="ignore"):
                result = np.asarray(function(*arrays))
                if not is_float(dtype):
                    result = result.astype(dtype)
                elif number and size:
                    result = self._rounded(result, size(result, *arrays), dtype, flushes=number % 2)
                    if mixes and np.isinf(arrays[0]).any():
                        result = np.where(np.isfinite(result), result, (np.nan, np.inf, -np.inf)[number % 3])
            runs.append(result.astype(np.float64) if is_float(dtype) else result)
        return Value(name, dtype, runs)

    def _rounded(self, result, size, dtype, flushes):
        info = ml_dtypes.finfo(dtype)
        noise = float(info.eps) * np.nan_to_num(size, posinf=0) * self.rng.normal(0, 1.5, result.shape)
        noisy = held(np.asarray(result + noise).astype(dtype))
        is_tiny = (np.abs(result) < float(info.smallest_normal)) & (result != 0)
        return np.where(is_tiny, 0 if flushes else np.copysign(float(info.smallest_normal), result), noisy)

    def linear(self, op, operands, function, *, mixes=False):
        """A node whose errors are relative to the sum of its terms' sizes."""

        def size(result, *arrays):
            terms = function(*(np.abs(each) if is_float(each.dtype) else each for each in arrays))
            return terms * math.log2(2 + arrays[0].size / max(result.size, 1))

        return self.node(op, operands, function, size=size, mixes=mixes)
