"""IREE's scatter writes wherever an index points. With a mask, an index outside the tensor writes nothing."""

from iree.compiler import ir

from korch.pipeline.modules import all_operations

_SCATTER = "iree_linalg_ext.scatter"


def mask_scatters(module: ir.Module) -> None:
    on_tensors = [op for op in all_operations(module) if op.name == _SCATTER and op.results]
    for op in [each for each in on_tensors if len(each.operands) == 3]:
        with module.context, op.location, ir.InsertionPoint(op):
            updates, indices, original = op.operands
            attributes = {name: op.attributes[name] for name in op.attributes}
            operands = [updates, indices, _mask(op), original]
            masked = ir.Operation.create(_SCATTER, [op.result.type], operands, attributes, regions=1)
            op.regions[0].blocks[0].append_to(masked.regions[0])
            op.result.replace_all_uses_with(masked.result)
            op.erase()


def _mask(scatter: ir.Operation) -> ir.Value:
    """Whether each update lies inside, computed at the insertion point."""
    updates, indices, original = scatter.operands
    axes = list(ir.DenseI64ArrayAttr(scatter.attributes["dimension_map"]))
    rank = updates.type.rank - (original.type.rank - len(axes))
    batch = [f"%b{axis}" for axis in range(rank)]
    dynamic = [axis for axis in range(rank) if indices.type.is_dynamic_dim(axis)]
    mask = ir.RankedTensorType.get(indices.type.shape[:rank], ir.IntegerType.get_signless(1))
    lines = [f"%c{number} = arith.constant {number} : index" for number in range(max(rank, original.type.rank))]
    lines += [f"%n{axis} = tensor.dim %indices, %c{axis} : {indices.type}" for axis in dynamic]
    lines += [
        f"%size{axis} = tensor.dim %original, %c{axis} : {original.type}"
        if original.type.is_dynamic_dim(axis)
        else f"%size{axis} = arith.constant {original.type.shape[axis]} : index"
        for axis in axes
    ]
    body = [f"{name} = linalg.index {axis} : index" for axis, name in enumerate(batch)]
    for place, axis in enumerate(axes):
        position = ", ".join([*batch, f"%c{place}"][: indices.type.rank])
        body += [
            f"%read{place} = tensor.extract %indices[{position}] : {indices.type}",
            f"%index{place} = arith.index_cast %read{place} : {indices.type.element_type} to index",
            f"%fits{place} = arith.cmpi ult, %index{place}, %size{axis} : index",
            f"%inside{place + 1} = arith.andi %inside{place}, %fits{place} : i1",
        ]
    loops, kinds = ", ".join(f"d{axis}" for axis in range(rank)), ", ".join(['"parallel"'] * rank)
    text = f"""func.func @mask(%indices: {indices.type}, %original: {original.type}) -> {mask} {{
        {" ".join(lines)}
        %inside0 = arith.constant true
        %empty = tensor.empty({", ".join(f"%n{axis}" for axis in dynamic)}) : {mask}
        %mask = linalg.generic {{indexing_maps = [affine_map<({loops}) -> ({loops})>], iterator_types = [{kinds}]}}
            outs(%empty : {mask}) {{
            ^bb0(%unused: i1): {" ".join(body)} linalg.yield %inside{len(axes)} : i1
        }} -> {mask}
        return %mask : {mask}
    }}"""
    function = ir.Operation.parse(text)
    block = function.regions[0].blocks[0]
    for argument, value in zip(block.arguments, (indices, original)):
        argument.replace_all_uses_with(value)
    *ops, terminator = (op.operation for op in block.operations)
    result = terminator.operands[0]
    for op in ops:
        op.move_before(scatter)
    function.erase()
    return result
