"""Jobs for the tests of the workers, in a module that workers can import quickly."""

import ctypes
import itertools
import os
import signal
import subprocess
import time
from pathlib import Path

seen = []


def remember(job):
    seen.append(job)
    return seen


def misbehave(how):
    match how:
        case "raise":
            raise ValueError("bad tile")
        case "crash":
            ctypes.string_at(0)
        case "hang":
            ctypes.PyDLL(None).sleep(600)  # Holding the GIL.
        case "allocate":
            return bytearray(1 << 60)
        case "be killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "return a lambda":
            return lambda: None
        case "shout":
            os.write(1, b"noise")
            os.write(2, b"noise")
    return os.getpid()


class Unloadable:
    def __reduce__(self):
        return exec, ("raise RuntimeError('a broken import')",)


def nap(seconds):
    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def meet(job):
    """Returns only once `count` jobs have started."""
    directory, name, count = job
    Path(directory, str(name)).touch()
    wait_until(lambda: len(os.listdir(directory)) >= count)
    return name


def hang_with_a_child(path):
    child = subprocess.Popen(["sleep", "600"])
    Path(path).write_text(f"{os.getpid()} {child.pid}\n")
    misbehave("hang")


def hung_processes(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return path.read_text().split()


def wait_until_gone(pids):
    def gone(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        return state.strip()[:1] in ("", "Z")

    wait_until(lambda: all(map(gone, pids)))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def overlap(spans):
    ordered = sorted(spans)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(ordered))


def nap_where(seconds):
    return os.environ["KORCH_TEST_NODE"], nap(seconds)


def hang_on_second_node(path):
    if os.environ["KORCH_TEST_NODE"] == "second":
        hang_with_a_child(path)
    return os.environ["KORCH_TEST_NODE"]
