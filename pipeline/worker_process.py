"""One process that runs jobs in turn, and is replaced when a job crashes it or hangs."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event
from typing import TypeVar

import filelock
import pebble
from loky.backend import get_context

from korch.dialects.errors import KorchError

Job = TypeVar("Job")
Result = TypeVar("Result")

POLL_S = 0.05
START_ATTEMPTS = 3

# Kills its process group once either pipe closes, that is, once the worker or its parent has gone. It is a
# process because no thread can run while a hung kernel holds the GIL, and it takes a hung compiler along too.
WATCHDOG = "import os, select; select.select([0, 1], [], []); os.killpg(0, 9)"


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result."""

    reason: str
    transient: bool = False  # The machine may be to blame and not the job, so another run should try again.


class WorkerProcess:
    """Started by its first job. With a `device`, it measures, and each job holds that device's machine-wide lock."""

    def __init__(self, device: str | None = None) -> None:
        self._device = device
        self._pool: pebble.ProcessPool | None = None

    def run(
        self, function: Callable[[Job], Result], job: Job, timeout_s: float, cancelled: Event | None = None
    ) -> Result | Failure:
        cancelled = cancelled or Event()
        if self._device is None:
            return self._run(function, job, timeout_s, cancelled)

        path = Path(tempfile.gettempdir(), f"korch-{self._device}.lock")
        try:
            held = filelock.FileLock(path, mode=0o666).acquire(poll_interval=POLL_S, cancel_check=cancelled.is_set)
        except filelock.Timeout:
            raise CancelledError from None
        except OSError as error:
            raise KorchError(f"cannot lock {path}: {error.strerror}") from error
        with held:
            outcome = self._run(function, job, timeout_s, cancelled)
            if isinstance(outcome, Failure):  # A faulty kernel leaves a CUDA context, or the heap, unusable.
                self.stop()
            return outcome

    def _run(self, function: Callable[[Job], Result], job: Job, timeout_s: float, cancelled: Event) -> Result | Failure:
        for _ in range(START_ATTEMPTS):
            try:
                outcome = self._finished(function, job, timeout_s, cancelled).result()
                return outcome if isinstance(outcome, Failure) else pickle.loads(outcome)
            except BrokenExecutor:  # It died before it took the job, perhaps killed while idle.
                self.stop()
            except TimeoutError:
                self.stop()
                return Failure(f"timed out after {timeout_s:g} s", transient=True)
            except pebble.ProcessExpired as error:
                self.stop()
                return _death(error.exitcode)
        raise KorchError(f"worker processes die before they can run {function!r}")

    def _finished(self, function: Callable[[Job], Result], job: Job, timeout_s: float, cancelled: Event) -> Future:
        if self._pool is None:
            self._lifeline = Pipe(duplex=False)
            # Unlike "spawn" and "forkserver", loky's fresh interpreter does not run the user's script again.
            self._pool = pebble.ProcessPool(1, 0, _set_up, self._lifeline[:1], get_context("loky"))
        if not self._pool.active:
            raise BrokenExecutor
        future = self._pool.schedule(_attempt, (pickle.dumps((function, job)),), timeout=timeout_s)
        while not wait([future], POLL_S).done:
            if cancelled.is_set():
                self.stop()
                raise CancelledError
            if not self._pool.active:
                raise BrokenExecutor
        return future

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()
            self._pool = None
            for end in self._lifeline:
                end.close()


def _death(exit_code: int) -> Failure:
    if exit_code == -signal.SIGKILL:
        return Failure("killed, probably out of memory", transient=True)
    if exit_code < 0:
        return Failure(f"crashed: {signal.strsignal(-exit_code)}")
    return Failure(f"crashed: exit status {exit_code}")


def _attempt(task: bytes) -> bytes | Failure:
    """Does its own pickling, and makes text of an exception: Pebble's worker dies or hangs where pickling fails."""
    try:
        function, job = pickle.loads(task)
    except Exception as error:  # Such as from an import. The job is not to blame.
        raise KorchError(f"a worker process cannot load its job: {type(error).__name__}: {error}") from None
    try:
        return pickle.dumps(function(job))
    except MemoryError:
        return Failure("out of memory", transient=True)
    except BaseException as error:
        return Failure(f"{type(error).__name__}: {error}", transient=isinstance(error, OSError))


def _set_up(lifeline: Connection) -> None:
    os.setsid()
    with open(os.devnull, "r+b") as nowhere:
        for descriptor in (0, 1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    own_lifeline, _open_until_exit = os.pipe()
    subprocess.Popen([sys.executable, "-I", "-S", "-c", WATCHDOG], stdin=lifeline.fileno(), stdout=own_lifeline)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Pebble's handler cannot run while native code hangs.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # Short of memory, Linux should kill a worker and spare the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
