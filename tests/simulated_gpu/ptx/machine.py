"""The state of some blocks that run in step.

A value is an array over [blocks, threads], with an axis of 1 where it does not vary. So is a mask of threads, which
is None when it has them all. Values are replaced and not changed, so registers share them freely.
"""

from copy import copy
from functools import cache

import ml_dtypes
import numpy as np

from simulated_gpu.ptx.memory import WORDS, require
from simulated_gpu.ptx.syntax import literal

WARP = 32
TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in zip("bus", "uui") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
U32, S32, U64, F32, PRED = (TYPES[name] for name in ("u32", "s32", "u64", "f32", "pred"))


@cache
def scalar(bits):
    return np.full((1, 1), bits, U64)


def pack(parts):
    """Values side by side, the first in the low bits."""
    if len(parts) == 1:
        return parts[0].view(WORDS[parts[0].itemsize])
    joined = np.stack(np.broadcast_arrays(*parts), axis=-1)
    return joined.view(WORDS[joined.itemsize * len(parts)])[..., 0]


def unpack(words, dtype):
    """The parts of each word, along a new last axis."""
    return words[..., None].view(dtype)


class Registers(dict):
    """A function's registers and parameters, and whatever else an operand names: literals, symbols and `%tid.x`."""

    def __init__(self, sizes, values):
        super().__init__(values)
        self.sizes = sizes

    def size_of(self, name):
        if name not in self.sizes:
            family = name.rstrip("0123456789")
            require(family in self.sizes, f"unknown operand {name}")
            self.sizes[name] = self.sizes[family]
        return self.sizes[name]

    def __missing__(self, name):
        if name[0] == "!":
            return ~self[name[1:]]
        if name[0] in "-0123456789":
            return self.setdefault(name, scalar(literal(name)))
        size = self.size_of(name)
        return scalar(2**64 - 1).astype(WORDS[size] if size else PRED)


class Machine:
    def __init__(self, shape, fixed, registers, memory, constants, shared, local):
        self.shape, self.fixed, self.registers = shape, fixed, registers
        self.memory, self.constants, self.shared, self.local = memory, constants, shared, local
        # Asynchronous work in flight, in groups. The last group is not committed yet.
        self.copies, self.products, self.bulk_stores = [[]], [[]], [[]]
        self.block_numbers = np.arange(shape[0])  # These stay the same when the blocks part.
        self.mbarriers = {}

    def get(self, name, dtype):
        value = self.registers[name]
        if value.dtype == dtype:
            return value
        if dtype == PRED:
            return value != 0
        return (value if value.itemsize == dtype.itemsize else value.astype(WORDS[dtype.itemsize])).view(dtype)

    def get_all(self, name, dtype):
        """With an element for each thread."""
        return np.broadcast_to(self.get(name, dtype), self.shape)

    def set(self, name, value, mask):
        if name == "_":
            return
        size = self.registers.size_of(name)
        if size and value.dtype != WORDS[size]:
            value = value.view(WORDS[size]) if value.itemsize == size else value.astype(WORDS[size])
        if mask is not None and name in self.registers:
            value = np.where(mask, value, self.registers[name])
        self.registers[name] = value

    def address(self, operand):
        base = self.registers[operand.base]
        if operand.offset:
            base = base + scalar(operand.offset % 2**64).astype(base.dtype)
        return base.view(np.int64) if base.itemsize == 8 else base.astype(np.int64)

    def finish(self, groups, left):
        """Takes the work of all but the last `left` committed groups, oldest first."""
        done = groups[: max(len(groups) - 1 - left, 0)]
        del groups[: len(done)]
        return [work for group in done for work in group]

    def of_blocks(self, chosen):
        """A machine that goes on with only some of the blocks."""

        def part(value):
            if isinstance(value, list | tuple):
                return [part(each) for each in value]
            return value[chosen] if isinstance(value, np.ndarray) and len(value) > 1 else value

        for group in self.products:  # Their results are about to be copied.
            while group:
                group.pop(0).complete(self)
        other = copy(self)
        other.shape, other.block_numbers = (int(chosen.sum()), self.shape[1]), self.block_numbers[chosen]
        other.fixed = {name: part(value) for name, value in self.fixed.items()}
        other.registers = Registers(self.registers.sizes, {name: part(value) for name, value in self.registers.items()})
        other.shared, other.local = self.shared.of_blocks(chosen), self.local.of_blocks(chosen)
        other.copies, other.products, other.bulk_stores = part([self.copies, self.products, self.bulk_stores])
        return other
