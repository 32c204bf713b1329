"""Times models with parallel branches on this CPU, with groups and without. Both are tuned from one cache."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
from demo_model import Builder
from onnx import TensorProto, helper
from tables import table

import korch
from korch.pipeline.timing import take_turns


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


def compare(name: str, options: argparse.Namespace) -> Iterator[list[object]]:
    model, rng = MODELS[name](), np.random.default_rng(0)
    shapes = [[dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.input]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    optimize = partial(korch.optimize, model, target="cpu", cache=options.cache, estimate=options.estimate)
    modules = {"apart": optimize(without=["groups"]), "grouped": optimize()}
    timings = take_turns({label: partial(each.run, inputs) for label, each in modules.items()}, options.seconds)
    for label, module in modules.items():
        plan, median_us = module.plan, timings[label].median_us
        launches = len(plan["kernels"]) if plan["shipped"] == "korch" else "stock IREE's"
        times = f"{plan['predicted_us']:.0f}", f"{median_us:.0f}", f"{timings['apart'].median_us / median_us:.2f}x"
        yield [f"{name}, {label}", launches, plan["trials"], *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--cache", metavar="DIR")
    parser.add_argument("--estimate", action="store_true", help="choose kernels without measuring them")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each module")
    options = parser.parse_args()
    rows = [row for name in options.names for row in compare(name, options)]
    print(table(["model", "launches", "trials", "predicted, us", "measured, us", "gain"], rows))


if __name__ == "__main__":
    main()
