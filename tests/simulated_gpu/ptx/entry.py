"""Kernels, and launching them."""

import math

import numpy as np

from simulated_gpu.ptx import floats, integers, matrices, tensor_maps, transfers, warps  # noqa: F401 (their rules)
from simulated_gpu.ptx.control import decode, run
from simulated_gpu.ptx.machine import U32, WARP, Machine, Registers, scalar
from simulated_gpu.ptx.memory import CONSTANT_BASE, LOCAL_BASE, SHARED_BASE, Space, require
from simulated_gpu.ptx.syntax import read_module

_THREADS_AT_ONCE = 1 << 15
_MOST_THREADS, _MOST_BLOCKS = 1024, (2**31 - 1, 65535, 65535)


def parse(text):
    """The kernels of a module, by name. An unknown instruction is a `Fault` here, whether or not it would run."""
    module = read_module(text)
    for function in module.functions.values():
        function.code = [decode(statement, function, module) for statement in function.statements]
    return {name: Entry(module, function) for name, function in module.functions.items() if function.is_entry}


class Entry:
    def __init__(self, module, function):
        self._module, self._function = module, function
        self.parameter_sizes = [function.register_bytes[name] for name in function.parameters]

    def launch(self, grid, block, shared_bytes, parameters, memory):
        self._check(grid, block, parameters)
        module, function, blocks, threads = self._module, self._function, math.prod(grid), math.prod(block)
        static_bytes = len(module.images[SHARED_BASE]) + -len(module.images[SHARED_BASE]) % 16
        addresses = module.addresses | dict.fromkeys(module.dynamic_shared, SHARED_BASE + static_bytes)
        fixed = {name: scalar(address) for name, address in addresses.items()}
        fixed |= {
            name: np.frombuffer(each, f"u{len(each)}")[None] for name, each in zip(function.parameters, parameters)
        }
        thread = np.arange(threads, dtype=U32)[None]
        fixed |= {"%laneid": thread % WARP, **_coordinates("tid", thread, block)}
        image = module.images[CONSTANT_BASE]
        constants = Space("constants", CONSTANT_BASE, len(image), np.frombuffer(bytes(image) + bytes(16), np.uint8))

        for numbers in np.array_split(np.arange(blocks), math.ceil(blocks * threads / _THREADS_AT_ONCE)):
            shape, named = (len(numbers), threads), fixed | _coordinates("ctaid", numbers[:, None], grid)
            shared = Space.poisoned("shared memory", SHARED_BASE, static_bytes + shared_bytes, len(numbers))
            local = Space.poisoned("local memory", LOCAL_BASE, len(module.images[LOCAL_BASE]), *shape)
            machine = Machine(shape, named, Registers(function.register_bytes, named), memory, constants, shared, local)
            with np.errstate(all="ignore"):
                run(machine, function)
            tensor_maps.check_all_done(machine)

    def _check(self, grid, block, parameters):
        attributes, sizes = self._function.attributes, [len(each) for each in parameters]
        required = (*attributes.get("reqntid", block), 1, 1)[:3]
        most = math.prod(attributes.get("maxntid", [_MOST_THREADS]))
        require(tuple(block) == required, f"the block is {tuple(block)}, but .reqntid is {required}")
        require(0 < math.prod(block) <= most, f"the block is {tuple(block)}, but may have at most {most} threads")
        require(all(0 < size <= limit for size, limit in zip(grid, _MOST_BLOCKS)), f"the grid {grid} is not valid")
        require(sizes == self.parameter_sizes, f"the parameters have {sizes} bytes, not {self.parameter_sizes}")


def _coordinates(name, numbers, sizes):
    registers = {}
    for axis, size in zip("xyz", sizes):
        registers[f"%n{name}.{axis}"] = scalar(size)
        registers[f"%{name}.{axis}"] = (numbers % size).astype(U32) if size > 1 else scalar(0)
        numbers = numbers // size
    return registers
