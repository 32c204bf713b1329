"""Predicted kernel parameters: the beam search, its training, and the seeds that a run gets."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bare_kernels import elementwise, kernel_of
from small_models import onnx_model

from korch.dialects.expr import axes_of, var
from korch.dialects.scalar import apply, load, reduce
from korch.dialects.tensor import Tensor
from korch.passes.codegen.registry import generators
from korch.passes.target import Target
from korch.passes.tuning.features import features
from korch.passes.tuning.guesses import guesses
from korch.passes.tuning.predictor import Network
from korch.pipeline import measure
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.learning import shipped_predictor
from korch.pipeline.tuner import Settings, open_tuner

SCRIPTS = Path(__file__).parent.parent / "scripts"
SPACE = {"blocks": [1, 3, 9], "unroll": [2, 4, 8]}
SEEDS = [{"rows": rows, "blocks": 3, "unroll": 4} for rows in (6, 4, 5)]


def matmul(m, n, k):
    (row, column), step = axes_of((m, n)), var("r0", k)
    left, right = load(Tensor(0, (m, k), "f32"), [row, step]), load(Tensor(1, (k, n), "f32"), [step, column])
    return kernel_of((m, n), reduce("addf", apply("mulf", left, right), [step]))


def described(rows):
    return features(matmul(rows, 64, 64), generators(Target())["vector"], {})


def made_up_entry(rows, model):
    """The second tile is best. A tall kernel wants more blocks, and a short one fewer."""
    best = {"rows": 4, "blocks": 9 if rows > 200 else 1, "unroll": 8}
    grid = guesses(SEEDS, SPACE, lambda _: True)
    timings = [{"latency_us": 100 + 6 * len(best.items() - each.config.items()), "noise": 0.01} for each in grid]
    listed = [{**each._asdict(), "code": code} for code, each in enumerate(grid)]
    names = {"model": model, "backend": "cpu", "generator": "vector"}
    return {**names, "features": described(rows), "space": SPACE, "guesses": listed, "sessions": [timings] * 2}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for number, rows in enumerate([8, 12, 16, 24, 32, 48, 1024, 1536, 2048, 3072, 4096, 6144]):
        (folder / f"{rows}.json").write_text(json.dumps(made_up_entry(rows, f"model{number % 2}")))
    return folder


def script(name, *arguments):
    return subprocess.check_output([sys.executable, SCRIPTS / name, *arguments], text=True)


def test_a_trained_network_finds_the_best_for_new_shapes_within_the_limits(table, tmp_path):
    printed = script("train_predictor.py", table, f"--output={tmp_path}/out.json")
    assert "| the generator's seeds | 0%, 1.180 | 0%, 1.120 |" in printed
    assert "| the network's guesses | 100%, 1.000 |" in printed
    network = Network(**json.loads((tmp_path / "out.json").read_text())["families"]["cpu:vector"])
    for rows, blocks in (20, 1), (2500, 9):
        first, *_ = network.best_guesses(described(rows), SEEDS, SPACE, lambda _: True)
        assert first.config == {"rows": 4, "blocks": blocks, "unroll": 8}
    limited = network.best_guesses(described(2500), SEEDS, SPACE, lambda config: config["unroll"] < 8)
    assert [guess.config["unroll"] < 8 for guess in limited] == [True] * 3


def test_searches_are_compared_at_equal_cost(table):
    rows = [line.split(" | ") for line in script("compare_searches.py", table).splitlines()]
    _, droplet, random, _ = next(row for row in rows if row[0] == "| 10")
    assert droplet == "1.000, 100%" != random


@pytest.mark.parametrize("target", [Target(), Target(processors=64, vector_bytes=64, registers=32)], ids=str)
@pytest.mark.parametrize("sizes", [(1, 1000, 512), (77, 768, 768), (3136, 24, 3), (2, 2, 2)], ids=str)
def test_guesses_are_valid_and_follow_the_first_seed(target, sizes):
    kernel, generator = matmul(*sizes), generators(target)["vector"]
    own, seeds = generator.seeds(kernel), shipped_predictor().seeds(kernel, generator)
    assert seeds[0] == own[0] and any(seed not in own for seed in seeds)
    assert all(generator.is_valid(kernel, seed) and seeds.count(seed) == 1 for seed in seeds)
    assert {(seed["rows"], seed["vectors"]) for seed in seeds} == {(seed["rows"], seed["vectors"]) for seed in own}


def test_other_forms_and_generators_keep_their_seeds():
    squares = elementwise(lambda x: apply("mulf", x, x), 4096, "f32")
    cpu, gpu = generators(Target()), generators(Target("cuda", "sm_90", 132))
    for kernel, generator in (squares, cpu["vector"]), (squares, cpu["iree"]), (matmul(64, 64, 64), gpu["triton"]):
        assert shipped_predictor().seeds(kernel, generator) == generator.seeds(kernel)


def test_each_part_that_is_left_out_takes_its_trials_with_it(tmp_path, monkeypatch):
    model = onnx_model("(float[256, 64] x) => (float[256, 96] y)", "y = MatMul(x, w)", w=np.ones((64, 96), np.float32))
    monkeypatch.setattr(measure.DeviceOracle, "measure", lambda _, trials, optional: answer(trials))

    def answer(trials):
        tried.update((trial.kernel.key, trial.implementation) for trial in trials)
        return [measure.Outcome(math.pi) for _ in trials]

    def trials_without(*parts):
        tried.clear()
        with open_tuner(find_device("cpu"), Settings(cache=str(tmp_path), without=parts)) as tuner:
            tuner.lower(load_model(model).module.operation)
        return set(tried)

    tried = set()
    neither, predicted = trials_without("droplet", "predictor"), trials_without("droplet")
    assert predicted - neither
    assert predicted < trials_without()
