"""Instructions that pass values between the lanes of a warp. All 32 lanes must take part."""

import numpy as np

from simulated_gpu.ptx.decoding import Scope, instruction, listed
from simulated_gpu.ptx.machine import PRED, S32, TYPES, U32, WARP
from simulated_gpu.ptx.memory import require

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    **dict.fromkeys(("and", "all"), np.bitwise_and),
    **dict.fromkeys(("or", "any", "ballot"), np.bitwise_or),
    "xor": np.bitwise_xor,
}


def _lanes(machine, members):
    require((machine.get(members, S32) == -1).all(), "an instruction for part of a warp is not emulated")
    return machine.get("%laneid", S32)


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32", Scope.WARP)
def shuffle(operands, mode):
    results, source, distance, packed_limits, members = operands

    def step(machine, mask):
        lane, b, limits = _lanes(machine, members), machine.get(distance, S32) & 31, machine.get(packed_limits, S32)
        segment = limits >> 8 & 31
        limit = lane & segment | limits & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        is_inside = other >= limit if mode == "up" else other <= limit
        threads = np.arange(machine.shape[1]) + np.where(is_inside, other - lane, 0)
        value = machine.get(source, U32)
        if value.shape[1] > 1:
            value = value.take(threads[0], axis=1) if len(threads) == 1 else np.take_along_axis(value, threads, axis=1)
        for name, result in zip(listed(results), (value, is_inside)):
            machine.set(name, result, mask)

    return step


@instruction(rf"(?:redux|vote)\.sync\.({'|'.join(_REDUCTIONS)})\.([bus]32|pred)", Scope.WARP)
def reduce(operands, name, type_name):
    (result, source, members), dtype = operands, TYPES[type_name]

    def step(machine, mask):
        lane = _lanes(machine, members).view(U32)
        values = machine.get_all(source, PRED) << lane if name == "ballot" else machine.get_all(source, dtype)
        totals = _REDUCTIONS[name].reduce(values.reshape(len(values), -1, WARP), axis=2, dtype=dtype)
        machine.set(result, totals.repeat(WARP, axis=1), mask)

    return step


@instruction(r"elect\.sync", Scope.WARP)
def elect(operands):
    (leader, is_leader), members = operands

    def step(machine, mask):
        machine.set(is_leader, _lanes(machine, members) == 0, mask)
        machine.set(leader, machine.get("0", U32), mask)

    return step
