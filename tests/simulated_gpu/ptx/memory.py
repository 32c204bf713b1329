"""The state spaces, which check each access. Their addresses do not overlap, so each is a generic address too."""

from bisect import bisect_right

import numpy as np

SHARED_BASE, LOCAL_BASE, CONSTANT_BASE = 1 << 10, 1 << 20, 1 << 24
POISON = 0xFF  # A NaN in every float type.
# An access moves one word. Nothing computes on the widest, which is only NumPy's fastest type of that size.
WORDS = {1: np.dtype("u1"), 2: np.dtype("u2"), 4: np.dtype("u4"), 8: np.dtype("u8"), 16: np.dtype("c16")}


class Fault(Exception):
    """The code would fail or be undefined on a GPU, or it is not emulated."""


def require(condition, complaint):
    if not condition:
        raise Fault(complaint)


class Space:
    """`size` bytes from `base`. The leading axes of `data` are those of its owners: blocks, and then threads."""

    def __init__(self, name, base, size, data):
        self.name, self.base, self.size, self.data = name, base, size, data
        *owners, pitch = data.shape
        self.origins = (np.arange(np.prod(owners, dtype=int)) * pitch - base).reshape(len(data) if owners else 1, -1)
        flat = data.reshape(-1)[: data.size // 16 * 16]
        self.words = {width: flat.view(word) for width, word in WORDS.items()}

    @classmethod
    def poisoned(cls, name, base, size, *owners):
        return cls(name, base, size, np.full((*owners, size + -size % 16), POISON, np.uint8))

    def of_blocks(self, blocks):
        return Space(self.name, self.base, self.size, self.data[blocks])

    def holds(self, address):
        return self.base <= address < self.base + self.size

    def check_range(self, start, end):
        if start < self.base or end > self.base + self.size:
            raise Fault(f"bytes {start - self.base} to {end - self.base} are outside the {self.size} of {self.name}")

    def check(self, addresses, width):
        if np.bitwise_or.reduce(addresses, axis=None) % width:
            raise Fault(f"a misaligned access of {width} bytes to {self.name}")
        for run in self._runs(addresses):
            self.check_range(int(run.min()), int(run.max()) + width)

    def _runs(self, addresses):
        """The addresses in sets, each of which is valid if its whole range is."""
        return [addresses]

    def load(self, addresses, width, mask=None):
        """A word for each address. Those outside the mask are arbitrary."""
        live = addresses if mask is None else _chosen(mask, addresses)[0]
        if live.size:
            self.check(live, width)
        return self.words[width].take(self._places(addresses, width), mode="clip")

    def store(self, addresses, words, mask=None):
        """Returns the places that it wrote to, and their words."""
        width = words.itemsize
        self.check(addresses if mask is None else _chosen(mask, addresses)[0], width)
        places = self._places(addresses, width)
        places, words = np.broadcast_arrays(places, words) if mask is None else _chosen(mask, places, words)
        self.words[width][places] = words
        return places, words

    def _places(self, addresses, width):
        return (addresses + self.origins) >> (width.bit_length() - 1)


class Memory(Space):
    """Global memory: one arena, in which only the live allocations may be touched."""

    def __init__(self, base, data):
        assert base % 16 == 0 and base >= 2 * CONSTANT_BASE, "the arena must be aligned, and above the other spaces"
        super().__init__("global memory", base, len(data), data)
        self._starts, self._ends = [], []

    def allow(self, address, size):
        position = bisect_right(self._starts, address)
        self._starts.insert(position, address)
        self._ends.insert(position, address + size)

    def forbid(self, address):
        position = self._starts.index(address)
        del self._starts[position], self._ends[position]

    def check_range(self, start, end):
        position = bisect_right(self._starts, start) - 1
        if position < 0 or end > self._ends[position]:
            raise Fault(f"addresses {start:#x} to {end:#x} are outside every allocation")

    def _runs(self, addresses):
        if bisect_right(self._starts, addresses.min()) == bisect_right(self._starts, addresses.max()):
            return [addresses]
        owners = np.searchsorted(self._starts, addresses, side="right")
        return [addresses[owners == owner] for owner in np.unique(owners)]

    def store(self, addresses, words, mask=None):
        places, words = super().store(addresses, words, mask)
        kept = self.words[words.itemsize].take(places)
        require(kept.tobytes() == words.tobytes(), "two threads write different values to one address")


def _chosen(mask, *arrays):
    mask, *arrays = np.broadcast_arrays(mask, *arrays)
    return [array[mask] for array in arrays]
