"""`torch.compile(model, backend="korch")`. Its `options` are the keyword arguments of `korch.optimize`."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from korch.dialects.errors import KorchError
from korch.pipeline.optimize import optimize
from korch.pipeline.runtime import Module
from korch.pipeline.torch_module import refuse_gradients
from korch.pipeline.torch_weights import WatchedWeight, own_memory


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
    module: Module
    weights: Mapping[int, WatchedWeight]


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
        inputs = [args[place] for place in self._inputs]
        key = (
            *map(repr, numbers.values()),
            *(each.shape for each in inputs),
            *((id(args[place]), args[place].shape) for place in self._weights),
        )
        variant = self._variants.get(key)
        if variant is None or not all(each.is_unchanged(args[place]) for place, each in variant.weights.items()):
            variant = self._optimize(key, args, numbers)
        return variant.module(*inputs)

    def _optimize(self, key: Hashable, args: Sequence[Any], numbers: Mapping[int, Any]) -> _Variant:
        self._variants = {
            other: variant
            for other, variant in self._variants.items()
            if other != key and all(each.is_alive for each in variant.weights.values())
        }
        own_memory([args[place] for place in self._weights])
        weights = {place: WatchedWeight(args[place]) for place in self._weights}
        frozen = _Frozen(self._graph, numbers, {place: each.frozen for place, each in weights.items()})
        module = optimize(frozen, [args[place] for place in self._inputs], **self._options)
        self._variants[key] = _Variant(module, weights)
        return self._variants[key]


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
