"""Running jobs that may crash or hang: compiling in parallel, measuring alone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Protocol, Self

import loky

from korch.dialects.errors import KorchError
from korch.pipeline.worker_process import Failure, Job, Result, WorkerProcess

__all__ = ["Failure", "LocalWorkers", "Slot", "SlotLost", "SlotWorkers", "Workers"]

MAX_LOSSES = 3  # A job that was on this many lost machines may be what takes them down.


class Workers(Protocol):
    """A context manager, used from one thread. Processes start with their first job, and keep their globals."""

    are_local: bool  # Whether a job can open this process's files.

    def map(
        self, function: Callable[[Job], Result], jobs: Iterable[Job], *, timeout_s: float, alone: bool
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Yield (index of the job, outcome) as jobs finish. Closing the iterator ends the jobs still running.

        `function` is importable, and jobs and results can be pickled. `timeout_s` is for each job, and leaves
        out waiting and start-up. With `alone`, a device runs one job at a time and nothing else of ours runs.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...


class Slot(Protocol):
    """A place that runs one job at a time."""

    def run(self, function: Callable[[Job], Result], job: Job, timeout_s: float, cancelled: Event) -> Result | Failure:
        """Block until the job ends or `cancelled` is set."""

    def stop(self) -> None: ...


class SlotLost(Exception):
    """The slot's machine has gone, through no known fault of the job."""


class SlotWorkers:
    """Deals jobs out to slots. Jobs start only while the caller waits for a result."""

    def __init__(self) -> None:
        self._slots: dict[bool, list[Slot]] = {}  # By `alone`.
        self._running: dict[Future, Event] = {}  # Of all maps, each with the event that cancels it.

    def _make_slots(self, alone: bool) -> Sequence[Slot]:
        raise NotImplementedError

    def map(
        self, function: Callable[[Job], Result], jobs: Iterable[Job], *, timeout_s: float, alone: bool
    ) -> Iterator[tuple[int, Result | Failure]]:
        waiting = deque((index, job, 0) for index, job in enumerate(jobs))
        if waiting and alone not in self._slots:
            self._slots[alone] = list(self._make_slots(alone))
        slots = self._slots.get(alone, [])
        mine: dict[Future, tuple[Slot, int, Job, int]] = {}
        cancelled = Event()
        threads = ThreadPoolExecutor(max(len(slots), 1))
        try:
            while waiting or mine:
                wait(self._running.keys() - mine.keys())  # The caller may be in the middle of another map.
                busy = [slot for slot, *_ in mine.values()]
                for slot in slots:
                    if waiting and slot not in busy:
                        index, job, losses = waiting.popleft()
                        future = threads.submit(slot.run, function, job, timeout_s, cancelled)
                        mine[future] = (slot, index, job, losses)
                        self._running[future] = cancelled

                for future in wait(mine, return_when=FIRST_COMPLETED).done:
                    slot, index, job, losses = mine.pop(future)
                    del self._running[future]
                    if not isinstance(future.exception(), SlotLost):
                        yield index, future.result()
                        continue
                    if slot in slots:
                        slots.remove(slot)
                    if not slots:
                        del self._slots[alone]
                        raise KorchError(f"no machine is left to run jobs: {future.exception()}")
                    if losses + 1 < MAX_LOSSES:
                        waiting.append((index, job, losses + 1))
                    else:
                        yield index, Failure("each machine that ran it was lost", transient=True)
        finally:
            cancelled.set()
            threads.shutdown()
            for future in mine:
                del self._running[future]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for cancelled in self._running.values():
            cancelled.set()
        wait(self._running)
        with ThreadPoolExecutor() as threads:
            stops = [threads.submit(slot.stop) for slots in self._slots.values() for slot in slots]
        self._slots.clear()
        for stop in stops:
            stop.result()


class LocalWorkers(SlotWorkers):
    """`count` processes that compile (by default one for each usable core), and one more that measures."""

    are_local = True

    def __init__(self, count: int | None = None) -> None:
        super().__init__()
        self.count = count or loky.cpu_count()

    def _make_slots(self, alone: bool) -> Sequence[Slot]:
        if alone:
            return [WorkerProcess(device="machine")]
        return [WorkerProcess() for _ in range(self.count)]
