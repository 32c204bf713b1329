"""Writes BERT-Mini (4 layers, 256 wide) with seeded weights, for 128 tokens: python demo_model.py OUT.onnx."""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LAYERS, WIDTH, HEADS, TOKENS, VOCABULARY = 4, 256, 4, 128, 30522


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._rng = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: object) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: object, dtype: type = np.float32) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape: int, mean: float = 0) -> str:
        return self.constant(self._rng.normal(mean, 0.05, shape))

    def dense(self, x: str, rows: int, columns: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.random(rows, columns)), self.random(columns))

    def add_and_norm(self, x: str, y: str) -> str:
        scale, bias = self.random(WIDTH, mean=1), self.random(WIDTH)
        return self.op("LayerNormalization", self.op("Add", x, y), scale, bias, epsilon=1e-12)

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def attention(self, x: str, mask_bias: str) -> str:
        def heads(*order: int) -> str:
            return self.op("Transpose", self.reshape(self.dense(x, WIDTH, WIDTH), 1, TOKENS, HEADS, -1), perm=order)

        scores = self.op("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1))
        scores = self.op("Add", self.op("Mul", scores, self.constant((WIDTH / HEADS) ** -0.5)), mask_bias)
        mixed = self.op("MatMul", self.op("Softmax", scores), heads(0, 2, 1, 3))
        return self.dense(self.reshape(self.op("Transpose", mixed, perm=(0, 2, 1, 3)), 1, TOKENS, WIDTH), WIDTH, WIDTH)


def bert() -> onnx.ModelProto:
    build = Builder()
    is_padding = build.op("Sub", build.constant(1), build.op("Cast", "attention_mask", to=TensorProto.FLOAT))
    mask_bias = build.op("Mul", is_padding, build.constant(np.finfo(np.float32).min))
    words = build.op("Gather", build.random(VOCABULARY, WIDTH), "input_ids")
    x = build.add_and_norm(words, build.random(TOKENS, WIDTH))
    for _ in range(LAYERS):
        x = build.add_and_norm(x, build.attention(x, mask_bias))
        hidden = build.op("Gelu", build.dense(x, WIDTH, 4 * WIDTH))
        x = build.add_and_norm(x, build.dense(hidden, 4 * WIDTH, WIDTH))
    build.op("Identity", x, output="hidden_states")

    names = ("input_ids", "attention_mask")
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, (1, TOKENS)) for name in names]
    outputs = [helper.make_tensor_value_info("hidden_states", TensorProto.FLOAT, (1, TOKENS, WIDTH))]
    graph = helper.make_graph(build.nodes, "bert_mini", inputs, outputs, build.weights)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])


if __name__ == "__main__":
    onnx.save(bert(), sys.argv[1])
