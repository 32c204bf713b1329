"""The GPU script's own logic, with a stand-in for the process that times a case."""

import json
import time
from pathlib import Path

import pytest

CASE = """
import json, sys, time
job = json.loads(sys.argv[1])
print("ran", file=open(job["result"] + ".runs", "a"))
if job["model"] == "slow":
    time.sleep(600)
if job["model"] == "broken":
    sys.exit("it broke")
us = {"korch": 100, "default": 300, "max-autotune": 200}[job["system"]] * job["batch"]
json.dump({"us": us, "plain_us": 150, "roofline_us": 25, "predicted_us": 90}, open(job["result"], "w"))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "scripts")
    import gpu_run

    (tmp_path / "gpu_cases.py").write_text(CASE)
    monkeypatch.setattr(gpu_run, "_SCRIPTS", tmp_path)

    def run(*options):
        status = gpu_run.main([str(tmp_path), "--target", "cpu", "--no-tests", "--settings", "f16:1", *options])
        return status, (tmp_path / "report.md").read_text()

    return run


def test_the_faster_peer_counts_and_a_failure_costs_no_other_case(run):
    status, report = run("--models", "broken", "fine")
    assert status == 1 and "korch: it broke" in report
    assert "| fine | 0.100 | 0.150 | 0.200 | 2.00 | 4.0 | 0.90 |" in report
    assert "Geometric mean 2.00x, least 2.00x, over 1 of 2 models" in report


def test_it_stops_in_time_and_resumes(run, tmp_path):
    assert run("--models", "fine", "--systems", "korch")[0] == 0
    started = time.monotonic()
    status, report = run("--models", "fine", "slow", "--systems", "korch", "--seconds", "3")
    assert status == 3 and "| fine | 0.100 |" in report and time.monotonic() - started < 60
    status, report = run("--models", "fine")
    assert status == 0 and "2.00x" in report
    assert {path.read_text() for path in tmp_path.glob("results-*/*/fine-*.runs")} == {"ran\n"}
    assert json.loads(next(tmp_path.glob("results-*/*/fine-f16-1-korch.json")).read_text())["us"] == 100
