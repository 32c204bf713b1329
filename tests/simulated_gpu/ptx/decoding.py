"""The table of instructions. A rule turns a statement into a step, once; a step is called with a machine and a mask."""

import re
from enum import IntEnum
from functools import cache

from simulated_gpu.ptx.memory import Fault

INTEGER, FLOAT = r"[bus](?:8|16|32|64)", r"(?:b?f16|f32|f64)"
_RULES = []


class Scope(IntEnum):
    """The threads that must reach an instruction together."""

    THREAD, WARP, BLOCK = range(3)


def instruction(pattern, scope=Scope.THREAD):
    """The pattern matches a whole opcode, so no modifier is ignored unawares. The rule gets operands, then groups."""

    def register(rule):
        _RULES.append((re.compile(pattern), rule, scope))
        return rule

    return register


@cache
def rule_for(opcode):
    for pattern, rule, scope in _RULES:
        if match := pattern.fullmatch(opcode):
            return rule, match.groups(""), scope
    raise Fault(f"unknown instruction {opcode}")


def computing(function, operands, *dtypes):
    """The step that gives its first operand a function of the others, each read as its type."""
    result, *names = operands
    sources = list(zip(names, dtypes[: len(names)], strict=True))

    def step(machine, mask):
        machine.set(result, function(*[machine.get(name, dtype) for name, dtype in sources]), mask)

    return step


def listed(operand):
    return operand if isinstance(operand, list) else [operand]


def no_effect(machine, mask):
    """For what only orders threads or memory: running in step does that already."""
