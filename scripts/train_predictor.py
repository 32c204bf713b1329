"""Fit the parameter predictor that ships with korch to a table from tuning_table.py, and print how often it is right
on the shapes of models that were held out from the fit."""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tables
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from tuning_table import GOOD, codes_of, read_table, seeds_of, shape_of, slowdowns

from korch.passes.tuning.cost_model import family_of
from korch.passes.tuning.guesses import Guess
from korch.passes.tuning.predictor import Network, combined, inputs_of
from korch.pipeline.files import atomic_write
from korch.pipeline.learning import PREDICTOR_FILE, encoded

SHIPPED = Path(__file__).parent.parent / "pipeline" / "learned" / PREDICTOR_FILE
HIDDEN_UNITS, PENALTY, ITERATIONS = 16, 0.01, 150
WORST = 0.15  # How much worse than this a configuration is does not matter.


def examples(entry: dict) -> Iterator[tuple[dict[str, float], float]]:
    """Each start of a sequence, and the logarithm of the slowdown of its best completion."""
    by_code = np.log(slowdowns(entry["sessions"]))
    for length in range(len(entry["space"]) + 1):
        completions = defaultdict(list)
        for row in entry["guesses"]:
            completions[row["seed"], tuple(row["steps"].items())[:length]].append(row)
        for (seed, steps), rows in completions.items():
            start = min(rows, key=lambda row: sum(map(abs, row["steps"].values())))  # It takes no further step.
            best = min(by_code[row["code"]] for row in rows)
            yield inputs_of(entry["features"], Guess(seed, dict(steps), start["config"])), min(best, WORST)


def fit(table: list[dict]) -> Network:
    rows, targets = zip(*(example for entry in table for example in examples(entry)))
    names = sorted({name for row in rows for name in row})
    inputs = np.array([[row.get(name, 0) for name in names] for row in rows])
    mean, scale = inputs.mean(axis=0), inputs.std(axis=0) + 0.2  # A rare step is not blown up.
    perceptron = MLPRegressor(
        hidden_layer_sizes=[HIDDEN_UNITS],
        solver="lbfgs",
        alpha=PENALTY * len(rows),
        max_iter=ITERATIONS,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        perceptron.fit((inputs - mean) / scale, 10 * np.array(targets))
    hidden = perceptron.coefs_[0] / scale[:, None]
    weights = hidden, perceptron.intercepts_[0] - mean @ hidden, perceptron.coefs_[1][:, 0]
    hidden, bias, output = (each.round(5).tolist() for each in weights)
    return Network(dict(zip(names, hidden)), bias, output)


def slowdowns_of_rivals(entry: dict, network: Network) -> dict[str, np.ndarray]:
    codes, seeds, by_code = codes_of(entry), seeds_of(entry), slowdowns(entry["sessions"])
    guessed = network.best_guesses(
        entry["features"], seeds, entry["space"], lambda config: frozenset(config.items()) in codes
    )
    rivals = {
        "the generator's seeds": seeds,
        "the network's guesses": [guess.config for guess in guessed],
        "combined": combined(seeds, guessed),
    }
    return {name: by_code[[codes[frozenset(each.items())] for each in configs]] for name, configs in rivals.items()}


def held_out_results(table: list[dict]) -> Iterator[dict[str, np.ndarray]]:
    """A shape that other models share is held out too."""
    for model in sorted({entry["model"] for entry in table}):
        own = [entry for entry in table if entry["model"] == model]
        shapes = {shape_of(entry["features"]) for entry in own}
        network = fit([entry for entry in table if shape_of(entry["features"]) not in shapes])
        yield from (slowdowns_of_rivals(entry, network) for entry in own)


def print_scores(table: list[dict]) -> None:
    results = list(held_out_results(table))
    print(f"{len(table)} kernels. Each cell is the share within 5% of the best, and the mean time over the best.\n")
    rows = []
    for name in results[0]:
        columns = [np.array([result[name][:count].min() for result in results]) for count in (1, 3, None)]
        cells = [f"{np.mean(each <= GOOD):.0%}, {each.mean():.3f}" for each in columns]
        rows.append([name, *cells, f"{np.mean([len(result[name]) for result in results]):.1f}"])
    print(tables.table(["", "first", "best of the first three", "best of all", "how many"], rows))
    pairs = [pair for entry in table for pair in (entry["sessions"], entry["sessions"][::-1])]
    agreeing = np.mean([slowdowns([second])[slowdowns([first]).argmin()] <= GOOD for first, second in pairs])
    print(f"The winner of one round of timings is within 5% of the best in the other for {agreeing:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, default=SHIPPED)
    options = parser.parse_args()
    table = read_table(options.folder)
    if len({entry["model"] for entry in table}) < 2:
        parser.error(f"{options.folder} needs the timed kernels of two models or more")
    print_scores(table)
    with atomic_write(options.output) as file:
        file.write(encoded({family_of(table[0]["backend"], table[0]["generator"]): asdict(fit(table))}))


if __name__ == "__main__":
    main()
