"""Run many random graphs by random plans, and compare them with float64. It goes on where its log ends."""

import argparse
import json
import random
import sys
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from cuda_emulation import emulate
from graph_drawing import draw_graph
from random_plans import CPUS, GPU, compiled_outputs, faults_of, import_graphs, interpreted_outputs

from korch.dialects.errors import KorchError, Unsupported

BATCH = 20
RUNNERS = {"cpu": compiled_outputs, "ptx": partial(interpreted_outputs, execute=emulate), "numpy": interpreted_outputs}


def graph_for(number: int):
    return draw_graph(random.Random(number), f"g{number}_")


def run(numbers: list[int], runner: str) -> list[dict]:
    """A record for each graph. A batch that fails as a whole is halved, to find the graph that is to blame."""
    seed, graphs, chosen = numbers[0] // BATCH, list(map(graph_for, numbers)), []
    target = GPU if runner == "ptx" else CPUS[seed % len(CPUS)]
    try:
        faults = faults_of(graphs, RUNNERS[runner](import_graphs(graphs), target, seed, chosen))
    except Exception as error:
        if len(numbers) > 1:
            return run(numbers[: len(numbers) // 2], runner) + run(numbers[len(numbers) // 2 :], runner)
        verdict = "refused" if isinstance(error, KorchError | Unsupported) else "crashed"
        return [{"graph": numbers[0], "verdict": verdict, "why": f"{type(error).__name__}: {error}"}]
    records = [{"graph": n, "verdict": "wrong" if why else "right", "why": why} for n, why in zip(numbers, faults)]
    kinds = [f"{each.implementation.generator} {each.candidate.placement.kernel.form}" for each in chosen]
    rules = [primitive.rule for each in chosen for primitive in each.candidate.primitives if primitive.rule]
    records[0]["covered"] = Counter(kinds + rules)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a file with one line of JSON for each graph")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--runner", choices=RUNNERS, default="cpu")
    parser.add_argument("--again", action="store_true", help="also run the logged graphs that were not right")
    arguments = parser.parse_args()
    arguments.log.touch()
    records = {each["graph"]: each for each in map(json.loads, arguments.log.read_text().splitlines())}
    done = {number for number, each in records.items() if each["verdict"] == "right" or not arguments.again}
    for start in range(0, arguments.count, BATCH):
        numbers = [number for number in range(start, min(start + BATCH, arguments.count)) if number not in done]
        fresh = run(numbers, arguments.runner) if numbers else []
        with arguments.log.open("a") as log:
            log.writelines(f"{json.dumps(each)}\n" for each in fresh)
        for each in fresh:
            records[each["graph"]] = each
            if each["why"]:
                print(
                    f"graph {each['graph']}, {each['verdict']}: {each['why']}\n{graph_for(each['graph'])}", flush=True
                )
    verdicts = Counter(each["verdict"] for each in records.values())
    print(dict(verdicts), dict(sum((Counter(each.get("covered", {})) for each in records.values()), Counter())))
    sys.exit(bool(verdicts["wrong"] or verdicts["crashed"]))


if __name__ == "__main__":
    main()
