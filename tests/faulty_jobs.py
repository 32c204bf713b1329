"""Workers' jobs that go wrong for our own kernels. The number of columns of a kernel's output picks its fault."""

import re
from dataclasses import replace
from unittest import mock

from worker_jobs import misbehave

from korch.dialects.kernel import Store
from korch.dialects.scalar import const, rebuild, transform
from korch.passes.codegen.cpu import VectorGenerator
from korch.pipeline.trial import Build, build_together, run

COLUMNS = {
    "skipped tile": 35,
    "wrong edge": 37,
    "dropped mask": 38,
    "swapped operands": 39,
    "store out of bounds": 41,
    "crash": 45,
    "hang": 46,
    "be killed": 47,
}
_CHANGES = {
    "wrong edge": lambda expr: rebuild(expr, [expr.args[0], expr.args[1] + 1]) if expr.op == "min" else None,
    "dropped mask": lambda expr: const(True, "i1") if expr.op == "within" else None,
    "swapped operands": lambda expr: rebuild(expr, expr.args[::-1]) if expr.op == "subf" else None,
}
_executable = VectorGenerator.executable


def fault_of(kernel):
    return next((name for name, size in COLUMNS.items() if kernel.outputs[0].shape[-1] % size == 0), None)


def _spoiled(fault, generator, kernel, config, symbol):
    if fault in _CHANGES:
        (stage,) = kernel.stages
        stores = tuple(Store(each.target, transform(each.value, _CHANGES[fault])) for each in stage.stores)
        return _executable(generator, replace(kernel, stages=(replace(stage, stores=stores),)), config, symbol)
    if fault == "skipped tile":
        text = _executable(generator, kernel, {**config, "column_blocks": 2}, symbol)
        return re.sub(r"%count = arith.constant \d+", "%count = arith.constant 1", text)
    text = _executable(generator, kernel, config, symbol)
    return re.sub(r"dense<\[true[^]]*\]>", "dense<true>", text) if fault == "store out of bounds" else text


def stalls_the_compiler(job, faults=("hang", "be killed")):
    return isinstance(job, Build) and job.implementation.generator == "vector" and fault_of(job.kernel) in faults


def faulty_build(jobs):
    with mock.patch.object(VectorGenerator, "executable", lambda *args: _spoiled(fault_of(args[1]), *args)):
        for job in filter(stalls_the_compiler, jobs):
            misbehave(fault_of(job.kernel))
        return build_together(jobs)


def faulty_run(job):
    if fault_of(job.kernel) == "crash" and b"_dispatch_0" not in job.code:
        misbehave("crash")
    return run(job)
