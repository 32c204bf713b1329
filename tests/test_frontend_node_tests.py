"""A seeded sample of ONNX's own node tests, through the whole pipeline."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "onnx_node_tests.py"


def test_a_sample_is_right_or_refused(tmp_path):
    path = tmp_path / "results.jsonl"
    subprocess.run([sys.executable, SCRIPT, "--sample", "10", "--results", path], check=True)
    verdicts = [json.loads(line)["verdict"] for line in path.read_text().splitlines()]
    assert len(verdicts) == 10
    assert set(verdicts) <= {"right", "refused"}
    assert verdicts.count("right") >= 7
