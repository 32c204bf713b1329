"""What can be said of a kernel and its configuration without compiling it, as numbers to learn from."""

import math
from collections import Counter
from functools import lru_cache

from korch.dialects.expr import Expr, points, split_sum
from korch.dialects.kernel import Kernel, Stage
from korch.passes.codegen.generator import Config, Generator
from korch.passes.codegen.workload import workload

ESTIMATE = "estimate_us"  # The generator's own. Sizes, unlike it, are given as logarithms.


def features(kernel: Kernel, generator: Generator, config: Config) -> dict[str, float]:
    if kernel.form == "group":  # Its latency is its members' doing, and they are learned from apart.
        return {}
    return _of_kernel(kernel, generator) | config_features(config)


def config_features(config: Config) -> dict[str, float]:
    return {f"config_{name}": _log(value) for name, value in config.items()}


@lru_cache(maxsize=1 << 15)
def _of_kernel(kernel: Kernel, generator: Generator) -> dict[str, float]:
    estimate_us, work, target = generator.estimate_us(kernel), workload(kernel), generator.target
    lead = max(kernel.stages, key=lambda stage: (stage.contraction is not None, points((*stage.axes, *stage.reduced))))
    ops = Counter(expr.op for stage in kernel.stages for expr in stage.nodes)
    processor_us = estimate_us * target.processors
    sizes = {
        "multiply_adds": work.multiply_adds,
        "operations": work.operations,
        "weight_bytes": work.weight_bytes,
        "activation_bytes": work.activation_bytes,
        "output_bytes": sum(tensor.nbytes for tensor in kernel.outputs),
        "scratch_bytes": sum(stage.result.nbytes for stage in kernel.stages if stage.result not in kernel.outputs),
        "multiply_adds_per_us": work.multiply_adds / processor_us,
        "operations_per_us": work.operations / processor_us,
        "bytes_per_us": work.bytes / processor_us,
        "stages": len(kernel.stages),
        "contractions": sum(stage.contraction is not None for stage in kernel.stages),
        "reductions": ops["reduce"],
        "inputs": len(kernel.inputs),
        "outputs": len(kernel.outputs),
        "element_bytes": kernel.outputs[0].nbytes / max(kernel.outputs[0].size, 1),
        "nodes": ops.total(),
        "loads": ops["load"],
        "guards": ops["within"],
        "clamps": ops["min"] + ops["max"],
        "divisions": ops["floordiv"] + ops["mod"],
        "strided_accesses": sum(map(_strided_accesses, kernel.stages)),
        **_extents(lead),
        "processors": target.processors,
        "vector_bytes": target.vector_bytes,
        "registers": target.registers,
    }
    return {ESTIMATE: estimate_us} | {name: _log(size) for name, size in sizes.items()}


def _extents(stage: Stage) -> dict[str, int]:
    """Any loop nest as a batch of M x N results that each take K steps."""
    product = stage.contraction
    batch, m, n = (product.batch, product.m, product.n) if product else ((), stage.axes[:-1], stage.axes[-1:])
    return {
        "batch": points(batch),
        "m": points(m),
        "n": points(n),
        "k": points(stage.reduced),
        "inner_m": points(m[-1:]),
        "inner_k": points(stage.reduced[-1:]),
    }


def _strided_accesses(stage: Stage) -> int:
    """Those that jump through memory along the stage's innermost axis."""
    innermost = [axis for axis in stage.axes if axis.op == "var"][-1:]
    accesses = [*stage.loads, *(store.target for store in stage.stores)]
    return sum(_is_strided(access, axis) for access in accesses for axis in innermost)


def _is_strided(access: Expr, axis: Expr) -> bool:
    if axis not in access.vars:
        return False
    last = [index for index, extent in zip(access.args, access.data.shape) if extent > 1][-1:]
    return not any(split_sum(index)[1].get(axis) == 1 for index in last)


def _log(size: float) -> float:
    return round(math.log2(1 + size), 3)
