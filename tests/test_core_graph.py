"""The reader and the writer, the candidates, and how many kernels the usual patterns take."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from graph_drawing import draw_graph
from iree.compiler import ir
from onnx_cases import make_model
from random_plans import import_graphs

from korch.dialects.constants import read_array
from korch.dialects.errors import Unsupported
from korch.dialects.expr import axes_of
from korch.dialects.graph import Graph, Sink, tensor_blocks
from korch.dialects.kernel import fingerprint
from korch.dialects.ops import KERNEL, ops_named
from korch.dialects.reader import read_graph
from korch.dialects.scalar import apply, load
from korch.dialects.writer import write_graph
from korch.passes.candidates import Identify
from korch.passes.candidates.forming import place
from korch.passes.candidates.growth import CandidateGrower
from korch.passes.fission import Fission
from korch.passes.rewrite import Rewrite
from korch.passes.selection.oracle import Oracle
from korch.passes.selection.select import Select
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import run_passes


@pytest.fixture(scope="module")
def block():
    module = import_graphs([draw_graph(random.Random(seed), f"g{seed}_") for seed in range(25)]).module.operation
    run_passes(module, [Fission(), Rewrite()])
    with module.context, ir.Location.unknown():
        yield next(tensor_blocks(module))


def structure(graph):
    keys = []
    for primitive in graph.primitives():
        kernel = place([primitive], [primitive.output]).kernel
        keys.append((fingerprint(kernel.primitives), primitive.rule or "", primitive.origins))
    return sorted(keys)


def test_writing_and_reading_change_nothing(block):
    before = structure(read_graph(block))
    write_graph(read_graph(block))
    assert block.owner.verify()
    assert len(before) > 50 and structure(read_graph(block)) == before


@pytest.mark.parametrize("size", [4, 300])
def test_bf16_constants_are_read_in_each_form_that_mlir_prints(size):
    array = np.resize([np.nan, -np.inf, -0.0, 1.2265625e-30], size).astype(ml_dtypes.bfloat16).reshape(2, -1)
    with ir.Context(), ir.Location.unknown():
        attribute = ir.DenseElementsAttr.get(array.view(np.int16), type=ir.Type.parse(f"tensor<2x{size // 2}xbf16>"))
        assert read_array(attribute).tobytes() == array.tobytes()


def test_candidates_are_convex_and_cover_the_graph(block):
    graph, ancestors = read_graph(block), {}
    for primitive in graph.primitives():
        own = ancestors.setdefault(primitive.output, set())
        own.update(primitive.inputs, *(ancestors.get(each, ()) for each in primitive.inputs))
    candidates = list(CandidateGrower(graph, 10))
    for placement in (each.placement for each in candidates):
        assert not any(ancestors.get(each, set()).intersection(placement.outputs) for each in placement.inputs)
    alone = {each.primitives[0] for each in candidates if len(each.primitives) == 1}
    assert alone == {each for each in graph.primitives() if not each.output.constant}
    assert any(len(each.placement.outputs) > 1 for each in candidates)


def elementwise_graph(draw, size):
    """Each primitive reads two tensors, so none is tied to another, and any set of them can be one kernel."""
    graph, axes = Graph(None), axes_of([8])
    tensors = [graph.new_tensor([8], "f32") for _ in range(2)]
    for _ in range(size):
        tensors.append(graph.define([8], apply("subf", *(load(each, axes) for each in draw.sample(tensors[-4:], 2)))))
    graph.ranks = {tensor: rank for rank, tensor in enumerate(tensors)}
    read = {tensor for ways in graph.producers.values() for tensor in ways[0].inputs}
    graph.sinks = [Sink(None, None, tensor) for tensor in graph.producers if tensor not in read]
    return graph


def differences_of_execution_states(graph):
    """The paper's convex subgraphs. A state is a set of primitives that holds the producers of all their inputs."""
    primitives = graph.primitives()
    subsets = (frozenset(each) for n in range(len(primitives) + 1) for each in itertools.combinations(primitives, n))
    states = [each for each in subsets if all(graph.producer(x) in {*each, None} for p in each for x in p.inputs)]
    return {later - earlier for earlier in states for later in states if earlier < later}


@pytest.mark.parametrize("seed", range(20))
def test_candidates_agree_with_pairs_of_execution_states(seed):
    graph = elementwise_graph(random.Random(seed), 6)
    convex, readers, found = differences_of_execution_states(graph), graph.consumers(), set()
    for candidate in CandidateGrower(graph, 6):
        members, outputs = frozenset(candidate.primitives), candidate.placement.outputs
        found.add(members)
        # Only by computing again what another kernel computes too may a candidate leave the paper's sets.
        recomputes = any(each.output not in outputs and not members >= set(readers[each.output]) for each in members)
        assert members in convex or recomputes
    for members in convex:  # Sets with several outputs are pruned by rank, and those with one never.
        if sum(each.output in graph.results or not members >= set(readers[each.output]) for each in members) == 1:
            assert members in found


class FewestKernels(Oracle):
    def estimate_us(self, kernel, generator):
        if generator.name == "iree":
            raise Unsupported
        generator.estimate_us(kernel)
        return 1.0


def assert_kernel_count(count, nodes, inputs, outputs=("y",), **constants):
    module = load_model(make_model(nodes, inputs, outputs, constants)).module.operation
    run_passes(module, [Fission(), Rewrite(), Identify(), Select(oracle=FewestKernels())])
    assert sum(len(ops_named(block, KERNEL)) for block in tensor_blocks(module)) == count


RAMP = np.linspace(-1, 1, 8 * 8 * 9, dtype=np.float32)
X, IMAGE = {"x": (8, 8)}, {"x": (1, 8, 6, 6)}


def test_softmax_and_norms_are_one_kernel():
    assert_kernel_count(1, "e = Tanh(x)\ny = Softmax(e)", X)
    assert_kernel_count(1, "y = LayerNormalization(x, g, g)", X, g=RAMP[:8])


def test_layout_and_elementwise_work_join_a_contraction():
    nodes = 'p = Pad<mode="reflect">(x, pads)\nc = Conv(p, w, b)\ny = Relu(c)'
    assert_kernel_count(1, nodes, IMAGE, pads=[0, 0, 1, 1] * 2, w=RAMP.reshape(8, 8, 3, 3), b=RAMP[:8])


def test_attention_is_one_kernel():
    assert_kernel_count(1, "s = MatMul(x, k)\np = Softmax(s)\ny = MatMul(p, v)", {**X, "k": (8, 16), "v": (16, 8)})


def test_a_result_that_is_read_again_is_a_second_output():
    assert_kernel_count(1, "z = Exp(x)\ny = Mul(z, x)", X, ("y", "z"))


def test_unrelated_results_take_a_kernel_each_and_a_reshape_none():
    assert_kernel_count(2, "y = Exp(x)\nz = Tanh(x)", X, ("y", "z"))
    assert_kernel_count(0, "y = Reshape(x, shape)", X, shape=[64])
