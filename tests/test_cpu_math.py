"""Each `math` op of our CPU kernels over its whole range, and accesses that are far away or out of bounds."""

from functools import partial

import numpy as np
import pytest
from bare_kernels import compile_together, elementwise, kernel_of

from korch.dialects.errors import Unsupported
from korch.dialects.expr import axes_of
from korch.dialects.formulas import FORMULAS
from korch.dialects.scalar import apply, convert, load, reduce
from korch.dialects.scalar_ops import SCALAR_OPS
from korch.dialects.tensor import NUMPY_TYPES, Tensor
from korch.passes.codegen.stock import StockGenerator
from korch.passes.target import Target
from korch.pipeline import hal

OPS = [name for name, op in SCALAR_OPS.items() if op.dialect == "math" and op.cost > 1]
CASES = [*((op, dtype) for op in (*OPS, *FORMULAS) for dtype in ("f32", "f64")), ("remf", "f32")]
BINARY = ("powf", "atan2", "remf")
COUNT, EPSILONS = 4099, 8
SPECIAL = [0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 2.5, 2**24, np.pi, np.pi / 2, np.inf, -np.inf, np.nan]
ROWS, COLUMNS = 2**16 + 2, 2**16  # More than 2 ** 32 elements.


@pytest.fixture(scope="module")
def compiled():
    kernels = {
        f"{op}_{dtype}": elementwise(FORMULAS.get(op, partial(apply, op)), COUNT, *[dtype] * (1 + (op in BINARY)))
        for op, dtype in CASES
    }
    for dtype in ("f16", "bf16"):
        kernels[f"narrow_{dtype}"] = elementwise(lambda x, dtype=dtype: convert(x, dtype), COUNT, "f32")
    row, column = axes_of((8, 16))
    chosen = apply("index_cast", load(Tensor(1, (8,), "i64"), [row]), dtype="index")
    kernels["gather"] = kernel_of((8, 16), load(Tensor(0, (5, 16), "f32"), [chosen, column]))
    huge = Tensor(0, (ROWS, COLUMNS), "i8")
    kernels["far_gather"] = kernel_of((8, 16), load(huge, [chosen, column]))
    (row,), (column,) = axes_of([3]), axes_of([COLUMNS], "k")
    kernels["far_sum"] = kernel_of((3,), reduce("addi", load(huge, [row * (ROWS // 2 - 1) + 1, column]), [column]))
    return compile_together(kernels)


def operands(dtype):
    """Normal numbers of every size, many of everyday size, and all pairs of special ones."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.where(rng.random(COUNT) < 0.3, rng.uniform(info.minexp, info.maxexp, COUNT), rng.uniform(-9, 9, COUNT))
    x, y = 2**sizes * rng.choice([-1, 1], COUNT), np.round(rng.normal(0, 3, COUNT) * 2) / 2
    for array, special in zip((x, y), np.meshgrid(SPECIAL, SPECIAL)):
        array[: special.size] = special.ravel()
    return x.astype(dtype), y.astype(dtype)


@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_math_ops_are_right_to_a_few_roundings(compiled, op, dtype):
    arrays, info = operands(NUMPY_TYPES[dtype])[: 1 + (op in BINARY)], np.finfo(NUMPY_TYPES[dtype])
    found = compiled[f"{op}_{dtype}"](*arrays[:: -1 if op == "atan2" else 1])  # Inputs are in the order of first use.
    with np.errstate(all="ignore"):
        meaning = getattr(np, op) if op in FORMULAS else SCALAR_OPS[op].function
        exact = meaning(*(each.astype(np.float64) for each in arrays))
        if op in ("sin", "cos", "tan") and dtype == "f64":
            exact[np.abs(arrays[0]) > 2**48] = np.nan
        # These round an exponent before they raise it.
        growth = np.nan_to_num(np.abs(np.log(np.abs(exact))), posinf=0) * (op in ("powf", "exp2", "erfc", "cbrt"))
        allowed = (EPSILONS + 2 * growth) * float(info.eps) * np.abs(exact) + 4 * float(info.tiny)
        is_same = (found == exact.astype(found.dtype)) | (np.isnan(found) & np.isnan(exact))
        wrong = ~(is_same | (np.isfinite(exact) & (np.abs(found - exact) <= allowed)))
    assert not wrong.any(), [each[wrong][:5] for each in (*arrays, found, exact)]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_narrowing_rounds_to_the_nearest_and_keeps_nan(compiled, dtype):
    x = operands(np.float32)[0]
    x.view(np.uint32)[-4:] = 0x7F800001, 0xFFFFFFFF, 0x3F808000, 0x3F818000
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            compiled[f"narrow_{dtype}"](x).astype("f8"), x.astype(NUMPY_TYPES[dtype]).astype("f8")
        )


@pytest.mark.parametrize("op", ["sin", "powf"])
def test_iree_is_not_given_ops_that_it_gets_wrong(op):
    kernel = elementwise(lambda *xs: apply(op, *xs), 8, *["f32"] * (1 + (op == "powf")))
    with pytest.raises(Unsupported, match=op):
        StockGenerator(Target()).seeds(kernel)


def test_a_bad_index_reads_nothing_outside_its_table(compiled):
    memory = hal.aligned_empty((15, 16), np.dtype("f4"))
    memory[:], memory[5:10] = np.nan, np.arange(5)[:, None]
    indices = np.array([-1, 5, 2, -5, 9, 2**63 - 1, -(2**63), 2**60 + 1])
    np.testing.assert_array_equal(compiled["gather"](indices, memory[5:10])[:, 3], np.clip(indices, 0, 4))


def test_offsets_past_32_bits(compiled, tmp_path):
    table = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(ROWS, COLUMNS))
    rows = np.array([0, 1, 2**15 - 1, 2**15, 2**15 + 1, 2**16 - 1, 2**16, 2**16 + 1])
    table[rows, 3] = np.arange(1, 9)
    assert compiled["far_gather"](rows, table)[:, 3].tolist() == list(range(1, 9))
    assert compiled["far_sum"](table).tolist() == [2, 5, 8]
