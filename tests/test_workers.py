import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import worker_jobs as jobs

from korch.dialects.errors import KorchError
from korch.pipeline.workers import Failure, LocalWorkers

UNGUARDED = """
from korch.pipeline.workers import LocalWorkers
import worker_jobs as jobs
print("top")
with LocalWorkers(1) as workers:
    print(len(list(workers.map(jobs.misbehave, ["shout", "crash", "shout"], timeout_s=60, alone=False))))
"""
HANGING = """
import signal, sys
from korch.pipeline.workers import LocalWorkers
import worker_jobs as jobs
signal.signal(signal.SIGINT, signal.default_int_handler)
with LocalWorkers(1) as workers:
    list(workers.map(jobs.hang_with_a_child, sys.argv[1:], timeout_s=600, alone=True))
"""


@pytest.fixture(autouse=True)
def own_lock(tmp_path_factory, monkeypatch):
    """Keeps these tests from waiting for a real run that measures on this machine."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("lock")))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def run(workers, function, inputs, timeout_s=60, alone=False):
    outcomes = dict(workers.map(function, inputs, timeout_s=timeout_s, alone=alone))
    return [outcomes[index] for index in range(len(inputs))]


def test_jobs_run_in_parallel(tmp_path):
    with LocalWorkers(2) as workers:
        assert run(workers, jobs.meet, [(tmp_path, name, 2) for name in "abc"]) == ["a", "b", "c"]
        assert run(workers, jobs.meet, []) == []


@pytest.mark.parametrize("alone", [False, True])
def test_each_fault_costs_only_its_job(alone):
    reasons = {
        "raise": "ValueError: bad tile",
        "crash": "crashed: Segmentation fault",
        "hang": "timed out after 1 s",
        "allocate": "out of memory",
        "be killed": "out of memory",
        "return a lambda": "local object",
    }
    with LocalWorkers(2) as workers:
        *failures, pid = run(workers, jobs.misbehave, [*reasons, "behave"], timeout_s=1, alone=alone)
    for failure, reason in zip(failures, reasons.values(), strict=True):
        assert reason in failure.reason
    assert [failure.transient for failure in failures] == [False, False, True, True, True, False]
    jobs.wait_until_gone([pid])


def test_a_job_that_a_worker_cannot_load_is_an_error_and_no_hang():
    with LocalWorkers(1) as workers, pytest.raises(KorchError, match="a broken import"):
        run(workers, repr, [jobs.Unloadable()])


def test_measuring_keeps_its_state_until_a_fault():
    with LocalWorkers(2) as workers:
        assert run(workers, jobs.remember, [1, 2], alone=True) == [[1], [1, 2]]
        assert run(workers, jobs.remember, [3], alone=True) == [[1, 2, 3]]
        run(workers, jobs.misbehave, ["raise"], alone=True)
        assert run(workers, jobs.remember, [4], alone=True) == [[4]]


def test_a_worker_killed_while_idle_costs_no_job():
    with LocalWorkers(1) as workers:
        [pid] = run(workers, jobs.misbehave, ["behave"])
        os.kill(pid, signal.SIGKILL)
        assert run(workers, abs, [-1]) == [1]


def test_measuring_waits_for_compiling():
    with LocalWorkers(2) as workers:
        run(workers, jobs.nap, [0], alone=True)
        compiling, measuring = [], []
        for _, span in workers.map(jobs.nap, [0, 0.5, 0.1], timeout_s=60, alone=False):
            compiling.append(span)
            measuring += run(workers, jobs.nap, [0.02, 0.02], alone=True)
    assert not any(jobs.overlap([span, *measuring]) for span in compiling)


def test_two_runs_take_turns_to_measure():
    def measure(_):
        with LocalWorkers(1) as workers:
            return run(workers, jobs.nap, [0.2] * 3, alone=True)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(measure, range(2))
    assert not jobs.overlap(first + second)


def test_a_timeout_also_ends_what_the_job_started(tmp_path):
    with LocalWorkers(1) as workers:
        [outcome] = run(workers, jobs.hang_with_a_child, [tmp_path / "pids"], timeout_s=1)
        assert isinstance(outcome, Failure)
        jobs.wait_until_gone(jobs.hung_processes(tmp_path / "pids"))


def test_leaving_a_map_ends_its_jobs():
    with LocalWorkers(2) as workers:
        for index, _ in workers.map(jobs.misbehave, ["hang", "behave", "hang"], timeout_s=600, alone=False):
            assert index == 1
            break
        assert run(workers, abs, [-1, -2]) == [1, 2]


@pytest.mark.parametrize("source", ["script.py", "-"])
def test_unguarded_script_runs_once_and_hears_no_noise(tmp_path, source):
    (tmp_path / "script.py").write_text(UNGUARDED)
    ended = subprocess.run([sys.executable, source], input=UNGUARDED, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "top\n3\n", "")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_parent(tmp_path, how):
    with subprocess.Popen([sys.executable, "-c", HANGING, tmp_path / "pids"], stderr=subprocess.DEVNULL) as parent:
        pids = jobs.hung_processes(tmp_path / "pids")
        parent.send_signal(how)
        assert parent.wait(60) == -how
    jobs.wait_until_gone(pids)
