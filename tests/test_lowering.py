import json

import numpy as np
import pytest
from small_models import onnx_model

from korch.dialects.expr import axes_of, var
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import apply, const, load, reduce
from korch.dialects.tensor import Tensor
from korch.passes.candidates.forming import place
from korch.passes.codegen.generator import Implementation
from korch.passes.selection.select import Select
from korch.pipeline import trial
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


def test_a_last_row_reads_the_kernels_own_output_only_after_it_is_written():
    # No loop surrounds the load of the ninth row, so nothing but its block keeps it from being hoisted.
    x, doubled, totals = Tensor(0, (9, 8), "f32"), Tensor(1, (9, 8), "f32"), Tensor(2, (9,), "f32")
    (row, column), k = axes_of(x.shape), var("k", 8)
    primitives = [
        Primitive(doubled, apply("mulf", load(x, (row, column)), const(2, "f32"))),
        Primitive(totals, reduce("addf", load(doubled, (row, k)), [k])),
    ]
    kernel, device = place(primitives, [doubled, totals]).kernel, find_device("cpu", threads=2)
    config = {"rows": 4, "vectors": 1, "unroll": 1, "row_blocks": 2, "column_blocks": 1, "columns_first": 0}
    code = trial.build_together([trial.Build(kernel, Implementation.of("vector", config), device, 1)])
    assert trial.run(trial.Run(kernel, device, 1, code)).failure is None
