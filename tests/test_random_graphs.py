"""Random graphs by random valid plans, against float64. `scripts/random_graphs.py` runs many more."""

import random

import numpy as np
import pytest
from graph_drawing import Drawing, draw_graph, transposed_convolution
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from random_plans import CPUS, GPU, compiled_outputs, faults_of, import_graphs, interpreted_outputs

from korch.dialects.errors import Unsupported


def graphs_for(seeds):
    return [draw_graph(random.Random(seed), f"g{seed}_") for seed in seeds]


def assert_right(graphs, outputs):
    faults = [f"{fault}\n{graph}" for graph, fault in zip(graphs, faults_of(graphs, outputs)) if fault]
    assert not faults, "\n".join(faults)


@settings(max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False).map(draw_graph), st.sampled_from([*CPUS, GPU]), st.integers(0, 99))
def test_fission_rewrites_and_stages_keep_the_meaning(graph, target, seed):
    if target == GPU:
        pytest.importorskip("triton")
    try:
        outputs = interpreted_outputs(import_graphs([graph]), target, seed, [])
    except Unsupported:  # An empty tensor is left to IREE.
        reject()
    assert_right([graph], outputs)


@pytest.mark.parametrize("seed", range(len(CPUS)))
def test_compiled_for_a_cpu(seed):
    graphs, chosen = graphs_for(range(8 * seed, 8 * seed + 8)), []
    assert_right(graphs, compiled_outputs(import_graphs(graphs), CPUS[seed], seed, chosen))
    assert {"map", "reduce", "contract"} <= {choice.candidate.placement.kernel.form for choice in chosen}


def test_as_ptx_in_the_emulator():
    pytest.importorskip("triton")
    from cuda_emulation import emulate

    graphs, chosen = graphs_for(range(12)), []
    assert_right(graphs, interpreted_outputs(import_graphs(graphs), GPU, 0, chosen, execute=emulate))
    assert sum(choice.implementation.generator == "triton" for choice in chosen) >= len(graphs)


def test_the_tolerance_catches_a_small_error():
    values = [value for graph in graphs_for(range(40)) for value in graph.outputs if value.dtype == np.float32]
    assert not any(value.fault(value.runs[0]) for value in values)
    assert sum(bool(value.fault(value.runs[0] * 1.001)) for value in values) > 0.8 * len(values)


@pytest.mark.parametrize("seed", range(4))
def test_a_transposed_convolution_spreads_nan_only_through_its_taps(seed):
    graph = Drawing(random.Random(seed), "")
    x = graph.rng.standard_normal((1, 2, 4, 5), np.float32)
    x[0, 1, 2, 2] = np.nan
    graph.between = lambda low, high: 2 if high == 2 else 1 + seed  # A stride of 2, and 1 to 4 taps.
    graph.outputs = [transposed_convolution(graph, graph.given(x))]
    assert_right([graph], interpreted_outputs(import_graphs([graph]), CPUS[0], seed, []))
