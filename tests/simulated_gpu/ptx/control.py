"""Branches, calls and barriers: which threads run which instruction next.

Threads that part at a branch wait under their positions in the code, and the earliest go first, so they meet again
where their paths join. Where whole blocks part, as on their numbers, they go on in separate machines.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simulated_gpu.ptx.decoding import Scope, instruction, no_effect, rule_for
from simulated_gpu.ptx.machine import PRED, WARP, Registers
from simulated_gpu.ptx.memory import Fault, require


class Instruction(NamedTuple):
    text: str
    guard: str | None
    scope: Scope = Scope.THREAD
    step: Callable | None = None
    target: int | None = None


def decode(statement, function, module):
    text, guard, opcode, operands, _ = statement
    if opcode in ("bra", "bra.uni"):
        return Instruction(text, guard, target=function.position_of(operands[0], statement))
    if opcode == "ret" or (opcode == "exit" and function.is_entry):
        return Instruction(text, guard, target=len(function.statements))
    if opcode in ("call", "call.uni"):
        has_results = isinstance(operands[0], list)
        return Instruction(text, guard, step=_call(module, *(operands if has_results else [[], *operands])))
    rule, groups, scope = rule_for(opcode)
    return Instruction(text, guard, scope, rule(operands, *groups))


def run(machine, function):
    parts = [(machine, 0)]
    while parts:
        machine, start = parts.pop()
        parts += _follow(machine, function, {start: None})


def _follow(machine, function, waiting):
    """Runs until all threads return, or the blocks part. Returns the machines that go on, and from where."""
    code = function.code

    def send(position, threads):
        if position in waiting:
            threads = threads | waiting[position]
            threads = None if threads.all() else threads
        if position < len(code):
            waiting[position] = threads

    while waiting:
        position = min(waiting, key=lambda each: (code[each].scope, each))
        active = waiting.pop(position)
        text, guard, scope, step, target = code[position]
        mask, is_taken = (active, True) if guard is None else _guarded(active, machine.get(guard, PRED))
        if not is_taken:
            send(position + 1, active)
        elif step:
            try:
                if scope and waiting:
                    _check_together(machine, scope, active, waiting.values())
                step(machine, mask)
            except Fault as fault:
                raise Fault(f"{fault}, at `{text}` in {function.name}") from None
            send(position + 1, active)
        elif mask is active:
            send(target, active)
        elif active is None and mask.shape[1] == 1 and function.is_entry:
            return [(machine.of_blocks(mask[:, 0]), target), (machine.of_blocks(~mask[:, 0]), position + 1)]
        else:
            send(target, mask)
            send(position + 1, ~mask if active is None else active & ~mask)
    return []


def _guarded(active, predicate):
    """The threads that pass, which is `active` itself if all do, and whether there are any."""
    if active is None:
        return (None, True) if predicate.all() else (predicate, predicate.any())
    mask = active & predicate
    return (active, True) if (mask == active).all() else (mask, mask.any())


def _check_together(machine, scope, active, others):
    def teams(mask):
        size = WARP if scope == Scope.WARP else machine.shape[1]
        return np.broadcast_to(mask, machine.shape).reshape(-1, size).any(axis=1)

    for other in others:
        require(not (teams(active) & teams(other)).any(), f"part of a {scope.name.lower()} waits elsewhere")


def _call(module, results, name, arguments=()):
    callee = module.functions.get(name)
    require(callee and callee.statements, f"unknown function {name}")

    def step(machine, mask):
        outer = machine.registers
        passed = {parameter: outer[argument] for parameter, argument in zip(callee.parameters, arguments, strict=True)}
        machine.registers = inner = Registers(callee.register_bytes, machine.fixed | passed)
        _follow(machine, callee, {0: mask})
        machine.registers = outer
        for result, returned in zip(results, callee.results, strict=True):
            machine.set(result, inner[returned], mask)

    return step


@instruction(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?", Scope.BLOCK)
def barrier(operands):
    require(len(operands) == 1, "a barrier for part of a block is not emulated")
    return no_effect


@instruction(r"bar\.warp\.sync", Scope.WARP)
@instruction(r"fence\.[\w.:]+|membar\.\w+")
def fence(operands):
    return no_effect


@instruction("trap")
def trap(operands):
    return lambda machine, mask: require(False, "a trap")
