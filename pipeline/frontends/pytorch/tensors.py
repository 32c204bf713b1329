"""Moving between PyTorch tensors and NumPy arrays without a copy."""

import numpy as np
import torch

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.elements import ELEMENT_TYPES

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in ELEMENT_TYPES}
_NUMPY_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def numpy_type(dtype: torch.dtype) -> np.dtype:
    if dtype not in _NUMPY_TYPES:
        raise KorchError(f"tensors of type {dtype} are not supported")
    return _NUMPY_TYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dtype = numpy_type(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta:
        raise KorchError("sparse tensors, and tensors on the meta device, are not supported")
    plain = tensor.detach().cpu()
    # Unlike `numpy()`, DLPack leaves the storage as it was. NumPy takes no bfloat16 through either.
    return np.from_dlpack(plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).view(dtype)


def to_torch(array: np.ndarray) -> torch.Tensor:
    writable = array if array.flags.carray else np.require(array, requirements=["C", "W"])
    if TORCH_TYPES[array.dtype] == torch.bfloat16:
        return torch.from_numpy(writable.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(writable)
