"""The options that several commands share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from korch.dialects.errors import KorchError
from korch.pipeline.files import check_writable

if TYPE_CHECKING:
    import numpy as np

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2, .mlir or .mlirbc file.")]
TargetName = Annotated[
    str | None,
    typer.Option(metavar="cpu|cuda|cuda:sm_90", help="Default: CUDA if there is a device, else this CPU."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x128", help="An input's shape. `optimize` makes a plan for each given."),
]
Inputs = Annotated[
    Path | None, typer.Option(metavar="X.npz", help="Arrays by input name. They pin shapes and feed the checks.")
]
Precision = Annotated[
    str, typer.Option(metavar="exact|tf32|f16|bf16", help="What kernels may round to. Inputs and outputs keep theirs.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="CPU threads. Default: one for each usable core.")]
Budget = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="How long to spend on measuring.")]
Solver = Annotated[str, typer.Option(metavar="auto|gurobi|ortools", help="What solves the selection.")]
CacheDirectory = Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the user's cache directory.")]
Cluster = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Compile and measure on this Ray cluster.")]
FromPlan = Annotated[Path | None, typer.Option(metavar="PLAN.json", help="Build a saved plan, with no search.")]
Without = Annotated[
    list[str] | None,
    typer.Option(metavar="PART", help="Tune with no cost-model, predictor, droplet or groups. May be repeated."),
]


def read_shape_lists(texts: Sequence[str] | None) -> dict[str, list[tuple[int, ...]]]:
    from korch.pipeline.frontends import parse_shape

    shapes: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in map(parse_shape, texts or ()):
        shapes.setdefault(name, []).append(shape)
    return shapes


def read_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    lists = read_shape_lists(texts)
    for name, shapes in lists.items():
        if len(set(shapes)) > 1:
            raise KorchError(f"input {name!r} is given two shapes, and this command takes one")
    return {name: shapes[0] for name, shapes in lists.items()}


def read_inputs(path: Path | None) -> dict[str, "np.ndarray"]:
    from korch.pipeline.frontends import read_arrays

    return read_arrays(path) if path else {}


def check_outputs(written: Sequence[Path | None], read: Sequence[Path | None]) -> None:
    """Refuse, before any long work, an output that cannot be written or that would replace another file of the run."""
    taken = {os.path.realpath(path) for path in read if path}
    for path in filter(None, written):
        check_writable(path)
        if os.path.realpath(path) in taken:
            raise KorchError(f"cannot write {path}: this command also uses it for something else")
        taken.add(os.path.realpath(path))
