"""Running the PTX of generated kernels with no GPU, in the emulator, on NumPy arrays."""

from functools import lru_cache

import numpy as np
from simulated_gpu.ptx import Memory, parse

from korch.passes.codegen.registry import own_generator
from korch.pipeline.check.kernel import poison

_BASE = 0x7F00_0000_0000  # Too large for 32 bits, as on a GPU.
_ALIGNMENT = 256
_parse = lru_cache(maxsize=16)(parse)


def emulate(kernel, config, target, inputs, generator=None):
    """The outputs of a kernel, which start as poison."""
    generator = generator or own_generator(target, kernel)
    compiled, programs = generator.compile(kernel, config), generator.programs(kernel, config)
    arrays = [*inputs, *(poison(tensor) for tensor in kernel.outputs)]
    if size := generator.scratch(kernel, config):
        arrays.append(np.full(size, 0xA5, np.uint8))
    after = launch(compiled.ptx, programs, compiled.threads, compiled.shared_bytes, arrays)
    assert all(old.tobytes() == new.tobytes() for old, new in zip(inputs, after)), "the kernel wrote to an input"
    return after[len(inputs) : len(inputs) + len(kernel.outputs)]


def launch(ptx, programs, threads, shared_bytes, arrays):
    """The arrays, after a launch that is given a pointer to a copy of each. There are gaps between the copies."""
    starts = np.cumsum([0, *((array.nbytes // _ALIGNMENT + 2) * _ALIGNMENT for array in arrays)]).tolist()
    memory = Memory(_BASE, np.zeros(starts.pop(), np.uint8))
    copies = [np.ndarray(array.shape, array.dtype, memory.data, start) for array, start in zip(arrays, starts)]
    for array, copy, start in zip(arrays, copies, starts):
        copy[...] = array
        memory.allow(_BASE + start, array.nbytes)
    (entry,) = _parse(ptx).values()
    pointers = [(_BASE + start).to_bytes(8, "little") for start in starts]
    entry.launch((programs, 1, 1), (threads, 1, 1), shared_bytes, pointers, memory)
    return copies
