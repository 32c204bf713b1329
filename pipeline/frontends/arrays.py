"""Shapes and arrays as users give them, made into what a module takes."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.files import check_readable
from korch.pipeline.frontends.model import DYNAMIC, Arrays, Shapes, TensorSpec

# Kernels index with 32 bits.
MAX_ELEMENTS = 2**31 - 1


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Split `NAME=1x128` into the name and the sizes. `NAME=` is a scalar."""
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]{1,18}(x[0-9]{1,18})*)?", sizes):
        raise KorchError(f"malformed shape {text!r}: write it as NAME=1x128")
    return name, tuple(int(size) for size in sizes.split("x") if size)


def format_shape(shape: Iterable[int]) -> str:
    return "x".join("?" if size == DYNAMIC else str(size) for size in shape) or "scalar"


def format_shapes(specs: Sequence[TensorSpec], shapes: Iterable[Iterable[int]]) -> str:
    return ", ".join(f"{spec.name}={format_shape(shape)}" for spec, shape in zip(specs, shapes))


def read_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz archive, by name."""
    check_readable(Path(path))
    if not zipfile.is_zipfile(path):
        raise KorchError(f"{path} is not a whole .npz archive: write one with numpy.savez(path, NAME=array)")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise KorchError(f"cannot read the arrays in {path}: {error}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise KorchError(f"{path} holds {name!r}, which is not an array")
    return arrays


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(want in (size, DYNAMIC) for size, want in zip(shape, declared))


def conform(spec: TensorSpec, array: ArrayLike) -> np.ndarray:
    """`array` as the contiguous array that `spec` describes. Floats may be rounded; nothing else may change."""
    if type(array) is np.ndarray and array.dtype == spec.dtype and array.shape == spec.shape:
        flags = array.flags
        if flags.c_contiguous and flags.aligned:
            return array
    try:
        given = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise KorchError(f"input {spec.name!r} is not an array: {error}") from error
    if not fits(given.shape, spec.shape):
        raise KorchError(
            f"input {spec.name!r} has shape {format_shape(given.shape)}, but the model takes {format_shape(spec.shape)}"
        )
    return np.require(_convert(spec, given), requirements=["C", "A"])


def _convert(spec: TensorSpec, given: np.ndarray) -> np.ndarray:
    if given.dtype == spec.dtype:
        return given
    if given.dtype == np.dtype("V2") and spec.dtype == ml_dtypes.bfloat16:
        return given.view(spec.dtype)  # An .npz archive stores bfloat16 as two plain bytes.
    mismatch = f"input {spec.name!r} is {given.dtype.name}, but the model takes {spec.dtype.name}"
    if not (is_float(given.dtype) or given.dtype.kind in "biu" or given.dtype.kind == spec.dtype.kind == "c"):
        raise KorchError(mismatch)
    with np.errstate(all="ignore"):
        converted = given.astype(spec.dtype, order="C")
    if is_float(spec.dtype) or spec.dtype.kind == "c":
        kept = np.array_equal(np.isfinite(converted), np.isfinite(given))
    else:
        kept = np.array_equal(converted, given)
    if not kept:
        raise KorchError(f"{mismatch}, which cannot hold its values")
    return converted


def given_shapes(names: Sequence[str], shapes: Shapes, inputs: Arrays) -> dict[str, tuple[int, ...]]:
    """The shapes that the user gave, outright or through arrays, for a model whose inputs are `names`."""
    for name in (*shapes, *inputs):
        if name not in names:
            known = ", ".join(map(repr, names)) or "none"
            raise KorchError(f"the model has no input named {name!r}; its inputs are: {known}")
    for name, shape in shapes.items():
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise KorchError(f"malformed shape {shape!r} for input {name!r}: sizes are whole numbers")
    of_arrays = {name: tuple(np.shape(array)) for name, array in inputs.items()}
    return of_arrays | {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def pin(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """`spec` with the shape that the user gave."""
    if not fits(shape, spec.shape):
        raise KorchError(
            f"shape {format_shape(shape)} does not fit input {spec.name!r}, which is {format_shape(spec.shape)}"
        )
    return TensorSpec(spec.name, shape, spec.dtype)


def check_size(what: str, shape: Sequence[int]) -> None:
    if np.prod(shape, dtype=np.float64) > MAX_ELEMENTS:
        raise KorchError(f"{what} has shape {format_shape(shape)}, over the limit of {MAX_ELEMENTS:,} elements")
