"""From a user's model to a module that has been checked."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from korch.dialects.errors import KorchError
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import Model, is_pytorch, load_model, read_arrays
from korch.pipeline.measure import Progress
from korch.pipeline.optimized import Optimized
from korch.pipeline.plan import device_for, plans_of, read_plan
from korch.pipeline.shapes.optimize import optimize_shapes
from korch.pipeline.shapes.variants import ShapeLists, variants
from korch.pipeline.shipping import optimize_model
from korch.pipeline.tuner import Settings, Tuner, no_progress, open_tuner
from korch.pipeline.weights import weight_bytes

MAX_EMBEDDED_BYTES = 2_000_000_000  # Of weights. A .vmfb cannot grow much beyond this.


def optimize(
    model: object,
    inputs: Any = None,
    *,
    target: str | None = None,
    shapes: ShapeLists | None = None,
    precision: str = "exact",
    threads: int | None = None,
    budget: float | None = None,
    solver: str = "auto",
    cache: str | os.PathLike[str] | None = None,
    estimate: bool = False,
    cluster: str | None = None,
    from_plan: str | os.PathLike[str] | None = None,
    without: str | Sequence[str] = (),
    max_embedded_bytes: int = MAX_EMBEDDED_BYTES,
    progress: Progress | None = None,
) -> Optimized:
    """Optimize a model for a device. The arguments are those of `korch optimize`."""
    plan = None if from_plan is None else read_plan(Path(from_plan))
    folder = None if cache is None else os.fspath(cache)
    parts = (without,) if isinstance(without, str) else tuple(without)
    settings = Settings(budget, solver, folder, estimate, cluster, plan, progress or no_progress, without=parts)
    device = device_for(plan, target, precision, threads) if plan else find_device(target, precision, threads)
    with open_tuner(device, settings) as tuner:
        settings.progress("Importing", 0, 0)
        arrays = read_arrays(Path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs
        wanted = variants(shapes or {}, arrays)
        if is_pytorch(model):
            from korch.pipeline.frontends.pytorch.load import as_call  # PyTorch is an optional dependency.
            from korch.pipeline.torch_module import TorchModule

            calls = [as_call(model, each.shapes, each.arrays) for each in wanted]
            return TorchModule(_optimize_all(list(map(load_model, calls)), tuner, max_embedded_bytes), calls[0])
        if isinstance(model, Model):
            return _optimize_all([model], tuner, max_embedded_bytes)
        models = [load_model(model, each.shapes, each.arrays, tuner.weights.keep) for each in wanted]
        return _optimize_all(models, tuner, max_embedded_bytes)


def _optimize_all(models: Sequence[Model], tuner: Tuner, max_embedded_bytes: int) -> Optimized:
    """`models` are one model at each of its shapes."""
    settings = tuner.settings
    if settings.from_plan and (count := len(plans_of(settings.from_plan))) != len(models):
        raise KorchError(f"the plan was made for {count} set(s) of shapes, and {len(models)} were given")
    if weight_bytes(models[0].module.operation) > max_embedded_bytes:
        if settings.cluster:
            raise KorchError("a model whose weights need an .irpa cannot be sent to a cluster: tune it on its device")
        tuner = replace(tuner, has_archive=True)
    return optimize_model(models[0], tuner) if len(models) == 1 else optimize_shapes(models, tuner)
