"""Shapes and arrays from users."""

import ml_dtypes
import numpy as np
import pytest

from korch import KorchError
from korch.pipeline.frontends import TensorSpec, conform, parse_shape, read_arrays


def spec(dtype, shape=(2, 3)):
    return TensorSpec("x", shape, np.dtype(dtype))


def test_shapes():
    assert parse_shape("input_ids=1x128") == ("input_ids", (1, 128))
    assert parse_shape("a=b:0=7") == ("a=b:0", (7,))
    assert parse_shape("scalar=") == ("scalar", ())


@pytest.mark.parametrize("text", ["1x128", "=1", "x=1,128", "x=1x", "x=-1x3", "x=1.5", "x=²"])
def test_malformed_shapes(text):
    with pytest.raises(KorchError, match="NAME=1x128"):
        parse_shape(text)


def test_a_right_array_is_not_copied():
    array = np.zeros((2, 3), np.float32)
    assert conform(spec(np.float32), array) is array
    assert conform(spec(np.float32, (-1, 3)), array) is array


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int32, np.uint8])
def test_other_orders_and_types_are_converted(dtype):
    numbers = np.arange(6).reshape(2, 3)
    for given in (np.asfortranarray(numbers, np.float64), numbers.astype(">i4"), numbers.tolist()):
        array = conform(spec(dtype), given)
        assert array.flags.c_contiguous and array.dtype == dtype
        np.testing.assert_array_equal(array.astype(int), numbers)
    assert conform(spec(dtype, ()), 3).shape == ()


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(np.int64, 0.5), (np.uint8, -1), (np.int32, 2**40), (np.bool_, 2), (np.float16, 1e9), (np.float32, "a")],
)
def test_values_that_would_change_are_refused(dtype, fill):
    with pytest.raises(KorchError, match="input 'x' is"):
        conform(spec(dtype), np.full((2, 3), fill))


def test_archives(tmp_path):
    path = tmp_path / "inputs.npz"
    np.savez(path, **{"a/b:0": np.arange(3), "x": np.ones((2, 3), ml_dtypes.bfloat16)})
    arrays = read_arrays(path)
    assert arrays["a/b:0"].tolist() == [0, 1, 2]
    assert conform(spec(ml_dtypes.bfloat16), arrays["x"]).sum() == 6
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(KorchError, match="not a whole"):
        read_arrays(path)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.array([{}], object))
    with pytest.raises(KorchError, match="allow_pickle"):
        read_arrays(tmp_path / "inputs.npz")
