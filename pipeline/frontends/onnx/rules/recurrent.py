"""RNN, GRU and LSTM, unrolled over their static length."""

from collections.abc import Callable
from dataclasses import dataclass

from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule

Activation = Callable[[Value], Value]
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
PLAIN_ACTIVATIONS = {"relu", "sigmoid", "softplus", "softsign", "tanh"}


@dataclass(frozen=True)
class Cell:
    """One direction of a layer. A step takes the input's share of the gates and the state, and gives the state."""

    build: Builder
    node: Node
    weights: Value  # From the hidden state to the gates.
    bias: Value
    peepholes: Value | None
    activations: list[Activation]

    def parts(self, x: Value, count: int) -> list[Value]:
        return self.build.apply(Node("Split", [x], {"axis": -1}, count))

    def activate(self, index: int, x: Value) -> Value:
        limit = self.node.get("clip")
        return self.activations[index](x if limit is None else self.build.Clip(x, -limit, limit))

    def rnn(self, gates: Value, hidden: Value) -> list[Value]:
        return [self.activate(0, self.build.Add(gates, self.build.Gemm(hidden, self.weights, self.bias)))]

    def gru(self, gates: Value, hidden: Value) -> list[Value]:
        build = self.build
        own, recurrent = self.parts(gates, 3), self.parts(build.Gemm(hidden, self.weights, self.bias), 3)
        update, reset = (self.activate(0, build.Add(own[gate], recurrent[gate])) for gate in range(2))
        if self.node.get("linear_before_reset"):
            carried = build.Mul(reset, recurrent[2])
        else:
            carried = build.Gemm(build.Mul(reset, hidden), self.parts(self.weights, 3)[2], self.parts(self.bias, 3)[2])
        fresh = self.activate(1, build.Add(own[2], carried))
        return [build.Add(build.Mul(build.Sub(1, update), fresh), build.Mul(update, hidden))]

    def lstm(self, gates: Value, hidden: Value, memory: Value) -> list[Value]:
        build = self.build
        sums = self.parts(build.Add(gates, build.Gemm(hidden, self.weights, self.bias)), 4)

        def gate(index: int, seen: Value) -> Value:
            if self.peepholes is None:
                return self.activate(0, sums[index])
            return self.activate(0, build.Add(sums[index], build.Mul(self.parts(self.peepholes, 3)[index], seen)))

        write = gate(0, memory)
        keep = build.Sub(1, write) if self.node.get("input_forget") else gate(2, memory)
        memory = build.Add(build.Mul(keep, memory), build.Mul(write, self.activate(1, sums[3])))
        return [build.Mul(gate(1, memory), self.activations[2](memory)), memory]


@rule(*DEFAULT_ACTIVATIONS)
def recurrent_layer(build: Builder, node: Node) -> list[Value]:
    layout = node.get("layout", 0)
    directions = [_run(build, node, direction) for direction in range(node.inputs[1].shape[0])]
    sequences, *states = zip(*directions)
    return [build.stack(sequences, 1 + layout), *(build.stack(state, layout) for state in states)]


def _run(build: Builder, node: Node, direction: int) -> list[Value]:
    """The hidden state at every time, then the final state, for one direction."""

    def operand(index: int, axis: int = 0) -> Value | None:
        return build.unstack(node.inputs[index], axis)[direction] if node.input(index) else None

    def zeros(*shape: int) -> Value:
        return build.Expand(build.constant(0, x.dtype), shape)

    x, lengths, time_axis = node.inputs[0], node.input(4), node.get("layout", 0)
    _, gate_count, hidden_size = node.inputs[2].shape
    input_bias, hidden_bias = build.apply(Node("Split", [operand(3) or zeros(2 * gate_count)], {}, 2))
    cell = Cell(build, node, build.Transpose(operand(2)), hidden_bias, operand(7), _activations(build, node, direction))
    step = getattr(cell, node.op_type.lower())
    initial = [operand(index, time_axis) for index in ((5, 6) if node.op_type == "LSTM" else (5,))]
    state = [value or zeros(x.shape[1 - time_axis], hidden_size) for value in initial]
    gates = build.unstack(build.Add(build.MatMul(x, build.Transpose(operand(1))), input_bias), time_axis)
    order = -1 if direction or node.get("direction") == "reverse" else 1
    outputs = []
    for time in range(len(gates))[::order]:
        following = step(gates[time], *state)
        output = following[0]
        if lengths:
            running = build.Less(time, build.reshape(lengths, [-1, 1]))
            following = [build.Where(running, new, old) for new, old in zip(following, state)]
            output = build.Where(running, output, 0)
        state = following
        outputs.append(output)
    return [build.stack(outputs[::order], time_axis), *state]


def _activations(build: Builder, node: Node, direction: int) -> list[Activation]:
    defaults = DEFAULT_ACTIVATIONS[node.op_type]
    names = [name.decode() for name in node.get("activations", [])] or defaults * 2
    for name in names:
        if name.lower() not in PLAIN_ACTIVATIONS:
            raise NotImplementedError(f"the activation {name!r} is not supported")
    return [getattr(build, name.capitalize()) for name in names[direction * len(defaults) :]]
