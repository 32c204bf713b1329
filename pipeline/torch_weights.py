"""Noticing that a frozen weight has changed, at next to no cost while it has not."""

import contextlib
import re
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

# Another watcher may set a storage's flag again after a write, so each setting leaves a token of its own there.
_TOKEN = "_korch_token"


def own_memory(tensors: Sequence[torch.Tensor]) -> None:
    """Move weights that are mapped from a file, as `from_pretrained` leaves them, to memory that can be watched."""
    mapped = re.findall(r"(?m)^(\w+)-(\w+) ...p \S+ \S+ [1-9]", Path("/proc/self/maps").read_text(errors="replace"))
    spans = [range(int(start, 16), int(stop, 16)) for start, stop in mapped]
    for tensor in tensors:
        if not tensor.untyped_storage().resizable() and any(tensor.data_ptr() in span for span in spans):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()


class WatchedWeight:
    """A tensor's `_version` misses writes through `.data`, so this uses the copy-on-write flag of its storage.

    With no second owner the flag costs no copy, and PyTorch clears it whenever it hands out a pointer to write with.
    Some reads clear it too, and memory shared with NumPy has no such flag. Then the values are compared.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self.frozen = tensor.detach().clone()
        self._mark(tensor)

    @property
    def is_alive(self) -> bool:
        return self._tensor() is not None

    def _mark(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.resizable() and not storage.is_shared() and not torch._C._is_cow_tensor(tensor):
            with contextlib.suppress(RuntimeError):  # Its allocator is not PyTorch's own.
                torch._lazy_clone(tensor.detach())
            setattr(storage, _TOKEN, object())
        self._state = _state(tensor)

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        is_watched = torch._C._is_cow_tensor(tensor) and tensor.untyped_storage().resizable()
        if is_watched and self._state[0] is not None and _state(tensor) == self._state:
            return True
        is_same = torch.equal(_bytes(tensor), _bytes(self.frozen))
        if is_same:
            self._mark(tensor)
        return is_same


def _state(tensor: torch.Tensor) -> tuple[object, ...]:
    return getattr(tensor.untyped_storage(), _TOKEN, None), tensor.storage_offset(), tensor.stride()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
