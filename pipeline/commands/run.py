"""`korch run`: one call of a module, from arrays in a file to arrays in a file."""

import zipfile
from pathlib import Path
from typing import Annotated

import typer

import korch
from korch.dialects.errors import KorchError
from korch.pipeline.commands import options
from korch.pipeline.commands.display import console
from korch.pipeline.files import atomic_write


def run(
    module: Annotated[Path, typer.Argument(metavar="MODULE", help="A .vmfb from `korch optimize`.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="Y.npz", help="Arrays by output name.")],
    inputs: Annotated[Path | None, typer.Option(metavar="X.npz", help="Arrays by input name.")] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: as many as it was tuned for.")] = None,
) -> None:
    """Run an optimized module once."""
    import numpy as np

    from korch.pipeline.frontends.arrays import format_shape

    options.check_outputs([output], [module, inputs])
    loaded = korch.load(module, threads)
    if loaded.inputs and inputs is None:
        raise KorchError(f"give --inputs X.npz, with arrays named {', '.join(repr(x.name) for x in loaded.inputs)}")
    results = loaded(**options.read_inputs(inputs))
    named = dict(zip((spec.name for spec in loaded.outputs), results if isinstance(results, tuple) else [results]))
    # `numpy.savez` would take an output named "file" or "allow_pickle" for one of its own arguments.
    with atomic_write(output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in named.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    shown = ", ".join(f"{name} ({format_shape(array.shape)} {array.dtype.name})" for name, array in named.items())
    console().print(f"Wrote {output}: {shown}", soft_wrap=True)
