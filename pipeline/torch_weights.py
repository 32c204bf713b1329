"""Noticing that a frozen weight has changed, at next to no cost while it has not."""

import contextlib
import re
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch

# Another watcher may set a storage's flag again after a write, so each setting leaves a token of its own there.
_TOKEN = "_korch_token"
_LAYOUT = torch.Tensor.storage_offset, torch.Tensor.stride, torch.Tensor.size  # Dynamo's guards may let these change.


def own_memory(tensors: Sequence[torch.Tensor]) -> None:
    """Move weights that are mapped from a file, as `from_pretrained` leaves them, to memory that can be watched."""
    mapped = re.findall(r"(?m)^(\w+)-(\w+) ...p \S+ \S+ [1-9]", Path("/proc/self/maps").read_text(errors="replace"))
    spans = [range(int(start, 16), int(stop, 16)) for start, stop in mapped]
    for tensor in tensors:
        if not tensor.untyped_storage().resizable() and any(tensor.data_ptr() in span for span in spans):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()


class WatchedWeights:
    """A tensor's `_version` misses writes through `.data`, so this uses the copy-on-write flag of its storage.

    With no second owner the flag costs no copy, and PyTorch clears it whenever it hands out a pointer to write with.
    Some reads clear it too, and memory shared with NumPy has no such flag. Then the values are compared.
    """

    _flags_set: ClassVar[int] = 0  # By all watchers.

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = list(map(weakref.ref, tensors))
        self.frozen = [tensor.detach().clone() for tensor in tensors]
        self._mark(tensors)

    @property
    def are_alive(self) -> bool:
        return all(each() is not None for each in self._tensors)

    def _mark(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.resizable() and not storage.is_shared() and not torch._C._is_cow_tensor(tensor):
                with contextlib.suppress(RuntimeError):  # Its allocator is not PyTorch's own.
                    torch._lazy_clone(tensor.detach())
                setattr(storage, _TOKEN, object())
                WatchedWeights._flags_set += 1
        # One that cannot be watched has no state, and so is compared at each call.
        self._states = list(map(_state, tensors))
        self._glance = None if None in self._states else self._at_a_glance(tensors)

    def _at_a_glance(self, tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
        """It stays the same until a flag changes or a weight moves. This runs at each call, for hundreds of weights."""
        questions = torch._C._is_cow_tensor, torch._C._data_address, *_LAYOUT
        return self._flags_set, *(list(map(each, tensors)) for each in questions)

    def are_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self._glance == self._at_a_glance(tensors):
            return True
        for tensor, frozen, state in zip(tensors, self.frozen, self._states):
            is_doubtful = state is None or state != _state(tensor)
            if is_doubtful and not (tensor.shape == frozen.shape and torch.equal(_bytes(tensor), _bytes(frozen))):
                return False
        self._mark(tensors)
        return True


def _state(tensor: torch.Tensor) -> tuple[object, ...] | None:
    storage = tensor.untyped_storage()
    token = getattr(storage, _TOKEN, None)
    is_watched = token and storage.resizable() and torch._C._is_cow_tensor(tensor)
    return (token, *(each(tensor) for each in _LAYOUT)) if is_watched else None


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
