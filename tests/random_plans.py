"""Running graphs by random valid plans and configurations, with no check or fall-back in between."""

import random

import numpy as np
from onnx_cases import make_model

from korch.dialects.evaluate import Evaluator, evaluate, grid
from korch.dialects.expr import extents
from korch.passes.candidates import Identify
from korch.passes.fission import Fission
from korch.passes.lower import Lower
from korch.passes.rewrite import Rewrite
from korch.passes.selection.oracle import Oracle
from korch.passes.selection.select import Select
from korch.passes.target import Target
from korch.pipeline import hal
from korch.pipeline.check.kernel import poison
from korch.pipeline.check.meaning import Interpreter
from korch.pipeline.compiler import bytecode, iree_compile
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.passes import run_passes
from korch.pipeline.signature import entry_function

# LLVM splits or joins vectors as this machine needs, so the schedules of other CPUs run here too.
CPUS = [
    Target(processors=processors, vector_bytes=vector_bytes, registers=registers)
    for processors, vector_bytes, registers in ((2, 32, 16), (3, 16, 32), (8, 64, 32), (1, 32, 16))
]
GPU = Target("cuda", "sm_90", 132)


class RandomOracle(Oracle):
    """Latencies so scattered that any plan may be the cheapest. A kernel's draws do not depend on other kernels."""

    def __init__(self, seed):
        self._seed = seed
        self._rewritten, self._originals = set(), {}

    def admits(self, candidate):
        self._rewritten.update(each.output for each in candidate.primitives if each.rule)
        self._originals[candidate.placement.kernel] = [each.output for each in candidate.primitives if not each.rule]
        return True

    def _random(self, kernel):
        return random.Random(f"{self._seed}{kernel.key}")

    def estimate_us(self, kernel, generator):
        generator.estimate_us(kernel)
        # A rewrite takes more kernels, and would seldom win by chance. So two seeds in three shun the originals.
        shunned = len(self._rewritten.intersection(self._originals[kernel])) * bool(self._seed % 3)
        # IREE's own kernels are chosen only where ours refuse: nothing here would drop one that is wrong.
        return self._random(kernel).lognormvariate(0, 2) + 50 * shunned + 1e6 * (generator.name == "iree")

    def seeds(self, kernel, generator):
        draw = self._random(kernel)
        seed = draw.choice(generator.seeds(kernel))
        changes = {name: draw.choice(values) for name, values in generator.space(kernel).items() if draw.random() < 0.5}
        return [{**seed, **changes} if generator.is_valid(kernel, {**seed, **changes}) else seed]


def import_graphs(graphs):
    """One model that holds them side by side, since each import and each compilation has a large fixed cost."""
    inputs = {name: array for graph in graphs for name, array in graph.inputs.items()}
    constants = {name: array for graph in graphs for name, array in graph.constants.items()}
    nodes = "\n".join(line for graph in graphs for line in graph.nodes)
    outputs = [value.name for graph in graphs for value in graph.outputs]
    return load_model(make_model(nodes, inputs, outputs, constants, opset=22), inputs=inputs)


def select_at_random(model, target, seed, observer):
    module = model.module.operation
    target.attach(module)
    run_passes(module, [Fission(), Rewrite(), Identify(), Select(oracle=RandomOracle(seed), observer=observer)])


def compiled_outputs(model, target, seed, chosen):
    select_at_random(model, target, seed, lambda decision: chosen.extend(decision.plan))
    Lower()(model.module.operation)
    device = hal.get_device("local-task", 2)
    vmfb = iree_compile(bytecode(model.module.operation), find_device("cpu").flags)
    name = entry_function(model.module.operation).attributes["sym_name"].value
    results = hal.Program(hal.open_module(vmfb), device).function(name)([hal.upload(device, x) for x in model.samples])
    return [
        hal.download(device, view, spec.dtype) if all(spec.shape) else np.empty(view.shape, spec.dtype)
        for view, spec in zip(results, model.outputs, strict=True)
    ]


def run_stages(kernel, inputs):
    """What a kernel's stages, and not its primitives, mean in NumPy."""
    arrays = dict(zip(kernel.inputs, inputs))
    for stage in kernel.stages:
        domain = (*stage.axes, *stage.reduced)
        at, shape = Evaluator(grid(domain), arrays.__getitem__), extents(stage.axes) + (1,) * len(stage.reduced)
        for store in stage.stores:
            written = arrays[store.tensor] = poison(store.tensor)
            places = tuple(np.broadcast_to(at(index), shape) for index in store.target.args)
            written[places] = np.broadcast_to(at(store.value), shape) if places else at(store.value).item()
    return [arrays[tensor] for tensor in kernel.outputs]


class _PlanInterpreter(Interpreter):
    def run_plan(self, plan, run_choice):
        for choice in plan:
            placement = choice.candidate.placement
            inputs = [self._graph.value_of(x) if x.constant else self._array_of(x) for x in placement.inputs]
            self._arrays.update(zip(placement.outputs, run_choice(placement.kernel, choice.implementation, inputs)))
        self._arrays.update({each: self._graph.value_of(each) for each in self._graph.results if each.constant})
        return [self._value_of(value) for value in self._returned]


def plan_outputs(model, decision, target, execute=None):
    """Our own kernels are run by `execute(kernel, config, target, inputs)`, if there is one."""

    def run_choice(kernel, implementation, inputs):
        if execute and implementation.generator != "iree":
            return execute(kernel, implementation.config, target, inputs)
        return run_stages(kernel, inputs)

    return _PlanInterpreter(model.module.operation, model.samples).run_plan(decision.plan, run_choice)


def interpreted_outputs(model, target, seed, chosen, *, execute=None):
    """Raises `Unsupported` where an op was left to IREE."""
    module, outputs = model.module.operation, []

    def observe(decision):
        chosen.extend(decision.plan)
        outputs.extend(plan_outputs(model, decision, target, execute))

    select_at_random(model, target, seed, observe)
    with module.context:
        return outputs or Interpreter(module, model.samples, evaluate).run()


def faults_of(graphs, outputs):
    """For each graph, how its outputs are wrong, or None."""
    found = iter(outputs)
    return ["; ".join(filter(None, [value.fault(next(found)) for value in graph.outputs])) or None for graph in graphs]
