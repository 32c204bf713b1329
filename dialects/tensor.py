"""Tensors, and element types by their MLIR names."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

Keep = Callable[[np.ndarray], np.ndarray]  # Gives an equal array that takes no memory until it is read.

INDEX = "index"
NARROW_FLOATS = ("f16", "bf16")
NUMPY_TYPES: dict[str, np.dtype] = {
    "i1": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    INDEX: np.dtype(np.int64),
}


def is_float(dtype: str) -> bool:
    return "f" in dtype


def tensor_type(shape: tuple[int, ...], dtype: str) -> str:
    return f"tensor<{'x'.join([*map(str, shape), dtype])}>"


@dataclass(frozen=True)
class Tensor:
    """A row-major array of static shape. It is `constant` when its value is known at compile time."""

    id: int
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * NUMPY_TYPES[self.dtype].itemsize

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{'w' if self.constant else 't'}{self.id}"
