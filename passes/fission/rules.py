"""One rule for each op. A rule gives the tensor for one of the op's results, built from primitives."""

from collections.abc import Sequence

from iree.compiler import ir

from korch.dialects.body_reader import BodyReader, read_affine, widen
from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, axes_of, flatten, unflatten, var
from korch.dialects.reader import GraphReader, Rule, read_structured, static_type
from korch.dialects.scalar import all_of, apply, const, convert, load, reduce, select, within
from korch.dialects.tensor import Tensor
from korch.passes.fission.merge import MAX_INPUTS
from korch.passes.rule_table import RuleTable

FISSION_RULES: RuleTable[str, Rule] = RuleTable()
_NO_WORK = ("arith.constant", "tensor.empty", "util.", "func.", "flow.", "hal.", "scf.", "korch.")


def rule_for(op: ir.OpView) -> Rule | None:
    name = op.operation.name
    if name in FISSION_RULES:
        return FISSION_RULES[name]
    if name.startswith(_NO_WORK) or not any(isinstance(result.type, ir.ShapedType) for result in op.results):
        return None
    return read_structured if name.startswith("linalg.") else _refuse


def _refuse(build: GraphReader, result: ir.OpResult) -> Tensor:
    raise Unsupported("there is no rule for it")


def _static(op: ir.OpView, name: str) -> list[int]:
    values = list(op.attributes[name])
    if ir.ShapedType.get_dynamic_size() in values:
        raise Unsupported("its offsets or sizes are known only at run time")
    return values


def _region_value(build: GraphReader, op: ir.OpView, arguments: Sequence[Expr]) -> Expr:
    block = op.regions[0].blocks[0]
    known = {name: (lambda value=value: value) for name, value in zip(block.arguments, arguments)}
    return BodyReader(known, (), build.load)(block.operations[len(block.operations) - 1].operands[0])


def _reshaped(build: GraphReader, value: ir.Value, indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return build.load(value, unflatten(flatten(indices, shape), static_type(value)[0]))


@FISSION_RULES.register("tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "tensor.cast")
def reshape(build: GraphReader, result: ir.OpResult) -> Tensor:
    shape = static_type(result)[0]
    return build.define(shape, _reshaped(build, result.owner.operands[0], axes_of(shape), shape))


@FISSION_RULES.register("tensor.generate")
def generate(build: GraphReader, result: ir.OpResult) -> Tensor:
    shape = static_type(result)[0]
    return build.define(shape, _region_value(build, result.owner, axes_of(shape)))


@FISSION_RULES.register("tensor.extract_slice")
def extract_slice(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, shape = result.owner, static_type(result)[0]
    offsets, sizes, strides = (_static(op, f"static_{name}") for name in ("offsets", "sizes", "strides"))
    inner = unflatten(flatten(axes_of(shape), shape), sizes)  # The result may lack the slice's unit axes.
    indices = [index * stride + offset for index, offset, stride in zip(inner, offsets, strides)]
    return build.define(shape, build.load(op.operands[0], indices))


@FISSION_RULES.register("tensor.insert_slice")
def insert_slice(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, shape = result.owner, static_type(result)[0]
    offsets, sizes, strides = (_static(op, f"static_{name}") for name in ("offsets", "sizes", "strides"))
    if min(strides, default=1) < 1:
        raise Unsupported("it has a stride below 1")
    shifted = [axis - offset for axis, offset in zip(axes_of(shape), offsets)]
    inside = all_of(
        apply("andi", within(index, 0, size * stride), within(index % stride, 0, 1))
        for index, size, stride in zip(shifted, sizes, strides)
    )
    piece = build.define(sizes, _reshaped(build, op.operands[0], axes_of(sizes), sizes))
    inserted = load(piece, [index // stride for index, stride in zip(shifted, strides)])
    return build.define(shape, select(inside, inserted, build.load(op.operands[1], axes_of(shape))))


@FISSION_RULES.register("tensor.pad")
def pad(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, shape = result.owner, static_type(result)[0]
    indices = [axis - low for axis, low in zip(axes_of(shape), _static(op, "static_low"))]
    inside = all_of(within(index, 0, size) for index, size in zip(indices, static_type(op.operands[0])[0]))
    fill = _region_value(build, op, axes_of(shape))
    return build.define(shape, select(inside, build.load(op.operands[0], indices), fill))


@FISSION_RULES.register("tensor.concat")
def concat(build: GraphReader, result: ir.OpResult) -> Tensor:
    dim = result.owner.attributes["dim"].value

    def joined(parts: Sequence[Tensor]) -> Tensor:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return build.define(shape, choice(parts, axes_of(shape), 0))

    def choice(parts: Sequence[Tensor], axes: Sequence[Expr], start: int) -> Expr:
        if len(parts) == 1:
            return load(parts[0], [*axes[:dim], axes[dim] - start, *axes[dim + 1 :]])
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        middle = start + sum(part.shape[dim] for part in first)
        return select(within(axes[dim], 0, middle), choice(first, axes, start), choice(second, axes, middle))

    shapes = [(operand, static_type(operand)[0]) for operand in result.owner.operands]
    parts = [build.define(shape, build.load(operand, axes_of(shape))) for operand, shape in shapes]
    while len(parts) > MAX_INPUTS:
        parts = [joined(parts[start : start + MAX_INPUTS]) for start in range(0, len(parts), MAX_INPUTS)]
    return joined(parts)


def softmax(build: GraphReader, scores: Tensor, dims: Sequence[int]) -> Tensor:
    axes = axes_of(scores.shape)
    kept = [dim for dim in range(len(axes)) if dim not in dims]

    def over_dims(combiner: str, tensor: Tensor) -> Expr:
        shape = [tensor.shape[dim] for dim in kept]
        indices = list(axes_of(tensor.shape, "r"))
        for dim, axis in zip(kept, axes_of(shape)):
            indices[dim] = axis
        total = build.define(shape, reduce(combiner, load(tensor, indices), [indices[dim] for dim in dims]))
        return load(total, [axes[dim] for dim in kept])

    # Shifting by the maximum keeps exp from overflowing; the shift cancels in the division.
    shifted = apply("subf", load(scores, axes), over_dims("maximumf", scores))
    weights = build.define(scores.shape, apply("exp", shifted))
    return build.define(scores.shape, apply("divf", load(weights, axes), over_dims("addf", weights)))


@FISSION_RULES.register("linalg.softmax")
def split_softmax(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, (shape, dtype) = result.owner, static_type(result)
    scores = build.define(shape, widen(build.load(op.operands[0], axes_of(shape))))
    weights = softmax(build, scores, [op.attributes["dimension"].value])
    return build.define(shape, convert(load(weights, axes_of(shape)), dtype, implied=True))


@FISSION_RULES.register("iree_linalg_ext.attention")
def split_attention(build: GraphReader, result: ir.OpResult) -> Tensor:
    op, (shape, dtype) = result.owner, static_type(result)
    maps = [each.value for each in op.attributes["indexing_maps"]]
    operands = list(op.operands)
    if not all(each.is_projected_permutation for each in maps):
        raise Unsupported("its maps are no permutations")
    dims = [[expr.position for expr in each.results] for each in maps]
    sizes = {
        dim: size
        for operand, own in zip(operands, dims)
        if own  # The scale is a scalar.
        for dim, size in zip(own, static_type(operand)[0])
    }
    score_dims = [dim for dim in dims[-1] if dim in dims[0] + dims[1]]
    key_dims = [dim for dim in dims[2] if dim not in dims[-1]]
    score_dims += key_dims

    def loops_with(parallel: list[int]) -> list[Expr]:
        axes = dict(zip(parallel, axes_of(sizes[dim] for dim in parallel)))
        return [axes.get(dim) or var(f"loop{dim}", sizes[dim]) for dim in range(len(sizes))]

    def element(position: int, loops: list[Expr]) -> Expr:
        return widen(build.load(operands[position], [read_affine(each, loops) for each in maps[position].results]))

    loops, score_shape = loops_with(score_dims), [sizes[dim] for dim in score_dims]
    inner = [loops[dim] for dim in dims[0] if dim not in score_dims]
    products = build.define(score_shape, reduce("addf", apply("mulf", element(0, loops), element(1, loops)), inner))
    scale = convert(build.scalar(operands[3]), products.dtype)
    score = _region_value(build, op, [apply("mulf", load(products, axes_of(score_shape)), scale)])
    if len(operands) > 5:
        mask = element(4, loops)
        hidden = const(-float("inf"), score.dtype)
        score = select(mask, score, hidden) if mask.dtype == "i1" else apply("addf", score, convert(mask, score.dtype))
    weights = softmax(build, build.define(score_shape, score), [score_dims.index(dim) for dim in key_dims])

    loops = loops_with(dims[-1])
    term = apply("mulf", load(weights, [loops[dim] for dim in score_dims]), element(2, loops))
    total = build.define(shape, reduce("addf", term, [loops[dim] for dim in key_dims]))
    return build.define(shape, convert(load(total, axes_of(shape)), dtype, implied=True))
