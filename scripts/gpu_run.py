"""Run the GPU tests, and then the benchmark against torch.compile, inside a given time.

Each result is saved when it is known. Run it again on the same folder, and it goes on from there and from its caches.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tables import table

from korch.dialects.errors import KorchError
from korch.pipeline.cuda.discovery import present_gpu
from korch.pipeline.devices import PRECISIONS, find_device
from korch.pipeline.files import atomic_write

FORMAT = 1
MODELS = ("bert", "candy", "resnet50", "vit", "segformer", "llama")
SETTINGS = ("f16:1", "tf32:1", "f16:8", "f16:32")  # The headline first.
PEERS = ("default", "max-autotune")
_SCRIPTS = Path(__file__).resolve().parent
_TESTS = [*sorted(_SCRIPTS.parent.glob("tests/test_cuda_*.py")), _SCRIPTS.parent / "tests/test_on_gpu.py"]
_PYTEST = ("-m", "pytest", "-q", "--numprocesses=auto", "--maxprocesses=8", "-k", "on_gpu or on_the_gpu")
_CLOSING_S = 2  # Kept for stopping a step and writing the table.
_TIMES, _RATIOS = ("korch ms", "plain call", "torch.compile"), ("speed-up", "x roofline", "predicted/measured")
_HEADINGS = ("model", *_TIMES, *_RATIOS, "tuning s", "note")

Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    precision: str
    batch: int
    system: str

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision}-{self.batch}-{self.system}"


class Folder:
    """The results so far, one file each, for one device. Times from different cards must not meet in a table."""

    def __init__(self, path: Path, device: str) -> None:
        self.path, self.device = path, device
        self.results = path / f"results-{FORMAT}" / re.sub(r"\W+", "-", device)
        self.results.mkdir(parents=True, exist_ok=True)

    def file(self, name: str, suffix: str = "json") -> Path:
        return self.results / f"{name}.{suffix}"

    def read(self, name: str) -> Result:
        return json.loads(self.file(name).read_text()) if self.file(name).exists() else {}

    def write(self, name: str, result: Result) -> None:
        with atomic_write(self.file(name)) as file:
            file.write(json.dumps(result).encode())


def run_until(command: Sequence[str], log: Path, deadline: float) -> int | None:
    """The command's status, or None if the time ran out. Nothing that it started outlives it."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def steps(arguments: argparse.Namespace, folder: Folder) -> Iterator[tuple[str, list[str]]]:
    """Each step's name and command. In each setting all of korch's come first, and the slow `max-autotune` last."""
    if arguments.tests:
        yield "tests", [sys.executable, *_PYTEST, *map(str, _TESTS)]
    common = {"target": arguments.target, "budget": arguments.budget, "zoo": arguments.zoo}
    for precision, batch in arguments.settings:
        for system in (each for each in ("korch", *PEERS) if each in arguments.systems):
            for case in (Case(model, precision, batch, system) for model in arguments.models):
                paths = {"cache": str(folder.path / "cache"), "result": str(folder.file(case.name))}
                job = json.dumps(asdict(case) | common | paths)
                yield case.name, [sys.executable, str(_SCRIPTS / "gpu_cases.py"), job]


def run_steps(pending: Sequence[tuple[str, list[str]]], folder: Folder, deadline: float) -> None:
    """What failed before is tried again last, so that it cannot use up every run."""
    for name, command in sorted(pending, key=lambda step: "failure" in folder.read(step[0])):
        print(name, flush=True)
        log = folder.file(name, "log")
        status = run_until(command, log, deadline) if time.monotonic() < deadline else None
        if status is None:
            return
        last_line = ["no output", *log.read_text(errors="replace").strip().splitlines()][-1]
        if status or name == "tests":
            folder.write(name, {"failure" if status else "summary": last_line})


def is_done(result: Result) -> bool:
    return bool(result) and "failure" not in result


def _row(model: str, ours: Result, peers: dict[str, Result]) -> tuple[list[str], float | None]:
    def ratio(top: float | None, bottom: float | None, digits: int = 2) -> str:
        return f"{top / bottom:.{digits}f}" if top and bottom else "-"

    us, peer_us = ours.get("us"), min((each["us"] for each in peers.values() if "us" in each), default=None)
    notes = [f"{name}: {each.get('failure', 'not run')}" for name, each in peers.items() if not is_done(each)]
    notes += [] if is_done(ours) else [f"korch: {ours.get('failure', 'not run')}"]
    notes += ["stock IREE shipped"] if ours.get("shipped") == "stock" else []
    notes += [f"not replayed: {ours['replay_note']}"] if ours.get("replay_note") else []
    times = [ratio(each, 1000, 3) for each in (us, ours.get("plain_us"), peer_us)]
    ratios = [ratio(peer_us, us), ratio(us, ours.get("roofline_us"), 1), ratio(ours.get("predicted_us"), us)]
    tuning, note = ratio(ours.get("tuning_s"), 1, 0), "; ".join(notes).replace("|", "\\|")
    return [model, *times, *ratios, tuning, note], peer_us / us if peer_us and us else None


def report(arguments: argparse.Namespace, folder: Folder) -> str:
    tests = next(iter(folder.read("tests").values()), "not run")
    lines = [f"{folder.device}. GPU tests: {tests}"]
    for precision, batch in arguments.settings:
        rows, speedups = [], []
        for model in arguments.models:
            ours, *peers = (folder.read(Case(model, precision, batch, each).name) for each in ("korch", *PEERS))
            if ours or any(peers):
                row, speedup = _row(model, ours, dict(zip(PEERS, peers)))
                rows.append(row)
                speedups += [speedup] if speedup else []
        if rows:
            lines += ["", f"{precision}, batch {batch}", ""]
            lines += table(_HEADINGS, rows).splitlines()
        if speedups:
            mean, count = statistics.geometric_mean(speedups), f"{len(speedups)} of {len(arguments.models)} models"
            lines += ["", f"Geometric mean {mean:.2f}x, least {min(speedups):.2f}x, over {count}"]
    return "\n".join(lines) + "\n"


def device_name(target: str) -> str:
    device, gpu = find_device(target), present_gpu()
    return gpu.name if gpu and device.driver == "cuda" else device.target.arch


def _setting(text: str) -> tuple[str, int]:
    precision, _, batch = text.partition(":")
    if precision not in PRECISIONS or not batch.isdigit() or not int(batch):
        raise argparse.ArgumentTypeError(f"'{text}' is not a precision and a batch, such as f16:8")
    return precision, int(batch)


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 0 when all is done, 1 when a step failed, and 3 when steps are left."""
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="for results, logs, caches and report.md")
    parser.add_argument("--seconds", type=float, default=540, help="stop within this time")
    parser.add_argument("--budget", type=float, help="korch's tuning time for one case, in place of its usual one")
    parser.add_argument("--target", choices=("cuda", "cpu"), default="cuda", help="cpu is for trying this script")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="which to time")
    parser.add_argument("--zoo", default="models", help="the module whose build(name, batch) makes them")
    parser.add_argument(
        "--settings", nargs="+", type=_setting, default=list(map(_setting, SETTINGS)), help="each PRECISION:BATCH"
    )
    parser.add_argument("--systems", nargs="+", choices=("korch", *PEERS), default=("korch", *PEERS), help="to time")
    parser.add_argument("--tests", action=argparse.BooleanOptionalAction, default=True, help="run the GPU tests first")
    arguments = parser.parse_args(argv)
    try:
        folder = Folder(arguments.folder.resolve(), device_name(arguments.target))
    except (KorchError, OSError) as error:
        parser.error(str(error))

    pending = [step for step in steps(arguments, folder) if not is_done(folder.read(step[0]))]
    run_steps(pending, folder, started + arguments.seconds - _CLOSING_S)
    text = report(arguments, folder)
    with atomic_write(folder.path / "report.md") as file:
        file.write(text.encode())
    results = [folder.read(name) for name, _ in pending]
    left = results.count({})
    print(text + (f"\n{left} steps are left: run the same command again" if left else ""))
    return 1 if any("failure" in each for each in results) else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
