"""The functions of CUDA's driver that IREE and korch call, for an H100. They refuse what a real driver may refuse."""

import itertools
import re
from collections import defaultdict
from functools import cache, partial
from typing import NewType

from simulated_gpu import device
from simulated_gpu.device import DeviceMemory, Event, Function, Graph, Node, Refusal, Stream, require
from simulated_gpu.ptx import parse

Int = NewType("Int", int)  # An argument of 32 bits.

_CONTEXT, _POOL = 0xC0, 0xB0
_ATTRIBUTES = {2: 1024, 3: 1024, 4: 64, 16: 132, 75: 9, 76: 0, 89: 1, 97: device.MOST_SHARED_BYTES, 113: 1, 115: 1}
_DYNAMIC_SHARED_BYTES, _HOST_MEMORY = 8, 1
_NEEDS_NO_CONTEXT = re.compile("cu(Init|GetError|Device|Ctx(Get|Set)Current|.*Destroy|GraphCreate)")
_parse = cache(parse)


class Driver:
    def __init__(self, host):
        self._host, self._memory = host, DeviceMemory()
        self._objects, self._handles = {0: Stream()}, itertools.count(0x1000)
        self._contexts = defaultdict(int)  # By thread.
        self._pinned = {}  # Sizes, by address.
        self._is_initialized = False
        self._failure = None

    def call(self, name, arguments):
        require(self._is_initialized or name.startswith(("cuInit", "cuGetError")), "no cuInit", device.NOT_INITIALIZED)
        if not _NEEDS_NO_CONTEXT.match(name):
            require(self._contexts[self._host.thread], "this thread has no context", device.INVALID_CONTEXT)
            require(not self._failure, "the context has failed", device.LAUNCH_FAILED)
        getattr(self, name)(*arguments)

    def _create(self, out, made):
        handle = next(self._handles)
        self._objects[handle] = made
        self._host.put(out, handle)

    def _find(self, handle, kind):
        require(isinstance(self._objects.get(handle), kind), f"{handle} is no {kind.__name__}", device.INVALID_HANDLE)
        return self._objects[handle]

    def _destroy(self, handle, kind):
        self._find(handle, kind)
        return self._objects.pop(handle)

    def _enqueue(self, stream, *work):
        self._find(stream, Stream).waiting.extend(work)

    def _wait(self, stream, count=float("inf")):
        try:
            stream.run_until(count)
        except Exception as error:  # Whatever goes wrong on the device leaves the context unusable.
            self._failure = error
            raise Refusal(device.LAUNCH_FAILED, repr(error)) from error

    # The device and its context.

    def cuInit(self, flags: Int):
        self._is_initialized = True

    def cuGetErrorName(self, status: Int, out):
        text = f"CUDA_ERROR_{status}\0".encode()
        self._host.write(address := self._host.allocate(len(text)), text)
        self._host.put(out, address)

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, out):
        self._host.put(out, 1, "i")

    def cuDeviceGet(self, out, ordinal: Int):
        require(ordinal == 0, f"there is no device {ordinal}")
        self._host.put(out, 0, "i")

    def cuDeviceGetName(self, out, size: Int, ordinal: Int):
        self._host.write(out, b"Simulated GPU\0")

    def cuDeviceGetUuid(self, out, ordinal: Int):
        self._host.write(out, bytes(16))

    def cuDeviceTotalMem_v2(self, out, ordinal: Int):
        self._host.put(out, 80 << 30)

    def cuDeviceGetAttribute(self, out, attribute: Int, ordinal: Int):
        require(attribute in _ATTRIBUTES, f"attribute {attribute} is not simulated")
        self._host.put(out, _ATTRIBUTES[attribute], "i")

    def cuDevicePrimaryCtxRetain(self, out, ordinal: Int):
        self._host.put(out, _CONTEXT)

    def cuDevicePrimaryCtxRelease_v2(self, ordinal: Int):
        pass

    def cuCtxGetCurrent(self, out):
        self._host.put(out, self._contexts[self._host.thread])

    def cuCtxSetCurrent(self, context):
        require(context in (0, _CONTEXT), f"{context} is no context", device.INVALID_CONTEXT)
        self._contexts[self._host.thread] = context

    def cuCtxSynchronize(self):
        for stream in reversed([each for each in self._objects.values() if isinstance(each, Stream)]):
            self._wait(stream)

    # Streams and events.

    def cuStreamCreate(self, out, flags: Int):
        self._create(out, Stream())

    def cuStreamDestroy_v2(self, stream):
        self._wait(self._destroy(stream, Stream))

    def cuStreamSynchronize(self, stream):
        self._wait(self._find(stream, Stream))

    def cuStreamWaitEvent(self, stream, event, flags: Int):
        self._enqueue(stream, partial(Stream.run_until, *self._find(event, Event).position))

    def cuEventCreate(self, out, flags: Int):
        self._create(out, Event())

    def cuEventDestroy_v2(self, event):
        self._destroy(event, Event)

    def cuEventRecord(self, event, stream):
        self._find(event, Event).position = self._find(stream, Stream).position()

    def cuEventSynchronize(self, event):
        self._wait(*self._find(event, Event).position)

    # Memory.

    def cuMemAlloc_v2(self, out, size):
        self._host.put(out, self._memory.allocate(size))

    def cuMemFree_v2(self, address):
        (self._memory.free if address in self._memory else self.cuMemFreeHost)(address)

    def cuMemPoolCreate(self, out, properties):
        self._host.put(out, _POOL)

    def cuMemPoolSetAttribute(self, pool, attribute: Int, value):
        require(pool == _POOL, f"{pool} is no pool")

    def cuMemPoolDestroy(self, pool):
        require(pool == _POOL, f"{pool} is no pool")

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        self.cuMemAlloc_v2(out, size)

    def cuMemFreeAsync(self, address, stream):
        self._enqueue(stream, partial(self._memory.free, address))

    def cuMemHostAlloc(self, out, size, flags: Int):
        self._pinned[address := self._host.allocate(size)] = size
        self._host.put(out, address)

    def cuMemAllocManaged(self, out, size, flags: Int):
        """Only copies can reach it here. IREE's tools put their inputs in such memory."""
        self.cuMemHostAlloc(out, size, flags)

    def cuMemPrefetchAsync(self, address, size, ordinal: Int, stream):
        self._checked_pinned(address, size)

    def cuMemFreeHost(self, address):
        self.cuMemHostUnregister(address)
        self._host.free(address)

    def cuMemHostRegister_v2(self, address, size, flags: Int):
        overlaps = any(start < address + size and address < start + each for start, each in self._pinned.items())
        require(size and not overlaps, f"{size} bytes at {address:#x} cannot be registered")
        self._pinned[address] = size

    def cuMemHostUnregister(self, address):
        require(self._pinned.pop(address, None), f"{address:#x} is not pinned")

    def cuMemHostGetDevicePointer_v2(self, out, address, flags: Int):
        self._host.put(out, self._checked_pinned(address, 1))

    def _checked_pinned(self, address, size):
        is_pinned = any(0 <= address - start <= each - size for start, each in self._pinned.items())
        require(is_pinned, f"the device cannot reach {size} bytes at {address:#x}")
        return address

    def _read(self, address, size):
        if address in self._memory:
            return self._memory.read(address, size)
        return self._host.read(self._checked_pinned(address, size), size)

    def _write(self, address, data):
        if address in self._memory:
            self._memory.write(address, data)
        else:
            self._host.write(self._checked_pinned(address, len(data)), data)

    def _copy(self, target, source, size):
        return lambda: self._write(target, self._read(source, size))

    def _fill(self, target, value, element_size, count):
        return lambda: self._write(target, value.to_bytes(4, "little")[:element_size] * count)

    def cuMemcpyAsync(self, target, source, size, stream):
        self._enqueue(stream, self._copy(target, source, size))

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self._enqueue(stream, partial(self._memory.write, target, self._host.read(source, size)))

    def cuMemcpyHtoD_v2(self, target, source, size):
        """From pageable memory, it may return before the data has arrived."""
        self.cuMemcpyHtoDAsync_v2(target, source, size, 0)

    def cuMemcpyDtoH_v2(self, target, source, size):
        self.cuStreamSynchronize(0)
        self._host.write(target, self._memory.read(source, size))

    def cuMemsetD8Async(self, target, value: Int, count, stream):
        self._enqueue(stream, self._fill(target, value, 1, count))

    def cuMemsetD16Async(self, target, value: Int, count, stream):
        self._enqueue(stream, self._fill(target, value, 2, count))

    def cuMemsetD32Async(self, target, value: Int, count, stream):
        self._enqueue(stream, self._fill(target, value, 4, count))

    # Kernels.

    def cuModuleLoadDataEx(self, out, image, option_count: Int, options, values):
        text = self._host.text(image)
        target = re.search(r"\.target\s+sm_(\d+)", text)
        require(target and int(target[1]) <= 90, "the image is not PTX for this device", device.INVALID_PTX)
        try:
            entries = _parse(text)
        except Exception as error:
            raise Refusal(device.INVALID_PTX, repr(error)) from error
        self._create(out, {name: Function(entry) for name, entry in entries.items()})

    def cuModuleUnload(self, module):
        for function in self._destroy(module, dict).values():
            function.is_loaded = False

    def cuModuleGetFunction(self, out, module, name):
        functions, name = self._find(module, dict), self._host.text(name)
        require(name in functions, f"the module has no kernel {name}", device.NOT_FOUND)
        self._create(out, functions[name])

    def cuFuncSetAttribute(self, function, attribute: Int, value: Int):
        require(attribute == _DYNAMIC_SHARED_BYTES, f"attribute {attribute} is not simulated")
        require(value <= device.MOST_SHARED_BYTES, f"the device has no {value} bytes of shared memory")
        self._find(function, Function).shared_limit = value

    def _launch(self, handle, sizes, shared_bytes, pointers):
        """The parameters are copied now."""
        function, grid, block = self._find(handle, Function), tuple(sizes[:3]), tuple(sizes[3:])
        device.check_launch(function, grid, block, shared_bytes)
        widths = function.entry.parameter_sizes
        parameters = tuple(map(self._host.read, self._host.get(pointers, f"{len(widths)}Q"), widths))
        return partial(self._memory.launch, function, grid, block, shared_bytes, parameters)

    def cuLaunchKernel(
        self, function, x: Int, y: Int, z: Int, u: Int, v: Int, w: Int, shared_bytes: Int, stream, pointers, extra
    ):
        self._enqueue(stream, self._launch(function, (x, y, z, u, v, w), shared_bytes, pointers))

    # Graphs.

    def cuGraphCreate(self, out, flags: Int):
        self._create(out, Graph())

    def cuGraphDestroy(self, graph):
        self._destroy(graph, Graph)

    def _add_node(self, out, graph, needs, count, work):
        node = Node(work, [self._find(each, Node) for each in self._host.get(needs, f"{count}Q")])
        self._find(graph, Graph).append(node)
        self._create(out, node)

    def cuGraphAddEmptyNode(self, out, graph, needs, count):
        self._add_node(out, graph, needs, count, lambda: None)

    def cuGraphAddKernelNode(self, out, graph, needs, count, description):
        function, *sizes, shared_bytes, pointers = self._host.get(description, "Q7IQ")
        self._add_node(out, graph, needs, count, self._launch(function, sizes, shared_bytes, pointers))

    def cuGraphAddMemsetNode(self, out, graph, needs, count, description, context):
        target, _, value, element_size, width, height = self._host.get(description, "2Q2I2Q")
        require(width and height == 1 and not target % element_size, "the fill is empty, misaligned or not a line")
        self._add_node(out, graph, needs, count, self._fill(target, value, element_size, width))

    def cuGraphAddMemcpyNode(self, out, graph, needs, count, description, context):
        fields = self._host.get(description, "4QI6Q" * 2 + "3Q")
        (offset, *_, kind, on_host, source), target = fields[:7], fields[11] + fields[17]
        size, height, depth = fields[22:]
        require(size and height == depth == 1, "the copy is empty, or not a line")

        def upload():  # The host's memory is read at each launch.
            self._write(target, self._host.read(on_host + offset, size))

        work = upload if kind == _HOST_MEMORY else self._copy(target, source + offset, size)
        self._add_node(out, graph, needs, count, work)

    def cuGraphInstantiate_v2(self, out, graph, failed_node, log, log_size):
        self._create(out, self._find(graph, Graph).order())

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, tuple)

    def cuGraphLaunch(self, executable, stream):
        self._enqueue(stream, *self._find(executable, tuple))
