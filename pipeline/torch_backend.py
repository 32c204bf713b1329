"""`torch.compile(model, backend="korch")`. Its `options` are the keyword arguments of `korch.optimize`."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from korch.dialects.errors import KorchError
from korch.pipeline.optimize import optimize
from korch.pipeline.torch_module import TorchModule, refuse_gradients
from korch.pipeline.torch_weights import WatchedWeights, own_memory


class _Frozen(torch.nn.Module):
    """A graph with all its arguments fixed but the tensors that are no weights."""

    def __init__(
        self, graph: torch.fx.GraphModule, numbers: Mapping[int, Any], weights: Mapping[int, torch.Tensor]
    ) -> None:
        super().__init__()
        self.graph, self._numbers, self._weight_places = graph, dict(numbers), list(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight{place}", weight)

    def forward(self, *inputs: torch.Tensor) -> Any:
        fixed = self._numbers | {place: getattr(self, f"weight{place}") for place in self._weight_places}
        given = iter(inputs)
        return self.graph(
            *(next(given) if place not in fixed else fixed[place] for place in range(len(fixed) + len(inputs)))
        )


@dataclass(frozen=True)
class _Variant:
    module: TorchModule
    weights: WatchedWeights


class CompiledGraph:
    """Optimizes a graph at its first call, and again for new shapes, another model's weights, or changed ones."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._variants: dict[Hashable, _Variant] = {}
        # The places of the arguments of each kind.
        self._numbers: list[int] = []
        self._weights: list[int] = []
        self._inputs: list[int] = []
        for place, (node, example) in enumerate(zip(graph.graph.find_nodes(op="placeholder"), examples)):
            if not isinstance(example, torch.Tensor) or _is_python_float(node):
                self._numbers.append(place)
            else:
                (self._weights if _is_weight(node, example) else self._inputs).append(place)

    def __call__(self, *args: Any) -> Any:
        refuse_gradients(args)
        numbers = {place: _number(args[place]) for place in self._numbers}
        inputs, weights = [args[place] for place in self._inputs], [args[place] for place in self._weights]
        key = (*map(repr, numbers.values()), *(each.shape for each in inputs), *map(id, weights))
        variant = self._variants.get(key)
        if variant is None or not variant.weights.are_unchanged(weights):
            self._variants = {
                other: each for other, each in self._variants.items() if other != key and each.weights.are_alive
            }
            variant = self._variants[key] = self._optimize(inputs, weights, numbers)
        return variant.module.on_tensors(inputs)

    def _optimize(self, inputs: list[torch.Tensor], weights: list[torch.Tensor], numbers: dict[int, Any]) -> _Variant:
        own_memory(weights)
        watched = WatchedWeights(weights)
        frozen = _Frozen(self._graph, numbers, dict(zip(self._weights, watched.frozen)))
        return _Variant(cast(TorchModule, optimize(frozen, inputs, **self._options)), watched)


def _is_weight(node: torch.fx.Node, example: torch.Tensor) -> bool:
    is_buffer = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return isinstance(example, torch.nn.Parameter) or is_buffer


def _is_python_float(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that has changed between calls as a tensor, of which the graph takes the `item()`."""
    return bool(node.users) and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _number(value: Any) -> Any:
    """A NumPy scalar has an `item()` too, and a `repr` with all its digits."""
    return np.asarray(value.item())[()] if isinstance(value, torch.Tensor) else value


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`mode` is taken and ignored, because korch always tunes."""
    known = [name for name, each in inspect.signature(optimize).parameters.items() if each.kind == each.KEYWORD_ONLY]
    if unknown := set(options or ()) - set(known):
        raise KorchError(f"korch has no option '{min(unknown)}'; its options are: {', '.join(known)}")
    if not graph.graph.output_node().all_input_nodes:
        return graph.forward  # It only has effects, such as entering `no_grad`.
    return CompiledGraph(graph, examples, options or {}).__call__
