import json

import numpy as np
import pytest
from small_models import onnx_model

from korch.passes.selection.select import Select
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import PASSES, run_passes


@pytest.mark.parametrize("generator", ["vector", "iree"])
def test_each_chosen_kernel_is_one_dispatch_with_no_fill_or_copy(generator, tmp_path):
    rng = np.random.default_rng(0)
    source = onnx_model(
        "(float[1, 4, 10, 10] x) => (float[1, 8, 8, 8] y)",
        "c = Conv(x, w, b)  r = Relu(c)  y = Softmax<axis=1>(r)",
        w=rng.standard_normal((8, 4, 3, 3), np.float32),
        b=np.ones(8, np.float32),
    )
    model, device, decisions = load_model(source), find_device("cpu"), []
    module = model.module.operation
    device.target.attach(module)
    select = Select(generator=generator, observer=decisions.append)
    run_passes(module, [select if kind is Select else kind() for kind in PASSES])

    path = tmp_path / "statistics.json"
    flags = ["--iree-scheduling-dump-statistics-format=json", f"--iree-scheduling-dump-statistics-file={path}"]
    iree_compile(bytecode(module), [*device.flags, *flags])
    counts = json.loads(path.read_text())["stream-aggregate"]["execution"]
    assert (counts["dispatch-count"], counts["fill-count"], counts["copy-count"]) == (len(decisions[0].plan), 0, 0)
