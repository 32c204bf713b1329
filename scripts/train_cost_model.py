"""Fit the cost model that ships with korch, and print its errors on models that were held out from the fit."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from tables import table

from korch.passes.codegen.stock import StockGenerator
from korch.passes.tuning.cost_model import CostModel, Sample
from korch.passes.tuning.features import ESTIMATE
from korch.pipeline.cache import Cache
from korch.pipeline.files import atomic_write
from korch.pipeline.learning import COST_MODEL_FILE, encoded, samples_of

SHIPPED = Path(__file__).parent.parent / "pipeline" / "learned" / COST_MODEL_FILE
HEADER = ["held out", "kernels", "median error", "mean error", "90th percentile", "rank correlation"]


def read_samples(folder: Path) -> list[Sample]:
    """IREE's generator is left out, so that it follows whatever a user's cache teaches about ours."""
    with Cache(folder, strict=True) as cache:
        return [each for each in samples_of(cache) if not each.family.endswith(f":{StockGenerator.name}")]


def one_for_each_kernel(samples: list[Sample]) -> list[Sample]:
    """Its trial of median latency."""
    trials = defaultdict(list)
    for sample in sorted(samples, key=lambda each: each.latency_us):
        trials[sample.family, sample.key].append(sample)
    return [each[len(each) // 2] for each in trials.values()]


def scores(samples: list[Sample], estimate_us: Callable[[Sample], float]) -> list[float]:
    """An estimate that is 1.2 times too long or too short has an error of 20%."""
    measured, estimated = np.array([(each.latency_us, estimate_us(each)) for each in samples]).T
    errors = abs(np.log(estimated / measured))
    return [*np.expm1([np.median(errors), errors.mean(), np.quantile(errors, 0.9)]), spearmanr(measured, estimated)[0]]


def held_out_scores(held_out: list[Sample], everything: list[Sample]) -> np.ndarray:
    """Of the analytic estimate and of the learned one. A kernel that other models share is held out too."""
    keys = {sample.key for sample in held_out}
    model = CostModel().refined(sample for sample in everything if sample.key not in keys)
    kernels = one_for_each_kernel(held_out)
    analytic = scores(kernels, lambda sample: sample.features[ESTIMATE])
    return np.array([analytic, scores(kernels, lambda sample: model.predict_us(sample.family, sample.features))])


def row(name: str, kernels: int, both: np.ndarray) -> list[object]:
    *errors, ranks = both.T
    cells = [*(f"{analytic:.0%} / {learned:.0%}" for analytic, learned in errors), f"{ranks[0]:.3f} / {ranks[1]:.3f}"]
    return [name, kernels, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="+", type=Path, metavar="NAME.cache", help="one cache folder for each model")
    parser.add_argument("--output", type=Path, default=SHIPPED)
    options = parser.parse_args()
    models = {folder.stem: read_samples(folder) if folder.is_dir() else [] for folder in options.caches}
    if empty := [name for name, samples in models.items() if not samples]:
        parser.error(f"the cache of {empty[0]} has no measurements with features")
    everything = [sample for samples in models.values() for sample in samples]

    print(f"{len(everything)} trials. Each cell is analytic / learned.\n")
    counts = [len(one_for_each_kernel(samples)) for samples in models.values()]
    results = [held_out_scores(samples, everything) for samples in models.values()]
    mean = row("mean", round(statistics.mean(counts)), np.mean(results, axis=0))
    print(table(HEADER, [*map(row, models, counts, results), mean]))
    with atomic_write(options.output) as file:
        file.write(encoded(CostModel().refined(everything).trees))


if __name__ == "__main__":
    main()
