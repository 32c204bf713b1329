import copy
import html
import json
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from small_models import onnx_model
from test_several_shapes import tool

from korch.passes.selection.problem import Option
from korch.passes.selection.runner_up import Swap, best_without
from korch.pipeline.report.folding import Run, fold
from korch.pipeline.report.page import render
from korch.pipeline.report.roofline import Roofline

NAME = '</title></svg><img src=x id="injected">{{7*7}}[red]\x1b[2J'
LAYERS = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    body = " ".join(f"h{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(h{i})" for i in range(LAYERS))
    weights = {f"w{i}": rng.standard_normal((64, 64), np.float32) / 8 for i in range(LAYERS)}
    model = onnx_model("(float[8, 64] x0) => (float[8, 64] y)", f"{body} y = Softmax(x{LAYERS})", **weights)
    model.graph.node[0].name = NAME
    onnx.save(model, folder / "model.onnx")
    files = {"output": "out.vmfb", "plan": "plan.json", "report": "report.html", "cache": "cache"}
    flags = [f"--{option}={folder / name}" for option, name in files.items()]
    done = tool("korch", "optimize", folder / "model.onnx", "--target=cpu", "--estimate", *flags)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def plan(folder):
    return json.loads((folder / "plan.json").read_text())


def in_browser(page, folder, script):
    """What a script gives on the page. The page's policy allows no script, so the test's copy goes without it."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    probe = (
        f"<script>onload = () => {{ document.body.textContent = JSON.stringify((() => {{ {script} }})()) }}</script>"
    )
    (folder / "probe.html").write_text(re.sub("<meta http-equiv[^>]*>", "", page, count=1) + probe)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=1400,900"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")  # The browser looks up no host of its own either.
    command = ["chromium", *flags, f"--user-data-dir={folder}/profile", "--dump-dom", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


def test_the_plan_has_edges_and_runner_ups_but_no_sources(plan):
    kernels = plan["kernels"]
    assert [each["reads"] for each in kernels[:LAYERS]] == [[], [0], [1], [2]]
    assert any(each["other_cut"] for each in kernels)
    assert sum(plan["fates"].values()) == plan["candidates"] and plan["fates"]["chosen"] == len(kernels)
    assert "vector.fma" not in json.dumps(plan)


def test_the_page_in_a_browser(folder):
    page = (folder / "report.html").read_text()
    script = """
        const all = selector => [...document.querySelectorAll(selector)];
        const shown = () => all("aside").filter(each => each.checkVisibility());
        const click = link => link.dispatchEvent(new MouseEvent("click", {bubbles: true}));
        const atFirst = shown().length;
        click(all("svg a")[0]);
        const heading = shown().map(each => each.querySelector("h2").textContent);
        click(shown()[0].querySelector("a"));
        return {atFirst, heading, source: shown().map(each => each.textContent),
            foreign: all("img, link, [src], [href]:not([href^='#'])").length,
            folds: all(".fold text").map(each => each.textContent),
            overflows: document.documentElement.scrollWidth > innerWidth};"""
    seen = in_browser(page, folder, script)
    assert seen["atFirst"] == 1 and seen["heading"] == [NAME]
    assert len(seen["source"]) == 1 and "executable" in seen["source"][0]
    assert seen["folds"] and seen["foreign"] == 0 and not seen["overflows"]
    assert "every time here is an estimate" in page


def test_1500_primitives_that_never_repeat_stay_legible(folder, plan):
    kernels = [copy.deepcopy(plan["kernels"][0]) for _ in range(300)]
    for number, kernel in enumerate(kernels):
        node = kernel["nodes"][0] | {"op": f"/encoder/layer.{number}/attention/output/dense/MatMul"}
        kernel["nodes"] = [node | {"reads": list(range(place))} for place in range(2 + number % 2 * 6)]
        kernel |= {"key": str(number), "reads": [each for each in (number - 1, number - 40) if each >= 0]}
    page = render([plan | {"kernels": kernels}], {kernels[0]["name"]: lambda: "source"})
    script = """
        const nodes = [...document.querySelectorAll(".node")];
        const width = (node, part) => node.querySelector(part).getBoundingClientRect().width;
        return [nodes.length, nodes.filter(node => width(node, "text") > width(node, "rect")).length];"""
    assert in_browser(page, folder, script) == [1500, 0]


def test_explain(folder, plan):
    done = tool("korch", "explain", folder / "plan.json")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("solver's gap", "runner-up", "GFLOP/s", "chosen"))
    assert "\x1b" not in done.stdout

    del plan["kernels"][0]["nodes"]
    (folder / "damaged.json").write_text(json.dumps(plan))
    done = tool("korch", "explain", folder / "damaged.json")
    assert done.returncode == 1 and "damaged plan" in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("", []),
        ("abc", [Run(0, 3, 1)]),
        ("xaaaay", [Run(0, 1, 1), Run(1, 1, 4), Run(5, 1, 1)]),
        ("xaabaabaabyy", [Run(0, 1, 1), Run(1, 3, 3), Run(10, 1, 2)]),
    ],
)
def test_folding(keys, runs):
    assert fold(keys) == runs


def test_the_runner_up_is_the_cheapest_plan_without_the_kernel():
    options = [Option((), (0,), 5), Option((0,), (1,), 5), Option((), (1,), 8), Option((1,), (2,), 1)]
    assert best_without(options, [2], [2, 3], 0) == Swap([2], [0, 1], 2)
    assert best_without(options, [2], [2, 3], 1) is None


def test_rooflines():
    work = {"multiply_adds": 96_000, "operations": 0, "weight_bytes": 0, "activation_bytes": 0, "is_narrow": False}
    cpu = Roofline.of({"backend": "cpu", "processors": 2, "vector_bytes": 32})
    assert cpu.bound(work) == (1, "arithmetic")
    assert cpu.bound(work | {"weight_bytes": 64_000}) == (2, "memory")
    gpu = Roofline.of({"backend": "cuda", "arch": "sm_80", "processors": 108, "precision": "tf32"})
    assert "155,935 or 311,869 GFLOP/s" in str(gpu)
