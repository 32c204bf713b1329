"""The tests that need a GPU, run on a simulated one in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from simulated_gpu.library import Library

SELECTED = "test_on_gpu.py or (each_form and two_outputs-f16) or one_tile_each"
# One test plants a `trap`, after which the driver refuses everything.
PLANTED = ("a trap", "the context has failed")


def test_the_cuda_route_works_and_the_driver_refuses_nothing(tmp_path):
    library = Library(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "test_on_gpu.py", "test_cuda_device.py", "-k", SELECTED]
    command += [f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=Path(__file__).parent, env=library.environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
    assert [fault for fault in library.faults() if not any(each in fault for each in PLANTED)] == []
