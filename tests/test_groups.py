"""Independent contractions in one launch."""

import json

import cuda_kernels as kernels
import numpy as np
import pytest
from small_models import onnx_model
from typer.testing import CliRunner

import korch
from korch.passes.codegen.generator import Implementation
from korch.passes.codegen.registry import group_generator
from korch.passes.selection.oracle import Oracle, Outcome
from korch.passes.selection.select import Select
from korch.pipeline import trial
from korch.pipeline.cli import app
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import PASSES, run_passes

WIDTHS = {"a": 48, "b": 40, "c": 24}


def towers(depth=2):
    """The first tower's layers all come before the second's, so the members of a group lie far apart."""
    rng, layers, weights = np.random.default_rng(0), [], {}
    for tower, width in WIDTHS.items():
        for layer in range(depth):
            weights[f"w{tower}{layer}"] = rng.standard_normal((width, width), np.float32) / width**0.5
            product = f"h{tower}{layer}"
            layers.append(f"{product} = MatMul({tower}{layer}, w{tower}{layer}) {tower}{layer + 1} = Relu({product})")
    ins, outs = (", ".join(f"float[8, {width}] {name}{at}" for name, width in WIDTHS.items()) for at in (0, depth))
    return onnx_model(f"({ins}) => ({outs})", " ".join(layers), **weights)


def decide(source, **options):
    module, decisions = load_model(source).module.operation, []
    find_device("cpu", threads=2).target.attach(module)
    select = Select(observer=decisions.append, **options)
    run_passes(module, [select if kind is Select else kind() for kind in PASSES])
    return module, decisions[0]


class MadeUp(Oracle):
    """Each kernel takes 10 us alone."""

    measures = True

    def __init__(self, group_us):
        self.group_us, self.group_trials = group_us, []

    def measure(self, trials, *, optional):
        self.group_trials += [each for each in trials if each.kernel.form == "group"]
        return [Outcome(self.latency_us(each), noise=0.001) for each in trials]

    def latency_us(self, each):
        if each.kernel.form == "group":
            return self.group_us(len(each.kernel.members), each.implementation.config)
        return 10.0 * sum(primitive.kind == "linear" for primitive in each.kernel.primitives) ** 2 or 10.0


def sizes(decision):
    return sorted(len(choice.members) or 1 for choice in decision.plan)


@pytest.mark.parametrize("threads", [1, 2, 6])
def test_the_members_are_right_however_their_blocks_are_dealt(threads):
    members = kernels.convolution("f32", 12), kernels.linear_then_norm("f32", 60), kernels.two_layers("f32")
    group, device = kernels.group(*members), find_device("cpu", threads=threads)
    generator = group_generator(device.target)
    config = generator.seeds(group)[-1 if threads == 2 else 0]
    code = trial.build_together([trial.Build(group, Implementation.of(generator.name, config), device, 1)])
    assert trial.run(trial.Run(group, device, 1, code)).failure is None


@pytest.mark.parametrize(
    ("group_us", "expected"),
    [
        (lambda count, _: 7.0 * count, [3, 3]),
        (lambda count, _: {2: 12.0, 3: 25.0}[count], [1, 1, 2, 2]),
        (lambda count, _: 9.0 * count, [1] * 6),
        (lambda *_: None, [1] * 6),
    ],
)
def test_the_binary_program_takes_the_groups_that_measure_fastest(group_us, expected):
    assert sizes(decide(towers(), oracle=MadeUp(group_us))[1]) == expected


def test_a_group_is_tuned_in_company_within_its_ration():
    oracle = MadeUp(lambda count, _: 100.0 if count == 2 else 29.0)
    decide(towers(), oracle=oracle)
    trios = [each.implementation for each in oracle.group_trials if len(each.kernel.members) == 3]
    assert len(set(trios)) == len(trios) > 3 and len(oracle.group_trials) <= 12

    oracle = MadeUp(lambda count, config: 25.0 if config == trios[-1].config else {2: 100.0, 3: 29.0}[count])
    assert [choice.implementation for choice in decide(towers(), oracle=oracle)[1].plan] == [trios[-1]] * 2


def test_groups_can_be_turned_off():
    oracle = MadeUp(lambda *_: 1.0)
    assert sizes(decide(towers(), oracle=oracle, groups=False)[1]) == [1] * 6 and not oracle.group_trials


def test_a_group_is_one_dispatch(tmp_path):
    module, _ = decide(towers(), oracle=MadeUp(lambda *_: 1.0))
    path = tmp_path / "statistics.json"
    flags = ["--iree-scheduling-dump-statistics-format=json", f"--iree-scheduling-dump-statistics-file={path}"]
    iree_compile(bytecode(module), [*find_device("cpu").flags, *flags])
    counts = json.loads(path.read_text())["stream-aggregate"]["execution"]
    assert (counts["dispatch-count"], counts["fill-count"], counts["copy-count"]) == (2, 0, 0)


def test_a_plan_with_groups_is_right_is_explained_and_builds_the_same_module(tmp_path):
    first = korch.optimize(towers(), target="cpu", threads=2, estimate=True, cache=tmp_path)
    assert first.plan["shipped"] == "korch" and first.plan["error"] < 1e-5
    assert {len(kernel["members"]) for kernel in first.plan["kernels"]} == {3}
    assert first.plan["predicted_us"] == pytest.approx(sum(each["latency_us"] for each in first.plan["kernels"]), 1e-3)
    assert "group of 3 independent kernels" in first.report()

    path = tmp_path / "plan.json"
    path.write_text(json.dumps(first.plan))
    assert " group " in CliRunner().invoke(app, ["explain", str(path)]).output
    korch.optimize(towers(), from_plan=path, cache=tmp_path).save(tmp_path / "again.vmfb")
    first.save(tmp_path / "first.vmfb")
    assert (tmp_path / "again.vmfb").read_bytes() == (tmp_path / "first.vmfb").read_bytes()

    for members, message in (3, "no valid 'members'"), ([{}], "a member of kernel 0"), ([], "another model"):
        first.plan["kernels"][0]["members"] = members
        path.write_text(json.dumps(first.plan))
        with pytest.raises(korch.KorchError, match=message):
            korch.optimize(towers(), from_plan=path, cache=tmp_path)
