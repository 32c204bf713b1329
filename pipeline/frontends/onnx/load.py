"""The steps of importing an ONNX model, in order."""

import functools
from pathlib import Path

import onnx

from korch.dialects.errors import KorchError
from korch.dialects.tensor import Keep
from korch.pipeline.frontends.model import Arrays, Model, Shapes, TensorSpec
from korch.pipeline.frontends.onnx import read
from korch.pipeline.frontends.onnx.emit import live_steps, to_linalg
from korch.pipeline.frontends.onnx.graph import Value
from korch.pipeline.frontends.onnx.ranges import valid_ranges
from korch.pipeline.frontends.onnx.reference import OnnxRunner, departs_from_specification
from korch.pipeline.frontends.onnx.specialize import Specializer
from korch.pipeline.frontends.samples import make_samples


def load_onnx(source: Path | onnx.ModelProto, shapes: Shapes, arrays: Arrays, keep: Keep | None) -> Model:
    if isinstance(source, Path):
        skeleton, weights = read.split_weights(read.parse(source), source, keep)
    else:
        skeleton, weights = read.split_weights(source, None, keep)
    specs = read.pin_inputs(skeleton, weights, shapes, arrays)
    skeleton = read.upgrade(skeleton)

    graph = Specializer(read.default_opset(skeleton))
    inputs = {spec.name: Value(graph.new_name(), spec.shape, spec.dtype) for spec in specs}
    arguments = inputs | {name: graph.constant(array) for name, array in weights.items()}
    results = graph.run(skeleton.graph, [arguments[value.name] for value in skeleton.graph.input])
    outputs = []
    for declared, result in zip(skeleton.graph.output, results):
        if not isinstance(result, Value):
            raise KorchError(f"output {declared.name!r} is not a tensor: sequences and optionals are not supported")
        outputs.append(TensorSpec(declared.name, result.shape, result.dtype))
    steps = live_steps(graph.steps, results)
    module = to_linalg(steps, list(inputs.values()), results, graph.opset)

    ranges = valid_ranges(steps)
    samples = make_samples(specs, arrays, {name: ranges[value] for name, value in inputs.items() if value in ranges})
    runner = OnnxRunner(source, list(inputs))
    peers = {"onnxruntime": functools.partial(runner.peer, samples)}
    if departs_from_specification(skeleton.graph.node, samples):
        return Model(module, specs, tuple(outputs), samples, runner.answer_by_specification, "onnx.reference", peers)
    return Model(module, specs, tuple(outputs), samples, runner.answer, "onnxruntime", peers)
