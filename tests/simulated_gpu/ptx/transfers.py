"""Moves, loads, stores and `cp.async`."""

import numpy as np

from simulated_gpu.ptx.decoding import FLOAT, INTEGER, Scope, computing, instruction, listed
from simulated_gpu.ptx.machine import TYPES, U32, pack, unpack
from simulated_gpu.ptx.memory import POISON, WORDS, require

_HINTS = r"(?:\.(?:nc|c[agsv]|lu|w[bt]|L[12]::\w+))*"
_ACCESS = rf"(?:\.volatile)?(?:\.(global|shared|local|const)(?:::cta)?)?{_HINTS}(?:\.v[248])?\.({INTEGER}|{FLOAT})"
_SPACES = {
    "global": ("memory", "constants"),
    "const": ("constants",),
    "shared": ("shared",),
    "local": ("local",),
    "": ("memory", "constants", "shared", "local"),
}


@instruction(rf"(?:mov|cvta(?:\.to)?\.(?:global|shared|local|const))\.({INTEGER}|{FLOAT}|pred)")
def move(operands, type_name):
    dtype, (results, sources) = TYPES[type_name], map(listed, operands)
    if len(results) == 1 and len(sources) == 1:
        return computing(lambda value: value, [*results, *sources], dtype)
    if len(results) == 1:
        part = WORDS[dtype.itemsize // len(sources)]
        return computing(lambda *parts: pack(parts), [*results, *sources], *[part] * len(sources))
    part = WORDS[dtype.itemsize // len(results)]
    return lambda machine, mask: _set_parts(machine, results, machine.get(sources[0], dtype), part, mask)


@instruction(rf"(ld|st)\.param\.({INTEGER}|{FLOAT})")
def move_parameter(operands, direction, type_name):
    place = operands[direction == "ld"]
    require(not place.offset, "a parameter with several fields is not emulated")
    return move([place.base if each is place else each for each in operands], type_name)


@instruction(f"ld{_ACCESS}")
def load(operands, space, type_name):
    results, place, dtype = listed(operands[0]), operands[1], TYPES[type_name]

    def step(machine, mask):
        addresses = machine.address(place)
        words = _space(machine, space, addresses, mask).load(addresses, len(results) * dtype.itemsize, mask)
        _set_parts(machine, results, words, dtype, mask)

    return step


@instruction(f"st{_ACCESS}")
def store(operands, space, type_name):
    place, sources, dtype = operands[0], listed(operands[1]), TYPES[type_name]

    def step(machine, mask):
        addresses, words = machine.address(place), pack([machine.get(each, dtype) for each in sources])
        _space(machine, space, addresses, mask).store(addresses, words, mask)

    return step


def _set_parts(machine, names, words, dtype, mask):
    parts = unpack(words, dtype)
    for position, name in enumerate(names):
        machine.set(name, parts[..., position], mask)


def _space(machine, name, addresses, mask):
    """The one that the first thread's address is in. Failing that, one that will refuse it."""
    if mask is not None:
        addresses, mask = np.broadcast_arrays(addresses, mask)
    first = addresses.flat[0 if mask is None else mask.argmax()]
    spaces = [getattr(machine, each) for each in _SPACES[name]]
    return next((space for space in spaces if space.holds(first)), spaces[0])


@instruction(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{_HINTS}")
def start_copy(operands):
    """The destination is poison from now until the wait."""
    destination, source, size, read_size = (*operands, operands[2])[:4]
    width = int(size, 0)
    poison, zero = (np.full((1, width), byte, np.uint8).view(WORDS[width]) for byte in (POISON, 0))

    def step(machine, mask):
        sizes, addresses = machine.get(read_size, U32), machine.address(destination)
        reads = sizes == width
        require((reads | (sizes == 0)).all(), "a partial copy is not emulated")
        if reads.all():
            words = machine.memory.load(machine.address(source), width, mask)
        else:
            words = machine.memory.load(machine.address(source), width, reads if mask is None else reads & mask)
            words = np.where(reads, words, zero)
        machine.shared.store(addresses, poison, mask)
        machine.copies[-1].append((addresses, words, mask))

    return step


@instruction(r"cp\.async\.commit_group", Scope.BLOCK)
def commit_copies(operands):
    def step(machine, mask):
        require(mask is None, "a group of only some threads' copies is not emulated")
        machine.copies.append([])

    return step


@instruction(r"cp\.async\.wait_group", Scope.BLOCK)
def wait_for_copies(operands):
    def step(machine, mask):
        for addresses, words, copiers in machine.finish(machine.copies, int(operands[0], 0)):
            if copiers is None or copiers.any():  # They may all have left with other blocks.
                machine.shared.store(addresses, words, copiers)

    return step
