"""The learned models of a run: those that ship with korch, and what the user's cache adds to them."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import Any

from korch.passes.codegen.generator import Implementation
from korch.passes.tuning.cost_model import CostModel, Sample, family_of
from korch.passes.tuning.features import ESTIMATE
from korch.passes.tuning.predictor import Network, Predictor
from korch.pipeline.cache import Cache, Row
from korch.pipeline.devices import Device
from korch.pipeline.measure import compiler_version

FORMAT = 1
COST_MODEL_FILE, PREDICTOR_FILE = "cost_model.json", "predictor.json"
_NEWEST_ROWS = 3000  # Fitting to these takes about a second.
_LARGEST = 1e15  # No feature or latency comes near this, or near its inverse.


def encoded(families: object) -> bytes:
    return json.dumps({"format": FORMAT, "families": families}, separators=(",", ":")).encode()


def _shipped(name: str) -> Any:
    return json.loads(resources.files("korch.pipeline").joinpath("learned", name).read_bytes())["families"]


@cache
def shipped_cost_model() -> CostModel:
    return CostModel(_shipped(COST_MODEL_FILE))


@cache
def shipped_predictor() -> Predictor:
    return Predictor({family: Network(**weights) for family, weights in _shipped(PREDICTOR_FILE).items()})


def samples_of(rows: Iterable[Row]) -> Iterator[Sample]:
    """Failures, and rows with no features, are left out. So is nonsense, which a merged file may hold."""
    for key, implementation, device, _, measurement in sorted(rows, key=lambda row: row[:4]):
        described = {name: value for name, value in measurement.features.items() if name != "noise"}
        times_us = measurement.latency_us or 0, described.get(ESTIMATE, 0)
        if min(times_us) > 1 / _LARGEST and all(abs(value) < _LARGEST for value in (*times_us, *described.values())):
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                family = family_of(device.partition(":")[0], Implementation.parse(implementation).generator)
                yield Sample(family, key, described, times_us[0])


def fit_cost_model(cache: Cache, device: Device, excluded: Collection[str] = ()) -> CostModel:
    """The shipped model, refined by what this device measured of the kernels whose keys are not `excluded`."""
    rows = cache.newest(device.name, compiler_version(), _NEWEST_ROWS)
    return shipped_cost_model().refined(samples_of(row for row in rows if row.key not in excluded))


def cost_model_for_search(cache: Cache, device: Device, candidate_keys: set[str]) -> CostModel:
    """Other estimates would lead a second search to other kernels, and it would measure again.

    So a search learns nothing from its own candidates, and keeps the model that it first had, however the cache grows.
    """
    digest = hashlib.sha256(str((device.name, sorted(candidate_keys))).encode()).hexdigest()
    key = f"cost-model-v{FORMAT}:{compiler_version()}:{digest}"
    if kept := cache.get_blob(key):
        return CostModel(json.loads(kept)["families"])
    model = fit_cost_model(cache, device, candidate_keys)
    cache.put_blob(key, encoded(model.trees))
    return model
