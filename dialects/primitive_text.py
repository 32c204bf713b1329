"""A primitive as a `linalg.generic`, in text."""

from collections.abc import Callable, Iterable, Sequence

from korch.dialects.expr import Expr, extents, split_sum
from korch.dialects.ops import PRIMITIVE_ID, PRIMITIVE_KIND, REDUCTION_START
from korch.dialects.primitive import Primitive
from korch.dialects.scalar import const
from korch.dialects.scalar_ops import identity
from korch.dialects.scalar_text import print_op
from korch.dialects.tensor import Tensor, tensor_type


def location_text(origins: Iterable[str]) -> str:
    return f"loc(fused[{', '.join(dict.fromkeys(origins))}])"


def _is_affine(access: Expr) -> bool:
    """Whether linalg can express a load as an operand. It takes a lone loop's extent from the operand."""
    for index, size in zip(access.args, access.data.shape):
        terms = split_sum(index)[1]
        if any(atom.op != "var" or factor < 0 for atom, factor in terms.items()):
            return False
        if index.op == "var" and index.extent != size:
            return False
    return True


class _Body:
    def __init__(self, prefix: str, dims: dict[Expr, int], name_of: Callable[[Tensor], str]) -> None:
        self.lines: list[str] = []
        self._prefix, self._dims, self._name_of = prefix, dims, name_of
        self.names: dict[Expr, str] = {}

    def emit(self, op: str) -> str:
        name = f"{self._prefix}_{len(self.lines)}"
        self.lines.append(f"{name} = {op}")
        return name

    def name(self, expr: Expr) -> str:
        if expr not in self.names:
            args = [self.name(arg) for arg in expr.args]
            if expr.op == "var":
                self.names[expr] = self.emit(f"linalg.index {self._dims[expr]} : index")
            elif expr.op == "load":
                source = f"{self._name_of(expr.data)}[{', '.join(args)}]"
                self.names[expr] = self.emit(f"tensor.extract {source} : {expr.data.type}")
            else:
                self.names[expr] = print_op(expr, args, self.emit, self.name, str)
        return self.names[expr]


def primitive_text(primitive: Primitive, result: str, name_of: Callable[[Tensor], str], number: int | None) -> str:
    """Ops that leave the primitive's output in `result`. With no `number` they are plain linalg, left untagged."""
    output, domain = primitive.output, primitive.domain
    dims = {variable: dim for dim, variable in enumerate(domain) if variable.op == "var"}
    loops = ", ".join(f"d{dim}" for dim in range(len(domain)))

    def affine(indices: Sequence[Expr]) -> str:
        sums = [
            " + ".join([*(f"d{dims[atom]} * {factor}" for atom, factor in terms.items()), str(offset)])
            for offset, terms in map(split_sum, indices)
        ]
        return f"affine_map<({loops}) -> ({', '.join(sums)})>"

    accesses = [access for access in primitive.loads if _is_affine(access)]
    operands = [(name_of(access.data), access.data.type, access.dtype) for access in accesses]
    maps = [affine(access.args) for access in accesses]
    ops = [f"{result}_out = tensor.empty() : {output.type}"]
    if not set(primitive.reduced) <= {index for access in accesses for index in access.args}:
        window = tensor_type(extents(primitive.reduced), output.dtype)  # Read by nothing: it gives the loops' extents.
        ops.append(f"{result}_window = tensor.empty() : {window}")
        operands.append((f"{result}_window", window, output.dtype))
        maps.append(affine(primitive.reduced))
    maps.append(f"affine_map<({loops}) -> ({', '.join(f'd{dim}' for dim in range(len(output.shape)))})>")

    body, start = _Body(result, dims, name_of), f"{result}_out"
    body.names.update({access: f"{result}_in{position}" for position, access in enumerate(accesses)})
    if primitive.reduced:
        combiner = primitive.body.data[0]
        first = body.name(const(identity(combiner, output.dtype), output.dtype))
        tag = f"{{{REDUCTION_START}}}" * (number is not None)
        start = body.emit(
            f"linalg.fill {tag} ins({first} : {output.dtype}) outs({start} : {output.type}) -> {output.type}"
        )
        ops += body.lines
        hoisted = len(body.lines)
        value = body.emit(f"arith.{combiner} {result}_old, {body.name(primitive.body.args[0])} : {output.dtype}")
    else:
        hoisted, value = 0, body.name(primitive.body)

    location = location_text(primitive.origins)
    iterators = ['"parallel"'] * len(primitive.axes) + ['"reduction"'] * len(primitive.reduced)
    names, types, elements = zip(*operands) if operands else ((), (), ())
    ins = f"ins({', '.join(names)} : {', '.join(types)})" * bool(operands)
    tags = f'attrs = {{{PRIMITIVE_ID} = {number}, {PRIMITIVE_KIND} = "{primitive.kind}"}}' * (number is not None)
    arguments = [f"{result}_in{position}: {dtype}" for position, dtype in enumerate(elements)]
    arguments.append(f"{result}_old: {output.dtype}")
    return "\n".join(
        [
            *(f"{op} {location}" for op in ops),
            f"{result} = linalg.generic {{indexing_maps = [{', '.join(maps)}],",
            f"iterator_types = [{', '.join(iterators)}]}}",
            f"{ins} outs({start} : {output.type}) {tags} {{",
            f"^bb0({', '.join(f'{argument} loc(unknown)' for argument in arguments)}):",
            *(f"{line} loc(unknown)" for line in body.lines[hoisted:]),
            f"linalg.yield {value} : {output.dtype} loc(unknown)",
            f"}} -> {output.type} {location}",
        ]
    )
