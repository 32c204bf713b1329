"""Constant masks become formulas of the positions, and other tables stay as they are."""

import numpy as np
import pytest
from random_plans import CPUS, compiled_outputs
from rewritten_models import CPU, Rewritten, normal
from small_models import onnx_model

from korch.pipeline.frontends import load_model

ROWS, COLUMNS = 11, 37
OFFSETS = np.arange(ROWS)[:, None] - np.arange(COLUMNS)
ALMOST = np.where(OFFSETS >= 0, 0.25, 0.5)
ALMOST[7, 30] = 0.25
TABLES = {
    "causal": (np.where(OFFSETS >= 0, 0, -np.inf), True),
    "fractions on a wide band": (np.where((OFFSETS > -20) & (OFFSETS < 3), 0.25, 0.5), True),
    "signed zeros": (np.where(OFFSETS > 0, 0.0, -0.0), True),
    "flags": (OFFSETS < -4, True),
    "one element off": (ALMOST, False),
    "three values": (np.sign(OFFSETS) / 4, False),
    "two bands": (np.where(OFFSETS % 20 == 0, 0.25, 0.5), False),
}


def masked(table):
    signature = f"(float[3, {ROWS}, {COLUMNS}] x) => (float[3, {ROWS}, {COLUMNS}] y)"
    if table.dtype == bool:
        return onnx_model(signature, "n = Neg(x) y = Where(table, x, n)", table=table)
    return onnx_model(signature, "y = Mul(x, table)", table=np.float32(table))


@pytest.mark.parametrize("name", TABLES)
def test_only_a_band_loses_its_table_and_no_bit_changes(name):
    (table, is_band), x = TABLES[name], normal(3, ROWS, COLUMNS)
    model = Rewritten(masked(table), CPU)
    assert any(tensor.constant for each in model.primitives for tensor in each.inputs) != is_band
    wanted = np.where(table, x, -x) if table.dtype == bool else x * np.float32(table)
    assert model(x)[0].tobytes() == wanted.tobytes()


def test_a_cpu_kernel_follows_the_formula():
    table, _ = TABLES["fractions on a wide band"]
    model = load_model(masked(table))
    np.testing.assert_array_equal(compiled_outputs(model, CPUS[0], 0, [])[0], model.samples[0] * np.float32(table))
