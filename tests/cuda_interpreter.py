"""Running generated Triton source with no GPU, in Triton's interpreter, on NumPy arrays.

The interpreter is mended where it differs from a GPU, and made stricter: every access must be inside its own
buffer, and every hint about alignment must be true.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from korch.dialects.scalar_ops import SCALAR_OPS
from korch.dialects.tensor import NUMPY_TYPES
from korch.passes.codegen.cuda.operations import TYPES, memory_type
from korch.passes.codegen.cuda.ptx import define
from korch.passes.codegen.registry import own_generator
from korch.pipeline.check.kernel import poison

_numpy_type, _patch_tensor = interpreter._get_np_dtype, interpreter._patch_lang_tensor


def interpret(kernel, config, target, inputs):
    """The outputs of a kernel, which start as poison."""
    outputs = [poison(tensor) for tensor in kernel.outputs]
    arrays = [*(np.asarray(array, order="C") for array in inputs), *outputs]
    generator = own_generator(target, kernel)
    function = define(generator.source(kernel, config), InterpretedFunction, _libdevice())
    pointers = [_pointer(array, tensor) for array, tensor in zip(arrays, (*kernel.inputs, *kernel.outputs))]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, replacement in _mends(arrays):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        function[(generator.programs(kernel, config),)](*pointers)
    return outputs


def _pointer(array, tensor):
    pointer_type = tl.pointer_type(getattr(tl, TYPES[memory_type(tensor.dtype)].removeprefix("tl.")))
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)


def _libdevice():
    def wrap(function):
        def call(*operands):
            first = operands[0]
            data = function(*(each.handle.data for each in operands)).astype(first.handle.data.dtype)
            shaped = max(operands, key=lambda each: len(each.shape))
            result_type = tl.block_type(first.dtype, list(data.shape)) if shaped.shape else first.dtype
            return tl.tensor(TensorHandle(data, first.dtype), result_type)

        return call

    aliases = {"roundeven": "rint", "powf": "pow", "remf": "fmod"}
    return SimpleNamespace(**{aliases.get(name, name): wrap(op.function) for name, op in SCALAR_OPS.items()})


def _mends(arrays):
    def numpy_type(dtype):
        return NUMPY_TYPES["bf16"] if dtype == tl.bfloat16 else _numpy_type(dtype)

    def cast(builder, source, dtype):
        return TensorHandle(source.data.astype(numpy_type(dtype.scalar)), dtype.scalar)

    def splat(builder, tile_type, scalar):  # The interpreter's own makes floats of a comparison of two floats.
        return TensorHandle(np.full(tile_type.shape, scalar.data[0]), tile_type.scalar)

    def dot(builder, left, right, total, *_):
        assert min(*left.data.shape, *right.data.shape) >= 16
        return TensorHandle(left.data.astype("f4") @ right.data.astype("f4") + total.data, tl.float32)

    def assembly(builder, text, constraints, operands, *_):
        assert text.startswith("ex2.")
        return SimpleNamespace(get_result=lambda _: TensorHandle(np.exp2(operands[0].data), tl.float32))

    def checked(access, mask_position):
        def call(builder, pointers, *args):
            live = pointers.data[np.broadcast_to(args[mask_position].data, pointers.data.shape).astype(bool)]
            inside = [(live >= array.ctypes.data) & (live < array.ctypes.data + array.nbytes) for array in arrays]
            assert any(each.all() for each in inside), "an access is out of bounds"
            return access(builder, pointers, *args)

        return call

    def patch_tensor(tensor, scope):  # A loop's bound is an array of one element, which NumPy takes for no int.
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    builder = InterpreterBuilder
    return [
        (interpreter, "_patch_lang_tensor", patch_tensor),
        (interpreter, "_get_np_dtype", numpy_type),
        (builder, "cast_impl", cast),
        (builder, "create_splat", splat),
        (builder, "create_dot", dot),
        (builder, "create_inline_asm", assembly),
        (builder, "create_maxnumf", lambda self, x, y: self.binary_op(x, y, np.fmax)),
        (builder, "create_minnumf", lambda self, x, y: self.binary_op(x, y, np.fmin)),
        (builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        (builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        (interpreter.ReduceOps, "apply_impl", _reduce_by_halves),
        (TensorHandle, "set_attr", _check_hint),
    ]


def _reduce_by_halves(self, operands):
    """The interpreter's own way calls the combiner once for each element."""
    (tile,) = operands
    data = tile.handle.data
    while data.shape[self.axis] > 1:
        halves = [self.to_tensor(half, tile.dtype) for half in np.split(data, 2, self.axis)]
        data = self.combine_fn.fn(*halves).handle.data
    return self.to_tensor(data if self.keep_dims else data.item(), tile.dtype)


def _check_hint(handle, name, sizes):
    length = max(sizes)
    runs = np.moveaxis(handle.data, sizes.index(length), -1).reshape(-1, length)
    if name == "tt.divisibility":
        assert not (runs[:, 0] % length).any(), name
    else:
        assert (runs == runs[:, :1] + np.arange(length) * (name == "tt.contiguity")).all(), name
