"""The device's memory, kernels, streams and graphs. Work runs as late, and as far out of order, as CUDA allows."""

import bisect
import math
import mmap
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from simulated_gpu.ptx import Memory

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_CONTEXT, INVALID_PTX = 1, 2, 3, 201, 218
INVALID_HANDLE, NOT_FOUND, LAUNCH_FAILED = 400, 500, 719

MOST_THREADS, MOST_SHARED_BYTES = 1024, 227 << 10
_BASE, _ARENA_BYTES = 0x2000_0000_0000, 1 << 36  # No process has these addresses, so the host cannot read them.
_ALIGNMENT = 256
_POISON = 0xFF  # A NaN in every float type.
_MAP_NORESERVE = 0x4000


class Refusal(Exception):
    def __init__(self, status, reason):
        super().__init__(reason)
        self.status = status


def require(condition, reason, status=INVALID_VALUE):
    if not condition:
        raise Refusal(status, reason)


@dataclass
class Function:
    entry: object
    shared_limit: int = 48 << 10
    is_loaded: bool = True


class DeviceMemory:
    """No address is given out twice, so a use after a free always shows."""

    def __init__(self):
        self._pages = mmap.mmap(-1, _ARENA_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._data = np.frombuffer(self._pages, np.uint8)
        self._memory = Memory(_BASE, self._data)
        self._sizes, self._starts, self._end = {}, [_BASE], _BASE
        self._changes = {}  # How often each allocation has changed.
        self._idle_launches = set()

    def allocate(self, size):
        require(size, "an allocation of no bytes")
        start = self._end + _ALIGNMENT
        require(start + size <= _BASE + _ARENA_BYTES, "the device is full", OUT_OF_MEMORY)
        self._end = start + size + -size % _ALIGNMENT
        self._sizes[start], self._changes[start] = size, 0
        self._starts.append(start)
        self._memory.allow(start, size)
        self.read(start, size)[:] = _POISON
        return start

    def free(self, start):
        require(start in self._sizes, f"{start:#x} is not an allocation")
        self._memory.forbid(start)
        first, end = start + -start % mmap.PAGESIZE, start + self._sizes.pop(start)
        if pages := max(end - first, 0) // mmap.PAGESIZE:
            self._pages.madvise(mmap.MADV_DONTNEED, first - _BASE, pages * mmap.PAGESIZE)

    def __contains__(self, address):
        return _BASE <= address < _BASE + _ARENA_BYTES

    def _start_of(self, address, size=1):
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        require(0 <= address - start <= self._sizes.get(start, 0) - size, f"{size} bytes at {address:#x} are not ours")
        return start

    def read(self, address, size):
        self._start_of(address, size)
        return self._data[address - _BASE : address - _BASE + size]

    def write(self, address, data):
        self.read(address, len(data))[:] = np.frombuffer(data, np.uint8)
        self._changes[self._start_of(address)] += 1

    def launch(self, function, grid, block, shared_bytes, parameters):
        """Timing repeats a launch hundreds of times. One that changed nothing is skipped until its memory changes."""
        require(function.is_loaded, "the kernel's module was unloaded")
        words = [int.from_bytes(each, "little") for each in parameters]
        starts = sorted({self._start_of(word) for word in words if word in self})
        state = function.entry, grid, block, parameters, tuple(self._changes[start] for start in starts)
        if state in self._idle_launches:
            return
        before = {start: self.read(start, self._sizes[start]).copy() for start in starts}
        function.entry.launch(
            grid=grid, block=block, shared_bytes=shared_bytes, parameters=list(parameters), memory=self._memory
        )
        changed = [start for start, old in before.items() if not np.array_equal(old, self.read(start, old.size))]
        for start in changed:
            self._changes[start] += 1
        if not changed:
            self._idle_launches.add(state)


def check_launch(function, grid, block, shared_bytes):
    require(min(*grid, *block) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, f"a grid of {grid} by {block}")
    require(math.prod(block) <= MOST_THREADS and block[2] <= 64, f"a block of {block}")
    require(shared_bytes <= function.shared_limit, f"{shared_bytes} bytes of shared memory were not asked for")


@dataclass
class Stream:
    """Nothing runs until something waits for it, so a missing wait gives a wrong result."""

    waiting: deque = field(default_factory=deque)
    done: int = 0

    def position(self):
        return self, self.done + len(self.waiting)

    def run_until(self, count=math.inf):
        while self.waiting and self.done < count:
            self.done += 1
            self.waiting.popleft()()


@dataclass
class Event:
    position: tuple = (Stream(), 0)


@dataclass(eq=False)
class Node:
    work: object
    needs: list


class Graph(list):
    def order(self):
        """Each node runs after those that it needs, and otherwise the last to be added goes first."""
        waiting, ordered = list(reversed(self)), {}
        while waiting:
            node = next(each for each in waiting if all(need in ordered for need in each.needs))
            waiting.remove(node)
            ordered[node] = node.work
        return tuple(ordered.values())
