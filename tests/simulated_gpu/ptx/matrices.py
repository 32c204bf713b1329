"""Tensor cores: `ldmatrix`, `stmatrix`, `mma.sync` and `wgmma`. Sums are in f32, in NumPy's order and rounding.

In a fragment, the 32 lanes of a warp are 8 rows of 4, and a register holds elements that are neighbours in a row.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from simulated_gpu.ptx.decoding import Scope, instruction, listed, no_effect
from simulated_gpu.ptx.floats import TF32_BITS
from simulated_gpu.ptx.machine import F32, PRED, TYPES, U32, U64, WARP
from simulated_gpu.ptx.memory import WORDS, require

_WARPGROUP = 4 * WARP
_CHUNK = 16  # Shared memory is addressed and swizzled in runs of this many bytes.
_STEP_BYTES = 32  # Of a row of an operand, in one wgmma.
_SWIZZLE_SPANS = (_CHUNK, 128, 64, 32)
_HALVES = np.arange(1 << 16, dtype="u2").view("f2").astype(F32)
_OPERAND = r"(f16|bf16|tf32)"


def swizzled(addresses, span):
    return addresses ^ (addresses >> 7) % (span // _CHUNK) << 4


def _widened(words, type_name):
    """The elements of a contiguous array, as f32."""
    if type_name == "tf32":
        return (words.view(U32) & TF32_BITS).view(F32)
    return _HALVES.take(words.view("u2")) if type_name == "f16" else (words.view("u2").astype(U32) << 16).view(F32)


def _stacked(machine, names):
    stack = np.empty((len(names), *machine.shape), U32)  # `np.stack` may choose another order of the axes.
    for position, name in enumerate(names):
        stack[position] = machine.get(name, U32)
    return stack


def _left_fragment(machine, names, type_name):
    """[warps, 16, k], from registers that alternate between the upper and the lower 8 rows."""
    quads = _stacked(machine, names).view(WORDS[16]).reshape(len(names) // 2, 2, -1, 8)
    rows = np.ascontiguousarray(quads.transpose(2, 1, 3, 0)).reshape(-1, 16, len(names) // 2)
    return _widened(rows, type_name)


def _as_fragment(product, shape):
    """[registers, blocks, threads], from [warps, 16, n]."""
    tiles = product.reshape(-1, 2, 8, product.shape[-1] // 8, 4, 2)
    return tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, *shape)


@instruction(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16", Scope.WARP)
def move_matrices(operands, direction, transposes):
    names, place = operands if direction == "ld" else operands[::-1]
    names = listed(names)

    def flipped(words):
        if transposes:
            words = words.view("u2").reshape(-1, 8, 8).swapaxes(1, 2).reshape(len(words), -1)
        return words

    def per_row(value, threads):
        """The first lanes of each warp speak for one row each."""
        lanes = np.broadcast_to(value, (len(value), threads)).reshape(len(value), -1, WARP)
        return lanes[..., : 8 * len(names)].reshape(len(value), -1)

    def step(machine, mask):
        blocks, threads = machine.shape
        addresses, rows = per_row(machine.address(place), threads), None if mask is None else per_row(mask, threads)
        if direction == "ld":
            words = flipped(machine.shared.load(addresses, _CHUNK, rows)).view(U32).reshape(-1, len(names), WARP)
            for position, name in enumerate(names):
                machine.set(name, words[:, position].reshape(blocks, threads), mask)
        else:
            words = _stacked(machine, names).reshape(len(names), -1, WARP).swapaxes(0, 1).reshape(blocks, -1)
            machine.shared.store(addresses, flipped(words).view(WORDS[_CHUNK]), rows)

    return step


@instruction(rf"mma\.sync\.aligned\.m16n8k(?:4|8|16)\.row\.col\.(f32|f16)\.{_OPERAND}\.\2\.\1", Scope.WARP)
def warp_product(operands, total_type, type_name):
    results, left, right, totals = operands

    def step(machine, mask):
        quads = _stacked(machine, right).view(WORDS[16]).reshape(len(right), -1, 8)
        columns = _widened(np.ascontiguousarray(quads.transpose(1, 2, 0)), type_name)
        product = _as_fragment(_left_fragment(machine, left, type_name) @ columns.swapaxes(1, 2), machine.shape)
        # In f16, a register has two neighbours.
        before = _stacked(machine, totals)[..., None].view(TYPES[total_type])
        after = before + np.moveaxis(product.reshape(len(totals), -1, *machine.shape), 1, -1)
        for name, value in zip(results, after.astype(before.dtype, order="C", copy=False).view(U32)[..., 0]):
            machine.set(name, value, mask)

    return step


@dataclass
class _Product:
    """A run of `wgmma` on one accumulator. It reads shared memory at the wait, and its result is poison until then."""

    type_name: str
    columns: int
    before: list
    after: np.ndarray
    registers: list
    lefts: list
    rights: list

    def complete(self, machine):
        left, right = (self._operand(machine, *each) for each in ((self.lefts, 64), (self.rights, self.columns)))
        product = _as_fragment((left @ right.swapaxes(1, 2)).reshape(-1, 16, self.columns), machine.shape)
        for position, (value, before) in enumerate(zip(product, self.before)):
            np.add(value, before, out=self.after[position])

    def _operand(self, machine, steps, rows):
        """[warpgroups, rows, k]. A step is a fragment, or descriptors and whether they are transposed."""
        if isinstance(steps[0], np.ndarray):
            return np.concatenate(steps, axis=2).reshape(-1, rows, sum(each.shape[2] for each in steps))
        is_transposed = steps[0][1]
        addresses = [_chunks_of(descriptors, rows, is_transposed) for descriptors, _ in steps]
        addresses = np.concatenate(np.broadcast_arrays(*addresses), axis=2 if is_transposed else 3)
        words = machine.shared.load(addresses.reshape(len(addresses), -1), _CHUNK)
        matrices = _widened(words, self.type_name).reshape(
            machine.shape[0] * addresses.shape[1], addresses.shape[2], -1
        )
        return matrices.swapaxes(1, 2) if is_transposed else matrices


def _chunks_of(descriptors, rows, is_transposed):
    """[blocks, warpgroups, lines, chunks]: the addresses of an operand. Its lines are along k if it is transposed."""
    layouts = np.unique(descriptors >> 16)
    require(len(layouts) == 1, "descriptors of several layouts are not emulated")
    offsets, span = _layout(int(layouts[0]) << 16, rows, is_transposed)
    return swizzled((descriptors & 0x3FFF).astype(np.int64)[..., None, None] * _CHUNK + offsets, span)


@cache
def _layout(descriptor, rows, is_transposed):
    leading, stride = ((descriptor >> shift & 0x3FFF) * _CHUNK for shift in (16, 32))
    span = _SWIZZLE_SPANS[descriptor >> 62]
    require(not descriptor >> 49 & 7, "a descriptor with a base offset is not emulated")
    line, byte = np.ogrid[:16, : 2 * rows : _CHUNK] if is_transposed else np.ogrid[:rows, :_STEP_BYTES:_CHUNK]
    if is_transposed and span == _CHUNK:
        leading, stride = stride, leading
    return line // 8 * stride + line % 8 * span + byte // span * leading + byte % span, span


def _descriptors(machine, name):
    value = machine.get(name, U64)
    groups = np.broadcast_to(value, (len(value), machine.shape[1])).reshape(len(value), -1, _WARPGROUP)
    require((groups == groups[..., :1]).all(), "the threads of a warpgroup have different descriptors")
    return groups[..., 0]


@instruction(rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:8|16)\.f32\.{_OPERAND}\.\2", Scope.BLOCK)
def start_product(operands, columns, type_name):
    totals, left, right, keeps_totals, *flags = operands
    require(flags[:2] == ["1", "1"], "negated operands of wgmma are not emulated")
    transposes = [flag == "1" for flag in ["0", "0", *flags[2:]][-2:]]

    def step(machine, mask):
        require(mask is None, "wgmma on only some threads is not emulated")
        keeps, group = machine.get(keeps_totals, PRED), machine.products[-1]
        follows = group and all(machine.registers[name] is own for name, own in zip(totals, group[-1].registers))
        if not (follows and keeps.all()):
            before = [machine.get(name, F32) for name in totals]
            if not keeps.all():  # The registers may still be in flight, and so cannot be chosen from now.
                require(not keeps.any() or not any(machine.products), "a varying scale of wgmma is not emulated")
                before = [np.where(keeps, each, 0) for each in before]
            after = np.full((len(totals), *machine.shape), np.nan, F32)
            group.append(_Product(type_name, int(columns), before, after, list(after.view(U32)), [], []))
            machine.registers.update(zip(totals, group[-1].registers))
        if isinstance(left, list):
            group[-1].lefts.append(_left_fragment(machine, left, type_name))
        else:
            group[-1].lefts.append((_descriptors(machine, left), transposes[0]))
        group[-1].rights.append((_descriptors(machine, right), transposes[1]))

    return step


@instruction(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned", Scope.BLOCK)
def order_products(operands, action):
    def wait(machine, mask):
        for product in machine.finish(machine.products, int(operands[0], 0)):
            product.complete(machine)

    actions = {
        "fence": no_effect,
        "commit_group": lambda machine, mask: machine.products.append([]),
        "wait_group": wait,
    }
    return actions[action]
