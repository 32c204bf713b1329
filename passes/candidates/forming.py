"""Turning a set of primitives into a kernel: which of them share a loop nest, and which rows the nests share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, axes_of, points, unflatten, walk
from korch.dialects.kernel import Group, Kernel, Stage, Store
from korch.dialects.primitive import Primitive, covers_once, reads_only_constants
from korch.dialects.scalar import cost_of, load, loads, replace_loads
from korch.dialects.tensor import Tensor

_INLINED_GROWTH = 1.15  # Work may be repeated this much, as under a pad, before it gets a loop nest of its own.
_MAX_INLINED_LOADS = 100
_LONG_ROW_BYTES = 128 * 1024  # More than a processor keeps at hand.
_CHEAP = 3  # Ops that cost less to repeat than to keep in such rows.
_MAX_WORK_WITHOUT_ROWS = 1 << 16  # Stages that share no rows run on one processor.

# A primitive's output and body, with its inputs numbered from 0, and the kernel's number for each of those inputs.
_Member = tuple[Tensor, Expr, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Placement:
    """A kernel, and the tensors of a graph that its inputs and outputs stand for."""

    kernel: Kernel
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def place(primitives: Sequence[Primitive], outputs: Sequence[Tensor]) -> Placement:
    """The kernel for primitives of which the last, the root, depends on all the others. Raises `Unsupported`."""
    by_output = {primitive.output: primitive for primitive in primitives}
    names: dict[Tensor, Tensor] = {}
    members = _members(primitives[-1].output, by_output, names)
    stored = tuple(tensor for tensor in names if tensor in outputs)
    kernel = _form(members, tuple(names[tensor] for tensor in stored))
    if isinstance(kernel, str):
        raise Unsupported(kernel)
    return Placement(kernel, tuple(tensor for tensor in names if tensor not in by_output), stored)


def place_group(primitives: Sequence[Primitive], outputs: Sequence[Tensor]) -> Placement:
    """The group with a member for each output that none of the primitives reads. Raises `Unsupported`."""
    by_output = {primitive.output: primitive for primitive in primitives}
    read = {tensor for primitive in primitives for tensor in primitive.inputs}
    names: dict[Tensor, Tensor] = {}
    parts = tuple(_members(root, by_output, names) for root in outputs if root not in read)
    stored = tuple(tensor for tensor in names if tensor in outputs)
    group = _form_group(parts, tuple(names[tensor] for tensor in stored))
    return Placement(group, tuple(tensor for tensor in names if tensor not in by_output), stored)


def _members(root: Tensor, by_output: Mapping[Tensor, Primitive], names: dict[Tensor, Tensor]) -> tuple[_Member, ...]:
    """What the root depends on, in order. Tensors that are new to `names` are numbered as they are met."""
    members: dict[Tensor, _Member] = {}

    def visit(tensor: Tensor) -> Tensor:
        if tensor not in members:
            primitive = by_output.get(tensor)
            inputs = tuple(map(visit, primitive.inputs)) if primitive else ()
            if tensor not in names:
                names[tensor] = Tensor(len(names), tensor.shape, tensor.dtype, tensor.constant)
            if primitive:
                members[tensor] = names[tensor], _anonymous(primitive.body), inputs
        return names[tensor]

    visit(root)
    return tuple(members.values())


def _inputs_of(body: Expr) -> list[Tensor]:
    return list(dict.fromkeys(access.data for access in loads(body)))


def _renamed(body: Expr, names: Sequence[Tensor]) -> Expr:
    return replace_loads(body, {old: partial(load, new) for old, new in zip(_inputs_of(body), names)})


@lru_cache(maxsize=1 << 14)
def _anonymous(body: Expr) -> Expr:
    return _renamed(body, [replace(tensor, id=number) for number, tensor in enumerate(_inputs_of(body))])


@lru_cache(maxsize=1 << 16)
def _primitive(output: Tensor, body: Expr, inputs: tuple[Tensor, ...]) -> Primitive:
    return Primitive(output, _renamed(body, inputs))


@lru_cache(maxsize=1 << 16)
def _form(members: tuple[_Member, ...], outputs: tuple[Tensor, ...]) -> Kernel | str:
    """The kernel, or why there is none. Repeated layers come here once."""
    primitives = tuple(_primitive(*member) for member in members)
    root = primitives[-1]
    rows = tuple(axis for axis in root.axes if axis.op == "var")
    stages = [Stage(root.axes, (Store(root.read(), root.body),), rows)]
    try:
        for primitive in reversed(primitives[:-1]):
            stages = _absorb(stages, primitive, primitive.output in outputs)
    except Unsupported as reason:
        return str(reason)
    if len(stages) == 1:
        stages = [replace(stages[0], rows=())]
    elif not stages[0].rows and sum(primitive.work for primitive in primitives) > _MAX_WORK_WITHOUT_ROWS:
        return "its stages share no rows"
    computed = {primitive.output for primitive in primitives}
    inputs = {tensor for primitive in primitives for tensor in primitive.inputs} - computed
    return Kernel(tuple(sorted(inputs, key=lambda tensor: tensor.id)), outputs, tuple(stages), primitives)


@lru_cache(maxsize=1 << 10)
def _form_group(parts: tuple[tuple[_Member, ...], ...], outputs: tuple[Tensor, ...]) -> Group:
    kernels = []
    for part in parts:
        kernel = _form(part, tuple(tensor for tensor, _, _ in part if tensor in outputs))
        if isinstance(kernel, str):
            raise Unsupported(kernel)
        kernels.append(kernel)
    if sum(len(kernel.outputs) for kernel in kernels) != len(outputs):
        raise Unsupported("one of its members computes what another stores")
    inputs = sorted({tensor for kernel in kernels for tensor in kernel.inputs}, key=lambda tensor: tensor.id)
    stages = tuple(stage for kernel in kernels for stage in kernel.stages)
    primitives = {primitive.output: primitive for kernel in kernels for primitive in kernel.primitives}
    return Group(tuple(inputs), outputs, stages, tuple(primitives.values()), tuple(kernels))


def _absorb(stages: list[Stage], primitive: Primitive, is_stored: bool) -> list[Stage]:
    """Add a primitive whose readers are all in `stages` already."""
    tensor = primitive.output
    if primitive.contraction and len(stages) == 1:
        stages = [_split_into_tiles(stages[0], tensor)]
    uses = [(stage, access) for stage in stages for access in stage.loads if access.data == tensor]
    if not uses:
        raise Unsupported("it holds a primitive that nothing in it reads")
    stage, access = uses[0]
    is_aligned = len(uses) == 1 and covers_once(access.args, tensor.shape, stage.axes)
    if is_aligned and not (primitive.reduced and stage.reduction):
        stored = replace(stage, stores=(*stage.stores, Store(access, access))) if is_stored else stage
        return [_inline(stored, primitive) if each is stage else each for each in stages]

    if blocked := _in_blocks(stages, uses, primitive, is_stored):
        return blocked

    can_inline = not primitive.reduced and not is_stored
    evaluations = sum(points(stage.axes) * points(stage.reduced) for stage, _ in uses)
    shared = _shared_rows(uses, primitive)
    has_long_rows = tensor.nbytes > _LONG_ROW_BYTES * points(shared.values())
    is_cheap = primitive.kind == "layout" or (has_long_rows and sum(map(cost_of, walk(primitive.body))) <= _CHEAP)
    if can_inline and (is_cheap or evaluations <= _INLINED_GROWTH * tensor.size or not shared):
        if len(uses) > 1 and len(uses) * len(primitive.loads) > _MAX_INLINED_LOADS:
            raise Unsupported("it would repeat too much work")
        return [_inline(each, primitive) for each in stages]
    if has_long_rows and not is_stored and primitive.contraction and reads_only_constants(primitive.contraction.right):
        raise Unsupported("one row of a layer's result is too long to stay in a kernel")
    narrowed = [replace(each, rows=tuple(each.rows[row] for row in shared)) for each in stages]
    return [Stage(primitive.axes, (Store(primitive.read(), primitive.body),), tuple(shared.values())), *narrowed]


def _split_into_tiles(stage: Stage, tensor: Tensor) -> Stage:
    """Where a stage reads a tensor at `x // c`, as after Winograd's products, that becomes an axis and a row."""
    indices = {index for access in stage.loads if access.data == tensor for index in access.args}
    steps = {index.args[0]: index.data for index in indices if index.op == "floordiv" and index.args[0] in stage.axes}
    if stage.reduction or not steps or any(axis.extent % step for axis, step in steps.items()):
        return stage
    return stage.split(steps)


def _in_blocks(
    stages: list[Stage], uses: Sequence[tuple[Stage, Expr]], primitive: Primitive, is_stored: bool
) -> list[Stage] | None:
    """Where each of the kernel's last rows sums a block of a stored tensor's last axis, it computes that block too."""
    if not is_stored or not all(stage.rows and len(stage.reduced) == 1 for stage, _ in uses):
        return None
    tensor, count, length = primitive.output, uses[0][0].rows[-1].extent, uses[0][0].reduced[0].extent
    is_by_block = (access.args[-1:] == (stage.rows[-1] * length + stage.reduced[0],) for stage, access in uses)
    if not all(is_by_block) or count * length != tensor.shape[-1]:
        return None
    view = Tensor(-tensor.id, (*tensor.shape[:-1], count, length), tensor.dtype)
    *outer, block, place = axes_of(view.shape)
    whole = (*outer, block * length + place)
    blocks = Primitive(view, primitive.at(whole))
    reader = {tensor: lambda indices: load(view, (*indices[:-1], *unflatten(indices[-1], (count, length))))}
    first, *others = _absorb([_with_loads(each, reader) for each in stages], blocks, is_stored=True)
    stores = (*first.stores, Store(load(tensor, whole), blocks.body))
    return [replace(first, stores=stores), *others]


def _shared_rows(uses: Sequence[tuple[Stage, Expr]], primitive: Primitive) -> dict[int, Expr]:
    """For each of the kernel's rows that all uses put at the same index, the primitive's axis there."""
    return {
        row: axis
        for row in range(len(uses[0][0].rows))
        for position, axis in enumerate(primitive.axes)
        if all(access.args[position] is stage.rows[row] for stage, access in uses)
        and axis.extent == uses[0][0].rows[row].extent
    }


def _inline(stage: Stage, primitive: Primitive) -> Stage:
    return _with_loads(stage, {primitive.output: primitive.at})


def _with_loads(stage: Stage, readers: Mapping[Tensor, Callable[[Sequence[Expr]], Expr]]) -> Stage:
    if all(access.data not in readers for access in stage.loads):
        return stage
    return replace(stage, stores=tuple(Store(each.target, replace_loads(each.value, readers)) for each in stage.stores))
