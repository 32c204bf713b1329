import shutil

import numpy as np
import pytest
from test_several_shapes import W, arrays, assert_right, model, stock_run

import korch
from korch.dialects import constants
from korch.pipeline.compiler import bytecode
from korch.pipeline.contest import Contest
from korch.pipeline.weights import WeightStore


@pytest.fixture(scope="module")
def vmfb(tmp_path_factory):
    """Both our module and stock IREE's are built and timed, and neither's weights reach a compiler or hex text."""
    folder, compile_one, sizes = tmp_path_factory.mktemp("large"), Contest.compile, []

    def recording(self, source, *options):
        sizes.append(len(bytecode(source.module)))
        return compile_one(self, source, *options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Contest, "compile", recording)
        patch.delattr(constants, "_resource_bytes")
        options = {"target": "cpu", "budget": 0, "cache": folder / "cache", "max_embedded_bytes": W.nbytes - 1}
        module = korch.optimize(model(), shapes={"x": (4, 256)}, **options)
    assert len(sizes) == 2 and max(sizes) < W.nbytes / 4
    assert module.plan["stock_us"] and not module.plan["korch_note"]
    assert "x as long" in module.report()
    module.save(folder / "out.vmfb")
    return folder / "out.vmfb"


def test_the_weights_lie_beside_the_module(vmfb):
    assert vmfb.stat().st_size < W.nbytes / 4
    assert_right(korch.load(vmfb)(*arrays(4)), 4)
    assert_right(stock_run(vmfb, 4, f"--parameters={vmfb.with_suffix('.irpa')}"), 4)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "keeps its weights in a file beside it"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:9999] + bytes(8) + data[10007:], "damaged"),
        (lambda data: b"something else", "not an .irpa"),
    ],
)
def test_a_missing_or_damaged_archive_is_refused(vmfb, tmp_path, damage, cause):
    copy = shutil.copy(vmfb, tmp_path)
    if damage:
        (tmp_path / "out.irpa").write_bytes(damage(vmfb.with_suffix(".irpa").read_bytes()))
    with pytest.raises(korch.KorchError, match=cause):
        korch.load(copy)


def test_the_store_holds_equal_weights_once():
    store, given = WeightStore(), [W[:rows] for rows in (5, 256, 7, 5)]
    kept = [store.keep(array) for array in given]
    for array, copy in zip(given, kept):
        np.testing.assert_array_equal(array, copy)
    kept[0][0, 0] = 9
    assert kept[3][0, 0] == 9
