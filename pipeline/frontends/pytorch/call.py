"""A call of a PyTorch module, as a function from tensors to tensors."""

import inspect
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch.utils import _pytree as pytree

from korch.dialects.errors import KorchError


def _path_name(path: Sequence[Any]) -> str:
    return ".".join(str(key).strip("[].'") for key in path)


class Arguments:
    """Which tensors a call has, by name. Everything else in it is fixed."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._signature = inspect.signature(module.forward)
        self._positional = len(args)
        leaves, self._tree = self._flatten(args, kwargs)
        self._fixed = {place: leaf for place, (_, leaf) in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        catch_all = {name for name, each in self._signature.parameters.items() if each.kind == each.VAR_KEYWORD}
        self.names = [
            _path_name(path[1:] if path[0].key in catch_all else path)
            for place, (path, _) in enumerate(leaves)
            if place not in self._fixed
        ]

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], pytree.TreeSpec]:
        try:
            bound = self._signature.bind(*args, **dict(sorted(kwargs.items())))
        except TypeError as error:
            raise KorchError(f"the inputs do not fit the model's forward(): {error}") from error
        return pytree.tree_flatten_with_path(dict(bound.arguments))

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        leaves, tree = self._flatten(args, kwargs)
        if tree != self._tree:
            raise KorchError(f"the call differs from the example, whose tensors are: {', '.join(self.names)}")
        for place, value in self._fixed.items():
            path, given = leaves[place]
            if type(given) is not type(value) or given != value:
                raise KorchError(f"the model was optimized for {_path_name(path)}={value!r}")
        return [leaf for place, (_, leaf) in enumerate(leaves) if place not in self._fixed]

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Arguments and keywords, split as the example's were, which an exported program insists on."""
        given = iter(tensors)
        leaves = [
            next(given) if place not in self._fixed else self._fixed[place] for place in range(self._tree.num_leaves)
        ]
        bound = inspect.BoundArguments(self._signature, self._tree.unflatten(leaves))
        keywords = list(zip(self._signature.parameters, bound.args))[self._positional :]
        return bound.args[: self._positional], dict(keywords) | bound.kwargs


class Results:
    """What the last call gave, less its tensors. Pickling finds them in any object, such as a cache of keys."""

    def __init__(self) -> None:
        self._template = b""
        self.names: list[str] = []

    def take_apart(self, value: Any) -> tuple[torch.Tensor, ...]:
        found: dict[int, torch.Tensor] = {}

        class Extractor(cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, torch.Tensor):
                    return None
                found[id(part)] = part
                return list(found).index(id(part))

        template = io.BytesIO()
        Extractor(template).dump(value)
        self._template = template.getvalue()
        paths = {id(leaf): path for path, leaf in pytree.tree_flatten_with_path(value)[0]}
        names = [_path_name(paths.get(key, ())) for key in found]
        self.names = [name if name[:1].isalpha() else f"output{place}" for place, name in enumerate(names)]
        return tuple(found.values())

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> Any:
        return _Inserter(self._template, tensors).load()


class _Inserter(pickle.Unpickler):
    def __init__(self, template: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(template))
        self._tensors = tensors

    def persistent_load(self, place: int) -> torch.Tensor:
        return self._tensors[place]


class Call(torch.nn.Module):
    """`module` with example inputs: a tensor, a sequence of arguments, or a mapping of keyword arguments."""

    def __init__(self, module: torch.nn.Module, examples: Any, keywords: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if isinstance(examples, Mapping):
            args, kwargs = (), dict(examples)
        else:
            args, kwargs = tuple(examples) if isinstance(examples, list | tuple) else (examples,), dict(keywords or {})
        self.module = module
        self.arguments = Arguments(module, args, kwargs)
        examples = self.arguments.tensors(args, kwargs)
        # Export would take one tensor that is given twice for one input.
        self.examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in examples)
        self.results = Results()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.arguments.rebuild(tensors)
        return self.results.take_apart(self.module(*args, **kwargs))
