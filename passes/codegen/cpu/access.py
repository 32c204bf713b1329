"""What a stage's accesses look like in flat memory, along each of its variables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from korch.dialects.expr import Expr, extents, points, split_sum, unflatten, var, walk, weighted_sum
from korch.dialects.kernel import Stage
from korch.dialects.scalar import load, offset_of, substitute, transform
from korch.dialects.tensor import INDEX, Tensor
from korch.passes.codegen.cpu.emitter import contiguous_start, lanes

Group = tuple[Expr, ...]  # Variables that one loop runs over, in row-major order.
_MAX_SEGMENTS = 40


def spread(group: Group, position: Expr) -> dict[Expr, Expr]:
    """The value of each variable at a position of its group's loop."""
    return dict(zip(group, unflatten(position, extents(group))))


def flat_tensor(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(tensor.size,))


def flattened(root: Expr, strides: Mapping[Tensor, Sequence[int]]) -> Expr:
    """With one offset in each load. `strides` gives the tensors that are not laid out row by row."""

    def flat(expr: Expr) -> Expr | None:
        if expr.op != "load":
            return None
        offset = weighted_sum(zip(expr.args, strides[expr.data])) if expr.data in strides else offset_of(expr)
        return load(flat_tensor(expr.data), [offset])

    return transform(root, flat)


def indices_of(stage: Stage) -> list[Expr]:
    """The offsets that a stage reads and writes, and the indices that it tests or computes with."""
    accesses = [*stage.loads, *(store.target for store in stage.stores)]
    used = [expr.args[0] for expr in stage.nodes if expr.op in ("within", "index_cast") and expr.args[0].dtype == INDEX]
    return [*map(offset_of, accesses), *used]


def can_join(outer: Expr, inner: Expr, indices: Iterable[Expr]) -> bool:
    """Whether one loop can run over both variables with no `//` or `%`."""
    for index in indices:
        terms = split_sum(index)[1]
        if terms.get(outer, 0) != terms.get(inner, 0) * inner.extent:
            return False
        if any(atom.op != "var" and (outer in atom.vars or inner in atom.vars) for atom in terms):
            return False
    return True


def joined_runs(variables: Sequence[Expr], indices: Sequence[Expr]) -> list[Group]:
    runs: list[Group] = []
    for variable in variables:
        if runs and can_join(runs[-1][-1], variable, indices):
            runs[-1] += (variable,)
        else:
            runs.append((variable,))
    return runs


@lru_cache(maxsize=1 << 16)
def is_scattered(offset: Expr, group: Group, width: int) -> bool:
    """Whether a typical vector along `group` needs one access for each lane."""
    if offset.vars.isdisjoint(group):
        return False
    extent = points(group)
    lane = lanes(min(width, extent))
    at = substitute(offset, spread(group, lane + (extent // 2 // width * width if extent >= 2 * width else 0)))
    return lane in at.vars and contiguous_start(at, lane) is None


def segments(variable: Expr, roots: Sequence[Expr]) -> list[tuple[int, int]]:
    """Ranges of a variable in which no guard or clamp on it alone changes sides: a pad's edges, a concat's parts."""
    indices = [expr for expr in walk(*roots) if expr.op in ("within", "min", "max") and expr.vars == {variable}]
    done, pending = [], [(0, variable.extent)]
    while pending:
        start, stop = pending.pop()
        local = var("segment", stop - start)
        cut = _first_cut(local, [substitute(index, {variable: local + start}) for index in indices])
        if cut is None:
            done.append((start, stop))
        else:
            pending += [(start + cut, stop), (start, start + cut)]
        if len(done) + len(pending) > _MAX_SEGMENTS:
            return [(0, variable.extent)]
    return done


def _first_cut(variable: Expr, indices: Sequence[Expr]) -> int | None:
    for expr in walk(*indices):
        cuts: Sequence[int] = ()
        if expr.op == "within" and expr.args[0] is variable:
            cuts = expr.data
        elif expr.op in ("min", "max"):
            offset, terms = split_sum(expr.args[0] - expr.args[1])
            if list(terms) == [variable]:
                crossing = -offset // terms[variable]
                # Both sides agree at a crossing, so it may go with the longer part.
                cuts = (crossing, crossing + 1) if crossing < variable.extent // 2 else (crossing + 1, crossing)
        for cut in cuts:
            if 0 < cut < variable.extent:
                return cut
    return None
