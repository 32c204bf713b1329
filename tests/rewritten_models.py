"""Small models after a few passes, and their values by a chosen rewrite, in the declared types."""

from dataclasses import replace

import numpy as np

from korch.dialects.constants import constant_attribute
from korch.dialects.evaluate import evaluate
from korch.dialects.graph import tensor_blocks
from korch.dialects.reader import read_graph
from korch.passes.fission import Fission
from korch.passes.precision import Narrow
from korch.passes.rewrite import Rewrite
from korch.passes.target import Target
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import run_passes

CPU = Target()
GPU = Target("cuda", "sm_90", 132)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def relative_error(found, wanted):
    return np.linalg.norm(np.ravel(found).astype(np.float64) - np.ravel(wanted)) / np.linalg.norm(wanted)


class Rewritten:
    def __init__(self, model, target=GPU, precision="exact", rules="all"):
        self.module = load_model(model).module
        replace(target, precision=precision).attach(self.module.operation)
        run_passes(self.module.operation, [Fission(), Rewrite(rules), Narrow()])
        self.graph = read_graph(next(tensor_blocks(self.module.operation)))
        self.primitives = [each for each in self.graph.primitives() if not each.output.constant]
        self.rules = {each.rule for each in self.primitives if each.rule}
        self.contractions = [each for each in self.primitives if each.contraction]

    def __call__(self, *inputs, by=()):
        """The outputs, taking the ways that the rules `by` offer wherever there is one."""
        graph, arguments = self.graph, list(self.graph.block.arguments)
        arrays = {
            tensor: graph.value_of(tensor) if constant_attribute(value) else inputs[arguments.index(value)]
            for tensor, value in graph.sources.items()
        }
        for tensor in graph.needed_for(graph.results):
            choices = graph.producers[tensor]
            chosen = next((each for each in choices if each.rule in by), choices[0])
            arrays[tensor] = evaluate(chosen, arrays.__getitem__)
        return [arrays[tensor] for tensor in graph.results]
