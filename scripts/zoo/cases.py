"""The paper's case studies as ONNX graphs, at the sizes that they first have in Segformer-B0 512 and Candy 224."""

import numpy as np
import onnx


def _model(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    """`shapes` are those of the weights, which are seeded."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.normal(1 if name.endswith("scale") else 0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def segformer_attention() -> onnx.ModelProto:
    """One head over 128 x 128 tokens, whose keys and values come from a grid of 16 x 16."""
    text = """attention (float[1, 16384, 32] x) => (float[1, 16384, 32] y)
    <int64[4] grid = {1, 32, 128, 128}, int64[3] tokens = {1, 32, 256}, float root = {5.656854}> {
        norm = LayerNormalization(x, norm_scale, norm_bias)
        query = MatMul(norm, query_weights)
        query_add = Add(query, query_bias)
        channels = Transpose<perm = [0, 2, 1]>(norm)
        image = Reshape(channels, grid)
        shrink = Conv<strides = [8, 8]>(image, shrink_weights, shrink_bias)
        flat = Reshape(shrink, tokens)
        few = Transpose<perm = [0, 2, 1]>(flat)
        key_norm = LayerNormalization(few, key_norm_scale, key_norm_bias)
        key = MatMul(key_norm, key_weights)
        key_add = Add(key, key_bias)
        value = MatMul(key_norm, value_weights)
        value_add = Add(value, value_bias)
        keys = Transpose<perm = [0, 2, 1]>(key_add)
        scores = MatMul(query_add, keys)
        scale = Div(scores, root)
        softmax = Softmax(scale)
        mix = MatMul(softmax, value_add)
        output = MatMul(mix, output_weights)
        output_add = Add(output, output_bias)
        [residual] y = Add(output_add, x)
    }"""
    layers = "query", "key", "value", "output"
    return _model(
        text,
        shrink_weights=(32, 32, 8, 8),
        **{f"{name}_weights": (32, 32) for name in layers},
        **{f"{name}_bias": (32,) for name in (*layers, "shrink", "norm", "key_norm")},
        **{f"{name}_scale": (32,) for name in ("norm", "key_norm")},
    )


def candy_norm() -> onnx.ModelProto:
    """What lies between Candy's first two convolutions."""
    text = """norm (float[1, 32, 224, 224] x) => (float[1, 32, 226, 226] y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
        norm = InstanceNormalization(x, scale, bias)
        relu = Relu(norm)
        [pad] y = Pad<mode = "reflect">(relu, pads)
    }"""
    return _model(text, scale=(32,), bias=(32,))


CASES = {case.__name__: case for case in (segformer_attention, candy_norm)}
