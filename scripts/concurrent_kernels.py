"""Times models with parallel branches on this CPU, with groups and without. Both are tuned from one cache."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from demo_model import Builder
from onnx import TensorProto, helper

from korch.dialects.errors import KorchError
from korch.passes.selection.oracle import Oracle
from korch.passes.selection.select import Decision, Select
from korch.pipeline.check.module import Judge
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import Model, load_model
from korch.pipeline.measure import DeviceOracle
from korch.pipeline.passes import PASSES, run_passes
from korch.pipeline.runtime import Module, describe
from korch.pipeline.timing import take_turns
from korch.pipeline.tuner import Settings, Tuner, no_progress, open_tuner


def finish(build: Builder, inputs: dict[str, tuple[int, ...]], output: str) -> onnx.ModelProto:
    specs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
    graph = helper.make_graph(build.nodes, "branches", specs, [result], build.weights)
    return onnx.shape_inference.infer_shapes(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    )


def towers(rows: int, widths: tuple[int, ...] = (128, 128, 96, 64), depth: int = 6) -> onnx.ModelProto:
    """A recommender's towers: an MLP for each input, and one more layer over them all."""
    build, ends = Builder(), []
    for number, width in enumerate(widths):
        x = f"x{number}"
        for _ in range(depth):
            x = build.op("Relu", build.dense(x, width, width))
        ends.append(x)
    output = build.dense(build.op("Concat", *ends, axis=1), sum(widths), 16)
    return finish(build, {f"x{number}": (rows, width) for number, width in enumerate(widths)}, output)


def inception(side: int, blocks: int = 4) -> onnx.ModelProto:
    """Blocks with the four branches of GoogLeNet's, 128 channels wide."""
    build = Builder()

    def conv(x: str, inputs: int, outputs: int, size: int) -> str:
        weights = build.random(outputs, inputs, size, size), build.random(outputs)
        return build.op("Relu", build.op("Conv", x, *weights, pads=[size // 2] * 4))

    x = "x"
    for _ in range(blocks):
        pooled = build.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        branches = [
            conv(x, 128, 32, 1),
            conv(conv(x, 128, 48, 1), 48, 64, 3),
            conv(conv(x, 128, 16, 1), 16, 16, 5),
            conv(pooled, 128, 16, 1),
        ]
        x = build.op("Concat", *branches, axis=1)
    return finish(build, {"x": (1, 128, side, side)}, x)


MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "towers-1": partial(towers, 1),
    "towers-16": partial(towers, 16),
    "inception-7": partial(inception, 7),
    "inception-14": partial(inception, 14),
}


def build(model: Model, tuner: Tuner, groups: bool) -> tuple[Module, Decision]:
    module, decisions = model.module.operation.clone(ip=False).operation, list[Decision]()
    measuring = DeviceOracle(tuner.device, tuner.workers, tuner.cache, math.inf, no_progress)
    select = Select(groups=groups, oracle=Oracle() if tuner.settings.estimate else measuring, observer=decisions.append)
    tuner.device.target.attach(module)
    run_passes(module, [select if kind is Select else kind() for kind in PASSES])
    built = Module(iree_compile(bytecode(module), tuner.device.flags))
    if fault := Judge(model)([np.array(each) for each in built.run(model.samples)]).fault:
        raise KorchError(fault)
    return built, decisions[0]


def compare(name: str, tuner: Tuner, seconds: float) -> None:
    model = load_model(MODELS[name]())
    describe(model.module.operation, model.inputs, model.outputs, tuner.device)
    calls, notes = {}, {}
    for label, groups in ("apart", False), ("grouped", True):
        start = time.monotonic()
        module, decision = build(model, tuner, groups)
        calls[label] = partial(module.run, model.samples)
        predicted_us = sum(choice.latency_us for choice in decision.plan)
        notes[label] = f"{len(decision.plan)} | {time.monotonic() - start:.0f} | {predicted_us:.0f}"
    timings = take_turns(calls, seconds)
    for label, timing in timings.items():
        gain = timings["apart"].median_us / timing.median_us
        print(f"| {name} | {label} | {notes[label]} | {timing.median_us:.0f} | {gain:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--cache", metavar="DIR")
    parser.add_argument("--estimate", action="store_true", help="choose kernels without measuring them")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each module")
    options = parser.parse_args()
    print("| model | kernels | launches | build, s | predicted, us | measured, us | gain |\n" + "| --- " * 7 + "|")
    with open_tuner(find_device("cpu"), Settings(cache=options.cache, estimate=options.estimate)) as tuner:
        for name in options.names:
            compare(name, tuner, options.seconds)


if __name__ == "__main__":
    main()
