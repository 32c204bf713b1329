"""What lit does not cover: `korch-opt`'s failures, outside rules, and the passes in someone's own PassManager."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.passmanager import PassManager

import korch
from korch.dialects.errors import KorchError
from korch.passes.candidates import Identify
from korch.passes.fission import Fission
from korch.passes.lower import Lower
from korch.passes.options import with_options
from korch.passes.selection.select import Select
from korch.pipeline.opt import run

NEGATE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.map { arith.negf } ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>)
  return %y : tensor<4xf32>
}"""
ROLL_AND_SUM = """
func.func @main(%x: tensor<3x8xf32>, %scale: tensor<3xf32>) -> (tensor<3x8xf32>, tensor<3xf32>) {
  %rolled = "vendor.roll"(%x) {shift = 3} : (tensor<3x8xf32>) -> tensor<3x8xf32>
  %zero = arith.constant dense<0.0> : tensor<3xf32>
  %sum = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x, %scale : tensor<3x8xf32>, tensor<3xf32>) outs(%zero : tensor<3xf32>) {
  ^bb0(%a: f32, %b: f32, %old: f32):
    %term = arith.mulf %a, %b : f32
    %new = arith.addf %old, %term : f32
    linalg.yield %new : f32
  } -> tensor<3xf32>
  return %rolled, %sum : tensor<3x8xf32>, tensor<3xf32>
}"""


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "model.mlir"
    path.write_text(NEGATE)
    return path


def test_the_passes_run_in_a_pass_manager_beside_mlirs_own():
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(NEGATE)
        manager = PassManager("builtin.module")
        for step in (Fission(), Identify(max_primitives=4), Select(), Lower()):
            manager.add(step, name=step.name)
            manager.add("cse")
        manager.run(module.operation)
    assert str(module).count("flow.dispatch") == 1


def test_options_are_parted_by_spaces_or_commas():
    step = with_options(Select, "latencies=0:5,0+1:8,solver=ortools generator='iree'")
    assert (step.latencies, step.solver, step.generator) == ("0:5,0+1:8", "ortools", "iree")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--korch-fission=speed=9"], "has no option 'speed'; its options are: merge"),
        (["--korch-identify=max-primitives=many"], "takes int values, not 'many'"),
        (["--no-such-pass"], "cannot add 'no-such-pass'"),
        (["--pass-pipeline=korch-fission"], "wrapped in its anchor"),
        (["--pass-pipeline=builtin.module(func.func(korch-fission))"], "cannot be nested"),
        (["--pass-pipeline=builtin.module()", "--cse"], "cannot be used with"),
        (["--load-pass-plugin=no_such_module"], "cannot load the extension"),
    ],
)
def test_a_bad_command_line_names_its_fault(source, flags, message):
    with pytest.raises(KorchError, match=message):
        run([str(source), *flags])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (NEGATE.replace("return %y", "return %z"), [], "model.mlir:4:10: error: use of undeclared SSA value"),
        (NEGATE, ["--korch-rewrite=rules=magic"], "error: there is no rewrite called 'magic'"),
        (NEGATE + "// expected-error {{missing}}", ["--verify-diagnostics"], "expected error was not produced"),
        (ROLL_AND_SUM, ["--korch-fission", "--verify-diagnostics"], "model.mlir:3:13: error: unexpected remark"),
    ],
)
def test_an_error_names_its_place_and_leaves_no_output(source, capsys, text, flags, message):
    source.write_text(text)
    output = source.with_name("out.mlir")
    assert run([str(source), *flags, "-o", str(output)]) == 1
    assert message in capsys.readouterr().err
    assert not output.exists()


def test_the_examples_in_the_manual_add_rules_that_give_right_values(source, tmp_path):
    manual = (Path(__file__).parent.parent / "docs" / "extending.md").read_text()
    rules, lowered = tmp_path / "rules.py", tmp_path / "lowered.mlir"
    rules.write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    source.write_text(ROLL_AND_SUM)
    # The table lists only the rewritten way to the sum.
    passes = ["--korch-fission", "--korch-rewrite", "--korch-identify", "--korch-select=latencies=0:1,1+3:1"]
    command = [Path(sys.executable).with_name("korch-opt"), source, f"--load-pass-plugin={rules}", *passes]
    done = subprocess.run(
        [*command, "--korch-lower", "--mlir-print-ir-after=korch-rewrite", "-o", lowered],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert 'rules = ["scale-afterwards"]' in done.stderr

    rng = np.random.default_rng(0)
    x, scale = rng.standard_normal((3, 8), np.float32), rng.standard_normal(3, np.float32)
    rolled, total = korch.optimize(lowered, target="cpu", estimate=True, cache=tmp_path)(x, scale)
    np.testing.assert_array_equal(rolled, np.roll(x, -3, 1))
    np.testing.assert_allclose(total, x.sum(1) * scale, rtol=1e-5)
