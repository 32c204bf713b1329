"""Moving constant tensors between MLIR attributes and NumPy arrays."""

import re
from weakref import WeakValueDictionary

import numpy as np
from iree.compiler import ir

from korch.dialects.tensor import NUMPY_TYPES, tensor_type

# The bindings cannot read a resource back. MLIR keeps each array here alive for as long as its attribute.
_RESOURCES: WeakValueDictionary[ir.Attribute, np.ndarray] = WeakValueDictionary()


def constant_attribute(value: ir.Value) -> ir.Attribute | None:
    """What `value` holds, if that is known at compile time."""
    op = value.owner
    if isinstance(op, ir.Block):
        return None
    if op.name == "arith.constant":
        return op.attributes["value"]
    if op.name != "util.global.load":
        return None
    module = op.operation
    while module.name != "builtin.module":
        module = module.parent
    attributes = ir.SymbolTable(module)[op.attributes["global"].value].attributes
    if "is_mutable" in attributes or "initial_value" not in attributes:
        return None
    initial = attributes["initial_value"]
    return initial if isinstance(initial, ir.DenseElementsAttr) or is_resource(initial) else None


def is_resource(attribute: ir.Attribute) -> bool:
    try:
        ir.DenseResourceElementsAttr(attribute)  # The bindings do not give it this class by themselves.
    except ValueError:
        return False
    return True


def read_array(attribute: ir.Attribute) -> np.ndarray:
    shaped = ir.RankedTensorType(attribute.type)
    dtype = NUMPY_TYPES[str(shaped.element_type)]
    if is_resource(attribute):
        known = _RESOURCES.get(attribute)
        return (_resource_bytes(attribute) if known is None else known).view(dtype).reshape(shaped.shape)
    if attribute.is_splat:
        return np.broadcast_to(np.asarray(attribute.get_splat_value().value).astype(dtype), shaped.shape)
    # These two types have no buffer protocol.
    if str(shaped.element_type) == "i1":
        return np.array([attribute[i] for i in range(len(attribute))], dtype).reshape(shaped.shape)
    if str(shaped.element_type) == "bf16":
        return _bfloat16_bits(attribute).view(dtype).reshape(shaped.shape)
    return np.asarray(attribute)


def _bfloat16_bits(attribute: ir.Attribute) -> np.ndarray:
    """MLIR prints many elements as one hexadecimal string, and else each as a number, or as its bits if it is none."""
    text = str(attribute).removeprefix("dense<").partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text.strip('"').removeprefix("0x")), np.uint16)
    bits = [
        int(each, 16) if each.startswith("0x") else np.array(float(each), NUMPY_TYPES["bf16"]).view(np.uint16)
        for each in re.findall(r"[^][, ]+", text)
    ]
    return np.array(bits, np.uint16)


def _resource_bytes(attribute: ir.Attribute) -> np.ndarray:
    with attribute.context, ir.Location.unknown():
        holder = ir.Module.create()
    holder.operation.attributes["korch.held"] = attribute
    text = holder.operation.get_asm(binary=True)
    # The blob is printed in hexadecimal, after four bytes that give its alignment.
    blob = re.search(rb'"0x[0-9A-F]{8}([0-9A-F]*)"\s*}\s*}\s*#-}', text)
    if blob is None:
        raise ValueError(f"the data of {attribute} is missing from the module")
    return np.frombuffer(bytes.fromhex(blob[1].decode()), np.uint8)


def resource_attribute(array: np.ndarray, shaped: ir.Type, name: str) -> ir.Attribute:
    """An attribute that shares the array's memory."""
    data = np.require(array, requirements=["C", "A"]).reshape(-1).view(np.uint8)
    attribute = ir.DenseResourceElementsAttr.get_from_buffer(data, name, shaped, alignment=array.dtype.itemsize)
    _RESOURCES[attribute] = data
    return attribute


def make_constant(array: np.ndarray, dtype: str, *, foldable: bool) -> ir.Value:
    """An `arith.constant` at the current insertion point.

    IREE sees into a `foldable` one. That helps its own ops, but turns a kernel's uniform operand into a fill per call.
    """
    shaped = ir.Type.parse(tensor_type(array.shape, dtype))
    if dtype == "i1":
        attribute = ir.DenseElementsAttr.get(np.require(array, requirements="C"), shape=array.shape)
    elif foldable:
        bits = np.require(array, requirements="C").view(f"i{array.dtype.itemsize}")
        attribute = ir.DenseElementsAttr.get(bits, type=shaped)
    else:
        attribute = resource_attribute(array, shaped, "korch")
    return ir.Operation.create("arith.constant", [shaped], attributes={"value": attribute}).result
