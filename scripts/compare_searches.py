"""Droplet, random and exhaustive search at equal cost, replayed on a table from tuning_table.py.

A search sees one session of timings, and what it picks is judged by the other.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tables
from tuning_table import GOOD, codes_of, read_table, seeds_of, slowdowns

from korch.passes.tuning.droplet import DropletSearch, Timing

TRIALS = (1, 3, 6, 10, 14, 25, 50)
SHUFFLES = 50


def droplet(entry: dict, seen: list[dict]) -> Iterator[int]:
    """The codes in the order of their trials. It cannot leave the table."""
    codes = codes_of(entry)
    search = DropletSearch(entry["space"], seeds_of(entry), lambda config: frozenset(config.items()) in codes)
    while configs := search.ask():
        for config in configs:
            code = codes[frozenset(config.items())]
            search.tell(config, Timing(**seen[code]))
            yield code


def orders(entry: dict, seen: list[dict], rng: np.random.Generator) -> dict[str, list[list[int]]]:
    codes = [guess["code"] for guess in entry["guesses"]]
    return {
        "Droplet": [list(droplet(entry, seen))],
        "random": [list(rng.permutation(codes)) for _ in range(SHUFFLES)],
        "exhaustive": [codes],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    table, rng = read_table(parser.parse_args().folder), np.random.default_rng(0)
    found: dict[str, list[list[float]]] = {}
    spent: dict[str, list[int]] = {}
    for entry in table:
        for seen, judge in (entry["sessions"], entry["sessions"][::-1]):
            searched, judged = slowdowns([seen]), slowdowns([judge])
            for name, runs in orders(entry, seen, rng).items():
                for order in runs:
                    picks = [min(order[:count], key=searched.__getitem__) for count in (*TRIALS, len(order))]
                    found.setdefault(name, []).append(list(judged[picks]))
                    spent.setdefault(name, []).append(len(order))

    print(f"{len(table)} kernels. Each cell is the mean time over the best, and the share that is within 5% of it.\n")
    rows = []
    for column, count in enumerate([*TRIALS, "to its end"]):
        columns = [np.array(each)[:, column] for each in found.values()]
        rows.append([count, *(f"{each.mean():.3f}, {np.mean(each <= GOOD):.0%}" for each in columns)])
    rows.append(["mean trials to its end", *(f"{np.mean(each):.0f}" for each in spent.values())])
    print(tables.table(["trials, at most", *found], rows))


if __name__ == "__main__":
    main()
