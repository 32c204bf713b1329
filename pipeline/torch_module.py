"""`korch.optimize` for PyTorch: the result is called as the model is, with tensors in and out."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.pytorch.call import Call
from korch.pipeline.frontends.pytorch.tensors import to_numpy, to_torch
from korch.pipeline.optimized import Optimized


def refuse_gradients(values: Iterable[Any]) -> None:
    if torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in values):
        raise KorchError("this call needs gradients, and korch does inference only: call it under torch.no_grad()")


class TorchModule(Optimized):
    """Tensors give what the model would give. NumPy arrays give arrays, as with any other module."""

    def __init__(self, optimized: Optimized, call: Call) -> None:
        vars(self).update(vars(optimized))
        self._arguments, self._results = call.arguments, call.results

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if not tensors and self.inputs:
            return super().__call__(*args, **kwargs)
        refuse_gradients(tensors)
        return self.on_tensors(self._arguments.tensors(args, kwargs))

    def on_tensors(self, given: Sequence[Any]) -> Any:
        """The model's result for the module's inputs in order."""
        if self.is_resident(given):
            return self._results.rebuild(self.run(given))
        outputs = self.run([to_numpy(each) if isinstance(each, torch.Tensor) else each for each in given])
        tensors = list(map(to_torch, outputs))
        if elsewhere := [each.device for each in given if isinstance(each, torch.Tensor) and not each.is_cpu]:
            tensors = [each.to(elsewhere[0]) for each in tensors]
        return self._results.rebuild(tensors)
