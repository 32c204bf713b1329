"""Loading a dot's operand with Hopper's tensor memory accelerator, which copies a box of a matrix on its own.

The program makes the matrix's descriptor, since a stock runtime passes a kernel nothing but buffers.
"""

from korch.dialects.expr import Expr, split_sum
from korch.dialects.scalar import within
from korch.dialects.tensor import NUMPY_TYPES, Tensor
from korch.passes.codegen.cuda.hardware import VECTOR_BYTES
from korch.passes.codegen.cuda.indices import Indices, Span
from korch.passes.codegen.cuda.source import SCALAR, Source, Value

_MAX_BOX = 256
_MAX_COORDINATE = 2**31 - 1


def load_box(source: Source, indices: Indices, tensor: Tensor, offset: Expr, step: Span) -> Value | None:
    """The tile at `offset`, if its runs along a step of the sum lie evenly apart. Past the sum's end it is zero."""
    lanes = {atom: factor for atom, factor in split_sum(offset)[1].items() if indices.shape_of([atom]) != SCALAR}
    inner = next((atom for atom, factor in lanes.items() if factor == 1 and atom in step.flat.vars), None)
    if inner is None or len(lanes) != 2 or any(lane.op != "var" or lane.extent > _MAX_BOX for lane in lanes):
        return None
    ((outer, stride),) = (item for item in lanes.items() if item[0] is not inner)
    if stride < 1 or tensor.size % stride or tensor.size > _MAX_COORDINATE:
        return None
    corner = offset - inner - outer * stride
    row, column = corner // stride, corner % stride
    start, steps = split_sum(column)
    is_aligned = all(
        each * NUMPY_TYPES[tensor.dtype].itemsize % VECTOR_BYTES == 0 for each in (stride, start, *steps.values())
    )
    # The hardware gives zeros past the end of a row, which must be just where the sum ends.
    if not is_aligned or within(column + inner, 0, stride) is not step.live:
        return None

    box = [outer.extent, inner.extent]
    matrix = source.let(
        f"tl.make_tensor_descriptor({tensor}, [{tensor.size // stride}, {stride}], [{stride}, 1], {box})"
    )
    first, second = indices.value(row), indices.value(column)
    shape = indices.shape_of(lanes)
    transposed = ".T" * (indices.shape_of([inner])[0] > 1)
    return source.let(f"{matrix}.load([{first}, {second}]){transposed}", first, second, shape=shape)
