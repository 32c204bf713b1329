"""Small ONNX models, and stock IREE's modules for them."""

import numpy as np
import onnx

from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.runtime import describe


def onnx_model(signature, body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> graph {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def dense_layer(rows="4"):
    weights = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    return onnx_model(f"(float[{rows}, 8] x) => (float[{rows}, 16] y)", "h = MatMul(x, w) y = Tanh(h)", w=weights)


def stock_vmfb(source, device=None):
    model, device = load_model(source), device or find_device("cpu")
    describe(model.module.operation, model.inputs, model.outputs, device)
    return iree_compile(bytecode(model.module.operation), device.flags)
