"""TMA: tensor maps, the bulk copies that they describe, and the mbarriers that wait for those.

One thread of a block issues each of these, so they are emulated a block at a time.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simulated_gpu.ptx.decoding import Scope, instruction
from simulated_gpu.ptx.machine import S32, TYPES, U32, scalar
from simulated_gpu.ptx.matrices import swizzled
from simulated_gpu.ptx.memory import POISON, WORDS, require

_SHARED = r"\.shared(?:::cta)?"
# The hardware's format is opaque, so this one is ours.
_MAP = np.dtype(
    [
        ("global_address", "u8", 1),
        ("global_stride", "u8", 5),
        *[(name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")],
        *[(name, "u4", 1) for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")],
    ]
)
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 9: 8, 10: 2}


class _Tensor(NamedTuple):
    """The axes are in NumPy's order, which is the reverse of a map's."""

    address: int
    shape: list
    strides: list
    box: list
    span: int


@dataclass
class _Barrier:
    count: int
    arrivals: int = 0
    bytes_expected: int = 0
    parity: int = 0
    loads: list = field(default_factory=list)

    def complete_phase(self, shared_words):
        for places, words in self.loads:
            shared_words[places] = words
        landed = sum(words.nbytes for _, words in self.loads)
        require(self.arrivals == self.count, f"a hang: an mbarrier has {self.arrivals} of its {self.count} arrivals")
        require(landed == self.bytes_expected, f"an mbarrier expects {self.bytes_expected} bytes, and gets {landed}")
        self.arrivals, self.bytes_expected, self.parity, self.loads = 0, 0, 1 - self.parity, []


def check_all_done(machine):
    require(not any(each.loads for each in machine.mbarriers.values()), "a block ends with a bulk load in flight")


def _issuers(machine, mask, *values, once=False):
    """The block of each thread in the mask, or of only a block's first, and then that thread's values."""
    mask = np.broadcast_to(True if mask is None else mask, machine.shape)
    blocks, threads = mask.nonzero()
    if once:
        blocks, firsts = np.unique(blocks, return_index=True)
        threads = threads[firsts]
    return zip(blocks.tolist(), *(np.broadcast_to(each, machine.shape)[blocks, threads].tolist() for each in values))


def _barrier(machine, block, address):
    key = (machine.block_numbers[block], address)
    require(key in machine.mbarriers, "an mbarrier is not initialized")
    return machine.mbarriers[key]


def _shared_words(machine, block):
    return machine.shared.data[block].view(WORDS[16])


@instruction(rf"mbarrier\.(init|inval){_SHARED}\.b64")
def make_barrier(operands, action):
    def step(machine, mask):
        addresses, counts = machine.address(operands[0]), machine.get([*operands, "0"][1], U32)
        machine.shared.store(addresses, scalar(2**64 - 1), mask)
        for block, address, count in _issuers(machine, mask, addresses, counts):
            old = machine.mbarriers.pop((machine.block_numbers[block], address), None)
            require(not (old and old.loads), "an mbarrier ends with a bulk load in flight")
            if action == "init":
                machine.mbarriers[machine.block_numbers[block], address] = _Barrier(count)

    return step


@instruction(rf"mbarrier\.arrive\.expect_tx{_SHARED}\.b64")
def arrive(operands):
    _, place, size = operands

    def step(machine, mask):
        for block, address, expected in _issuers(machine, mask, machine.address(place), machine.get(size, U32)):
            barrier = _barrier(machine, block, address)
            require(barrier.arrivals < barrier.count, "an mbarrier is used again before its wait")
            barrier.arrivals += 1
            barrier.bytes_expected += expected

    return step


@instruction(rf"mbarrier\.try_wait\.parity{_SHARED}\.b64", Scope.BLOCK)
def wait(operands):
    """The whole block is here, so a phase that cannot end now never will."""
    result, place, parity = operands

    def step(machine, mask):
        values = machine.address(place), machine.get(parity, U32)
        for block, address, awaited in _issuers(machine, mask, *values, once=True):
            if (barrier := _barrier(machine, block, address)).parity == awaited:
                barrier.complete_phase(_shared_words(machine, block))
        machine.set(result, np.ones((1, 1), bool), mask)

    return step


@instruction(rf"tensormap\.replace\.tile\.({'|'.join(_MAP.names)}){_SHARED}\.b1024\.(b32|b64)")
def replace_field(operands, name, type_name):
    place, *axis, value = operands
    offset = _MAP.fields[name][1]

    def step(machine, mask):
        addresses, words = machine.address(place), machine.get(value, TYPES[type_name])
        require(not (addresses % _MAP.itemsize).any(), "a misaligned tensor map")
        machine.shared.store(addresses + offset + sum(int(each, 0) for each in axis) * words.itemsize, words, mask)

    return step


@instruction(rf"tensormap\.cp_fenceproxy\.global{_SHARED}\.tensormap::generic\.release\.gpu\.sync\.aligned", Scope.WARP)
def publish(operands):
    def step(machine, mask):
        destinations, sources = (machine.address(each) for each in operands[:2])
        require(not (destinations % _MAP.itemsize).any(), "a misaligned tensor map")
        for offset in range(0, _MAP.itemsize, 16):
            machine.memory.store(destinations + offset, machine.shared.load(sources + offset, 16, mask), mask)

    return step


@lru_cache(maxsize=256)
def _decode_map(raw):
    fields = dict(zip(_MAP.names, (each.tolist() for each in np.frombuffer(raw, _MAP)[0].item())))
    rank, item = fields["rank"][0] + 1, _ELEMENT_BYTES.get(fields["elemtype"][0])
    require(rank <= 5 and item, "this is not a tensor map")
    shape, box, steps = (fields[name][:rank] for name in ("global_dim", "box_dim", "element_stride"))
    address, strides, span = (
        *fields["global_address"],
        fields["global_stride"][: rank - 1],
        16 << fields["swizzle_mode"][0],
    )
    require(address % 16 == 0, "the address of a tensor map is not a multiple of 16")
    require(all(each % 16 == 0 and each < 2**40 for each in strides), f"strides {strides} are not multiples of 16")
    require(all(shape) and all(0 < each <= 256 for each in box), f"a tensor of {shape} cannot have a box of {box}")
    require(box[0] * item == span or (span == 16 and box[0] * item % 16 == 0), f"a box of {box} has bad rows")
    is_plain = set(steps) == {1} and fields["interleave_layout"] == fields["fill_mode"] == [0]
    require(is_plain, "element strides, interleaving and NaN fill are not emulated")
    return _Tensor(address, shape[::-1], [*strides[::-1], item], box[::-1], span)


def _window(machine, map_address, shared_address, coordinates):
    """A box of zeros, the part of it that is inside the tensor, that part of the tensor, and the box's shared words."""
    memory, shared = machine.memory, machine.shared
    memory.check_range(map_address, map_address + _MAP.itemsize)
    tensor = _decode_map(memory.data[map_address - memory.base :][: _MAP.itemsize].tobytes())
    starts, item = coordinates[::-1], tensor.strides[-1]
    require(len(starts) == len(tensor.shape), "the tensor map has another rank")
    require(starts[-1] * item % 16 == 0, f"a box starts at element {starts[-1]} of a row: not a multiple of 16 bytes")
    require(shared_address % 128 == 0, "a misaligned box in shared memory")
    box = np.zeros(tensor.box, WORDS[item])
    shared.check_range(shared_address, shared_address + box.nbytes)
    places = _places(shared_address, box.nbytes, tensor.span, shared.base)

    inside = box[tuple(slice(max(-start, 0), max(size - start, 0)) for start, size in zip(starts, tensor.shape))]
    if not inside.size:
        return box, inside, inside, places
    first = tensor.address + sum(max(start, 0) * stride for start, stride in zip(starts, tensor.strides))
    memory.check_range(first, first + item + sum((size - 1) * each for size, each in zip(inside.shape, tensor.strides)))
    return box, inside, np.ndarray(inside.shape, box.dtype, memory.data, first - memory.base, tensor.strides), places


@lru_cache(maxsize=256)
def _places(address, size, span, base):
    return (swizzled(np.arange(address, address + size, 16), span) - base) // 16


@instruction(r"cp\.async\.bulk\.tensor\.[1-5]d\.shared::(?:cluster|cta)\.global\.mbarrier::complete_tx::bytes")
def start_load(operands):
    """The destination is poison from now until the wait."""
    destination, source, barrier = operands
    poison = np.full(16, POISON, np.uint8).view(WORDS[16])

    def step(machine, mask):
        values = [*map(machine.address, (source, destination, barrier)), *_coordinates(machine, source)]
        for block, map_address, shared_address, barrier_address, *coordinates in _issuers(machine, mask, *values):
            box, inside, part, places = _window(machine, map_address, shared_address, coordinates)
            inside[...] = part
            _shared_words(machine, block)[places] = poison
            _barrier(machine, block, barrier_address).loads.append((places, box.reshape(-1).view(WORDS[16])))

    return step


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d\.global{_SHARED}\.bulk_group")
def start_store(operands):
    """It reads shared memory at the wait, so with no wait it stores nothing."""

    def step(machine, mask):
        values = [*map(machine.address, operands), *_coordinates(machine, operands[0])]
        machine.bulk_stores[-1].append((mask, values))

    return step


@instruction(r"cp\.async\.bulk\.(commit_group|wait_group)(?:\.read)?")
def order_stores(operands, action):
    """Groups are counted for the block, and not for each thread."""

    def finish(machine, mask):
        for issuers, values in machine.finish(machine.bulk_stores, int(operands[0], 0)):
            for block, map_address, shared_address, *coordinates in _issuers(machine, issuers, *values):
                require(min(coordinates) >= 0, f"a bulk store starts at {coordinates}")
                box, inside, part, places = _window(machine, map_address, shared_address, coordinates)
                box.reshape(-1).view(WORDS[16])[:] = _shared_words(machine, block)[places]
                part[...] = inside

    return finish if action == "wait_group" else lambda machine, mask: machine.bulk_stores.append([])


def _coordinates(machine, operand):
    return [machine.get(name, S32) for name in operand.coordinates]
