"""A real Ray cluster of two nodes, kept to the loopback address."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import worker_jobs as jobs
from onnx.numpy_helper import to_array
from small_models import dense_layer

import korch
from korch.dialects.errors import KorchError
from korch.pipeline.cluster import ClusterWorkers
from korch.pipeline.workers import LocalWorkers

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_two_nodes_and_the_loss_of_one(closed_port):
    # Ray reads its settings on import, hence a process of its own. The paths of its sockets must be short.
    with tempfile.TemporaryDirectory() as home:
        # With no launcher's file, Ray asks the clouds' metadata addresses where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{closed_port}",  # It reports that they are off.
            "no_proxy": "*",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its own address by the route to a public one.
            "RAY_health_check_period_ms": "500",
            "PYTHONPATH": str(Path(__file__).parent),
        }
        subprocess.run([sys.executable, __file__, home], env=os.environ | settings, check=True, timeout=180)


@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1:{}", "refused"), ("local", "expected HOST:PORT"), ("http://127.0.0.1:{}", "expected HOST:PORT")],
)
def test_bad_address(address, message, closed_port):
    with ClusterWorkers(address.format(closed_port)) as workers, pytest.raises(KorchError, match=message):
        list(workers.map(abs, [1], timeout_s=1, alone=False))


def add_node(cluster, home, name, **head_settings):
    os.environ["KORCH_TEST_NODE"] = name
    os.environ["TMPDIR"] = tempfile.mkdtemp(dir=home)  # As on a machine of its own, it has its own lock.
    return cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, resources={"TPU": 0}, **head_settings)


def optimize_on(address, home):
    model = dense_layer()
    with mock.patch.object(LocalWorkers, "map", side_effect=AssertionError("a job ran outside the cluster")):
        module = korch.optimize(model, target="cpu", budget=0, cache=home / "cache", cluster=address)
    assert not module.plan["estimated"] and module.plan["korch_note"] is None
    assert module.plan["trials"] > 0 and module.plan["measured_us"] > 0
    x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    np.testing.assert_allclose(module(x), np.tanh(x @ to_array(model.graph.initializer[0])), atol=1e-5)


def use_two_nodes(home):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        add_node(cluster, home, "first", include_dashboard=False, no_monitor=True)
        second = add_node(cluster, home, "second")
        optimize_on(cluster.address, home)
        with ClusterWorkers(cluster.address) as workers:
            naps = [nap for _, nap in workers.map(jobs.nap_where, [0.05] * 8, timeout_s=60, alone=True)]
            for name in ("first", "second"):
                spans = [span for node, span in naps if node == name]
                assert spans and not jobs.overlap(spans)

            faults = dict(workers.map(jobs.misbehave, ["crash", "hang"], timeout_s=1, alone=False))
            assert "Segmentation fault" in faults[0].reason and "timed out" in faults[1].reason

            pids = home / "pids"
            outcomes = workers.map(jobs.hang_on_second_node, [pids] * 4, timeout_s=600, alone=False)
            finished = [next(outcomes)]
            hung = jobs.hung_processes(pids)
            cluster.remove_node(second, allow_graceful=False)
            assert sorted([*finished, *outcomes]) == [(index, "first") for index in range(4)]
            jobs.wait_until_gone(hung)

            measured = dict(workers.map(jobs.misbehave, ["behave"] * 3, timeout_s=60, alone=True))
            assert len(measured) == 3 and len(set(measured.values())) == 1
        jobs.wait_until_gone([measured[0]])
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    use_two_nodes(Path(sys.argv[1]))
