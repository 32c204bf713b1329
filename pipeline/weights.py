"""Keeping weights out of a module, and out of memory: each is stored once, in a temporary file, under its digest."""

import ctypes
import hashlib
import math
import mmap
from collections.abc import Iterator

import iree.runtime as rt
import numpy as np
from iree.compiler import ir

from korch.dialects.constants import is_resource, read_array, resource_attribute
from korch.dialects.tensor import NUMPY_TYPES
from korch.pipeline.archive import digest
from korch.pipeline.hal import ALIGNMENT, address_of
from korch.pipeline.spool import Spool

WEIGHT_PREFIX = "korch_weight_"
_MIN_BYTES = 4096  # A smaller constant stays in the code, where IREE can fold it.
_MIN_MAPPED_BYTES = 1 << 28


def weight_bytes(module: ir.Operation) -> int:
    return sum(map(_size, {op.attributes[name] for op, name in find_weights(module)}))


def _size(attribute: ir.Attribute) -> int:
    shaped = ir.RankedTensorType(attribute.type)
    return math.prod(shaped.shape) * NUMPY_TYPES[str(shaped.element_type)].itemsize


def _is_weight(attribute: ir.Attribute, min_bytes: int) -> bool:
    has_data = not attribute.is_splat if isinstance(attribute, ir.DenseElementsAttr) else is_resource(attribute)
    if not has_data or not isinstance(attribute.type, ir.RankedTensorType):
        return False
    element = str(attribute.type.element_type)
    return element in NUMPY_TYPES and element not in ("i1", "index") and _size(attribute) >= min_bytes


def find_weights(module: ir.Operation, min_bytes: int = _MIN_BYTES) -> list[tuple[ir.Operation, str]]:
    """The ops that hold a weight, each with the name of its attribute. Those inside an executable are its own."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        name = {"arith.constant": "value", "util.global": "initial_value"}.get(op.name)
        is_constant = name and name in op.attributes and "is_mutable" not in op.attributes
        if name and is_constant and _is_weight(op.attributes[name], min_bytes):
            found.append((op, name))
        return ir.WalkResult.SKIP if "executable" in op.name else ir.WalkResult.ADVANCE

    module.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def trim_heap() -> None:
    """The C library keeps what was freed in the midst of its heap, which may be a whole copy of the weights."""
    ctypes.CDLL(None).malloc_trim(0)


class WeightStore:
    def __init__(self) -> None:
        self._file = Spool()
        self._places: dict[str, tuple[int, int]] = {}  # Offsets and lengths, by key.
        self._end = 0
        self._mappings: list[mmap.mmap] = []  # All are kept, so that no address is used twice.
        self._keys_by_address: dict[tuple[int, int], str] = {}
        self._keys_by_attribute: dict[str, str] = {}

    def keep(self, array: np.ndarray) -> np.ndarray:
        """An equal array that takes no memory until it is read, or `array` itself if that is small."""
        if array.nbytes < _MIN_BYTES:
            return array
        return self._map(self._add(array)).view(array.dtype).reshape(array.shape)

    def _add(self, array: np.ndarray) -> str:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        key = self._keys_by_address.get((address_of(data), data.size)) or digest(data.data)
        if key not in self._places:
            with self._file.writing() as file:
                file.seek(self._end)
                file.write(data.data)
            self._places[key] = self._end, data.size
            self._end += math.ceil(data.size / ALIGNMENT) * ALIGNMENT
        return key

    def _map(self, key: str) -> np.ndarray:
        offset, length = self._places[key]
        if not self._mappings or offset + length > len(self._mappings[-1]):
            # Each mapping holds a file descriptor, so one covers the hole that later weights will fill.
            with self._file.writing() as file:
                size = file.truncate(max(2 * self._end, _MIN_MAPPED_BYTES))
                self._mappings.append(mmap.mmap(file.fileno(), size))
        data = np.frombuffer(self._mappings[-1], np.uint8, length, offset)
        self._keys_by_address[address_of(data), length] = key
        return data

    def unload(self) -> None:
        """Give back the memory of the weights that have been read. They come from the file again when needed."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        trim_heap()

    def externalize(self, module: ir.Operation) -> None:
        """Make each weight a parameter. Equal weights get equal symbols, in whichever module they are."""
        body = module.regions[0].blocks[0]
        with module.context, ir.Location.unknown():
            for op, name in find_weights(module):
                shaped, key = op.attributes[name].type, self._add(read_array(op.attributes[name]))
                parameter = f'#flow.parameter.named<"{key}"> : {shaped}'
                self._keys_by_attribute[parameter] = key
                if op.name == "util.global":
                    op.attributes[name] = ir.Attribute.parse(parameter)
                    continue
                symbol = WEIGHT_PREFIX + hashlib.sha256(parameter.encode()).hexdigest()[:24]
                if symbol not in ir.SymbolTable(module):
                    declaration = ir.Module.parse(f"util.global private @{symbol} = {parameter}")
                    declaration.body.operations[0].operation.clone(ir.InsertionPoint.at_block_begin(body))
                attributes = {"global": ir.FlatSymbolRefAttr.get(symbol), "is_immutable": ir.UnitAttr.get()}
                with ir.InsertionPoint(op), op.location:
                    loaded = ir.Operation.create("util.global.load", [shaped], attributes=attributes)
                op.result.replace_all_uses_with(loaded.result)
                op.erase()

    def _parameters(self, module: ir.Operation) -> Iterator[tuple[ir.OpView, str]]:
        for op in module.regions[0].blocks[0].operations:
            if "initial_value" not in op.attributes or isinstance(op.attributes["initial_value"], ir.DenseElementsAttr):
                continue
            if key := self._keys_by_attribute.get(str(op.attributes["initial_value"])):
                yield op, key

    def embed(self, module: ir.Operation) -> None:
        """Put the weights back into a module."""
        with module.context:
            for op, key in self._parameters(module):
                shaped = ir.RankedTensorType(op.attributes["type"].value)
                array = self._map(key).view(NUMPY_TYPES[str(shaped.element_type)])
                op.attributes["initial_value"] = resource_attribute(array, shaped, "korch")

    def archive(self, module: ir.Operation) -> Spool:
        """An .irpa with the parameters of a module."""
        index, archive = rt.ParameterIndex(), Spool()
        with self._file.path.open("rb") as weights, archive.writing():
            handle = rt.FileHandle.wrap_fd(weights.fileno())
            for key in dict.fromkeys(key for _, key in self._parameters(module)):
                offset, length = self._places[key]
                index.add_from_file_handle(key, handle, length, offset=offset)
            index.create_archive_file(str(archive.path))
        return archive
