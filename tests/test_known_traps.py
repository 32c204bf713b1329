"""The kinds of model that compilers get wrong, through the whole pipeline."""

from dataclasses import replace

import pytest
from onnx import compose
from onnx_cases import CASES

import korch
from korch.pipeline.frontends import load_model


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All cases side by side in one model, to pay for workers and compilers once."""
    cases = {name: make() for name, make in CASES.items()}
    source, *others = (compose.add_prefix(case.model, f"{name}_") for name, case in cases.items())
    for other in others:
        for field in ("node", "input", "output", "initializer"):
            getattr(source.graph, field).extend(getattr(other.graph, field))
    inputs = {f"{name}_{each}": array for name, case in cases.items() for each, array in case.inputs.items()}
    # Neither onnxruntime nor ONNX's evaluator gets all of them right.
    answers = [answer for case in cases.values() for answer in case.answers.values()]
    model = replace(load_model(source, inputs=inputs), reference=lambda _: answers)
    module = korch.optimize(model, target="cpu", estimate=True, cache=tmp_path_factory.mktemp("cache"))
    assert module.plan["shipped"] == "korch" and module.plan["rewrites"] == "all"
    return dict(zip((spec.name for spec in module.outputs), module(**inputs)))


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_right(results, name):
    case = CASES[name]()
    case.check([results[f"{name}_{output}"] for output in case.answers])
