"""Front ends: from a user's model to linalg on tensors."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from korch.dialects.errors import KorchError
from korch.dialects.tensor import Keep
from korch.pipeline.frontends.arrays import conform, parse_shape, read_arrays
from korch.pipeline.frontends.files import check_readable
from korch.pipeline.frontends.model import Arrays, Model, Shapes, TensorSpec

__all__ = ["Model", "TensorSpec", "conform", "load_model", "parse_shape", "read_arrays"]


def load_model(
    source: Any, shapes: Shapes | None = None, inputs: Arrays | None = None, keep: Keep | None = None
) -> Model:
    """Import a model from a file or from memory. `shapes` and `inputs` go by input name, and both pin sizes.

    `keep` is given the weights that lie inside an ONNX model.
    """
    shapes, inputs = shapes or {}, inputs or {}
    if isinstance(source, str | Path):
        source = Path(source)
        check_readable(source)
    # Each front end is imported on use, because its libraries take seconds to load.
    if _has_suffix(source, ".onnx") or _is_instance(source, "onnx", "ModelProto"):
        from korch.pipeline.frontends.onnx.load import load_onnx

        return load_onnx(source, shapes, inputs, keep)
    if _has_suffix(source, ".mlir", ".mlirbc") or _is_instance(source, "iree.compiler.ir", "Module"):
        from korch.pipeline.frontends.mlir import load_mlir

        return load_mlir(source, shapes, inputs)
    if _is_instance(source, "jax.export", "Exported"):
        from korch.pipeline.frontends.mlir import load_jax

        return load_jax(source, shapes, inputs)
    if _has_suffix(source, ".pt2") or is_pytorch(source):
        if importlib.util.find_spec("torch") is None:
            raise KorchError("a .pt2 file needs PyTorch: pip install torch")
        from korch.pipeline.frontends.pytorch.load import load_pytorch

        return load_pytorch(source, shapes, inputs)
    what = source if isinstance(source, Path) else f"a {type(source).__name__}"
    raise KorchError(f"cannot import {what}: a model is an .onnx, .pt2, .mlir or .mlirbc file")


def is_pytorch(source: object) -> bool:
    return _is_instance(source, "torch.nn", "Module") or _is_instance(source, "torch.export", "ExportedProgram")


def _has_suffix(source: object, *suffixes: str) -> bool:
    return isinstance(source, Path) and source.suffix.lower() in suffixes


def _is_instance(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))
