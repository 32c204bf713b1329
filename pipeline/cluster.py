"""Workers on the machines of a Ray cluster. Each Ray actor holds one of the local pool's worker processes."""

import importlib.util
import logging
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from korch.dialects.errors import KorchError
from korch.pipeline.worker_process import POLL_S, Failure, Job, Result, WorkerProcess
from korch.pipeline.workers import Slot, SlotLost, SlotWorkers

CONNECT_TIMEOUT_S = 10


class ClusterWorkers(SlotWorkers):
    """Compiles on every core of the cluster at `address`: HOST:PORT, or ray://HOST:PORT from outside it.

    Measures on each GPU, or on each machine when there is no GPU or `use_gpus` is off. Those devices must be
    alike, and each machine needs this version of korch. The jobs of a lost machine run again on the others.
    """

    are_local = False

    def __init__(self, address: str, *, use_gpus: bool = True) -> None:
        super().__init__()
        if importlib.util.find_spec("ray") is None:
            raise KorchError("a cluster needs Ray: pip install 'ray[client]'")
        self._address = address
        self._use_gpus = use_gpus
        self._connected = False

    def _make_slots(self, alone: bool) -> Sequence[Slot]:
        import ray

        if not ray.is_initialized():  # A caller that uses Ray itself keeps its own connection.
            _connect(self._address)
            self._connected = True
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        cores = [node for node, resources in nodes.items() for _ in range(int(resources.get("CPU", 0)))]
        gpus = [(node, number) for node, resources in nodes.items() for number in range(int(resources.get("GPU", 0)))]
        if not cores:
            raise KorchError(f"the cluster at {self._address} has no machine with a CPU to spare")

        if not alone:
            return [_ActorSlot(node) for node in cores]
        if gpus and self._use_gpus:
            # A machine's first GPU shares its lock with the runs that are started on that machine.
            return [_ActorSlot(node, f"gpu{number}" if number else "machine", gpus=1) for node, number in gpus]
        return [_ActorSlot(node, "machine") for node in dict.fromkeys(cores)]

    def __exit__(self, *exception: object) -> None:
        import ray

        try:
            super().__exit__(*exception)
        finally:
            if self._connected:
                ray.shutdown()
                self._connected = False


def _connect(address: str) -> None:
    import ray

    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or parts.port is None:
            raise ValueError("expected HOST:PORT or ray://HOST:PORT")
        # Ray would retry a wrong address for many minutes.
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise KorchError(f"cannot join the cluster at {address}: {error}") from error


class _ActorSlot:
    """A `WorkerProcess` on one node. A job's crash ends only that process, so a dead actor means a lost node."""

    def __init__(self, node: str, device: str | None = None, gpus: int = 0) -> None:
        self._node = node
        self._device = device
        self._gpus = gpus
        self._actor: Any = None

    def run(self, function: Callable[[Job], Result], job: Job, timeout_s: float, cancelled: Event) -> Result | Failure:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if self._actor is None:
            here = NodeAffinitySchedulingStrategy(self._node, soft=False)
            # Reserves no core, since compiling and measuring take turns on the same ones.
            remote = ray.remote(num_cpus=0, num_gpus=self._gpus, scheduling_strategy=here)(WorkerProcess)
            self._actor = remote.remote(self._device)
        try:
            outcome = self._actor.run.remote(function, job, timeout_s)
            while not ray.wait([outcome], timeout=POLL_S)[0]:
                if cancelled.is_set():
                    self.stop()
                    raise CancelledError
            return ray.get(outcome)
        except ray.exceptions.RayTaskError as error:
            raise KorchError(f"a machine of the cluster cannot run jobs: {error.cause}") from error
        except ray.exceptions.RayError as error:
            self.stop()
            raise SlotLost(str(error).strip().rpartition("\n")[2]) from error

    def stop(self) -> None:
        import ray

        if self._actor is not None:
            ray.kill(self._actor)  # Its worker process dies with it.
            self._actor = None
