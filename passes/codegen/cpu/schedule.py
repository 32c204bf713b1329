"""The loops of a kernel on a CPU: which variables run along vectors, down a register tile, or across threads."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, extents, points
from korch.dialects.kernel import Kernel, Stage, Store
from korch.dialects.scalar import cost_of, load, loads, offset_of, transform
from korch.dialects.tensor import Tensor
from korch.passes.codegen.cpu.access import Group, indices_of, is_scattered, joined_runs
from korch.passes.codegen.cpu.edges import TESTS, interior

# IREE gives each thread as much local memory as its second-level cache holds, or this much where it cannot tell.
SCRATCH_BYTES = 128 * 1024 - 512
_WEIGHTS_FOR_EACH_LINE = 1 << 19  # In bytes. With more, a contraction cannot read them anew for each line of an image.
_ENOUGH_ROWS = 16  # To keep the threads busy.
_TRANSPOSED_BYTES = 1 << 19
_LANE_SUM_CYCLES = 6
_MAX_UNROLLED_EXTENT = 6
_MAX_UNROLLED_POINTS = 36


@dataclass(frozen=True)
class Nest:
    """A stage's variables by role, outermost first."""

    stage: Stage
    fixed: Group  # One value for each workgroup.
    middle: Group  # Plain loops.
    down: Group  # The rows of the register tile.
    across: Group  # Its vectors.
    unrolled: Group  # Small axes whose guards pick among formulas, as in a Winograd transform.
    reduced: tuple[Group, ...]
    reduces_lanes: bool  # Vectors run along the last of `reduced`, and `across` is empty.
    cycles: float  # The likely cost on one core, with operands in the cache.
    interior: range | None  # If `down` is a line of a padded image, the part of it whose windows meet no pad.


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    nests: tuple[Nest, ...]
    shared: tuple[Group, ...]  # For each nest of a kernel with several, the rows that workgroups divide up.
    scratch: tuple[Tensor, ...]

    @property
    def lead(self) -> Nest:
        """The nest that a configuration's tile is for."""
        return max(self.nests, key=lambda nest: (nest.stage.contraction is not None, nest.cycles))

    @property
    def cycles(self) -> float:
        return sum(nest.cycles for nest in self.nests)

    @property
    def rows(self) -> int:
        return points(self.nests[0].fixed) * points(self.shared[0])

    @property
    def goes_by_lines(self) -> bool:
        """Whether a block is a whole line of an image, so that its edges are known."""
        pairs = zip(self.nests, self.shared)
        return any(nest.interior is not None and (len(self.nests) == 1 or rows == nest.down) for nest, rows in pairs)

    @property
    def goes_by_channels(self) -> bool:
        """Whether a block is some channels of a whole image."""
        return bool(self.lead.across) and self.lead.across in self.shared and bool(self.lead.down)

    @property
    def scratch_row_bytes(self) -> int:
        return sum(tensor.nbytes // self.rows for tensor in self.scratch)


@lru_cache(maxsize=1 << 15)
def schedule(kernel: Kernel, width: int) -> Schedule:
    stages = kernel.stages
    if transposing := _with_transpose_apart(kernel):
        choices = _staged_choices(transposing, kernel, width)
        if choices and choices[-1].scratch_row_bytes * 2 * width <= SCRATCH_BYTES:
            return choices[-1]
    if len(stages) == 1:
        fixed = stages[0].contraction.batch if stages[0].contraction else ()
        nest = _nest(stages[0], fixed, None, width)
        return Schedule(stages, (replace(nest, fixed=(*nest.middle, *fixed), middle=()),), ((),), ())
    fitting = _staged_choices(stages, kernel, width)
    if not fitting:
        raise Unsupported("one row of its intermediate results does not fit in local memory")
    return min(reversed(fitting), key=lambda each: each.cycles / min(each.rows, _ENOUGH_ROWS))


def _with_transpose_apart(kernel: Kernel) -> tuple[Stage, ...] | None:
    """A large contraction that is stored rows-innermost goes through scratch, so that it writes whole cache lines."""
    *earlier, last = kernel.stages
    product, total = last.contraction, last.reduction
    if not product or not total or not product.m or last.axes[-1] is not product.m[-1]:
        return None
    rows = last.rows if earlier else (*product.batch, *product.m)
    if last.result.nbytes < _TRANSPOSED_BYTES or not rows or rows[-1] is not product.m[-1]:
        return None
    axes = (*product.batch, *product.m, *product.n)
    number = 1 + max(primitive.output.id for primitive in kernel.primitives)
    held = load(Tensor(number, extents(axes), total.dtype), axes)
    stores = [Store(each.target, transform(each.value, {total: held}.get)) for each in last.stores]
    return *earlier, Stage(axes, (Store(held, total),), rows), Stage(last.axes, tuple(stores), rows)


def _staged_choices(stages: tuple[Stage, ...], kernel: Kernel, width: int) -> list[Schedule]:
    """Workgroups divide up the rows, and run over as many of them at once as the tiles allow.

    The last row is often a contraction's columns, and then those before it make better tiles.
    """
    scratch = tuple(stage.result for stage in stages if stage.result not in kernel.outputs)
    choices = []
    for count in sorted({len(stages[0].rows), max(len(stages[0].rows) - 1, 0)}):
        if sum(tensor.nbytes for tensor in scratch) > SCRATCH_BYTES * points(stages[0].rows[:count]):
            continue
        split = next(at for at in range(count + 1) if all(_can_share(each, each.rows[at:count]) for each in stages))
        has_edges = count > split + 1 and any(_line_interior(each, each.rows[count - 1]) is not None for each in stages)
        for at in [count - 1] * has_edges + [split]:
            nests = tuple(_nest(stage, stage.rows[:at], stage.rows[at:count], width) for stage in stages)
            choices.append(Schedule(stages, nests, tuple(stage.rows[at:count] for stage in stages), scratch))
    return choices


def _can_share(stage: Stage, rows: Group) -> bool:
    """Whether the rows can be one side of the stage's register tile."""
    product = stage.contraction
    return product is None or set(rows) <= set(product.m) or rows == product.n


def _line_interior(stage: Stage, pixel: Expr) -> range | None:
    product = stage.contraction
    if product and sum(access.data.nbytes for access in loads(product.right)) > _WEIGHTS_FOR_EACH_LINE:
        return None
    return interior(stage, pixel)


def _nest(stage: Stage, fixed: Group, shared: Group | None, width: int) -> Nest:
    stage = _with_parities_split(stage)
    indices = indices_of(stage)
    reduced = tuple(joined_runs(_summing_order(stage), indices))
    free = tuple(axis for axis in stage.axes if axis.op == "var" and axis not in fixed)
    unrolled: Group = ()
    if product := stage.contraction:
        across = tuple(axis for axis in product.n if axis in free)
        choices = [(across, False)]
        if reduced and not shared and points(across) < width:  # Too few columns to fill a vector.
            choices.append(((), True))
    else:
        own = [axis for axis in free if axis not in (shared or ())]
        unrolled = _guarded(stage, own[:-1])
        groups = [*joined_runs([axis for axis in own if axis not in unrolled], indices), shared or ()]
        choices = [(group, False) for group in reversed(groups) if group] + [((), True)] * bool(reduced) + [((), False)]

    def cycles(choice: tuple[Group, bool]) -> float:
        return _cycles(stage, reduced[-1] if choice[1] else choice[0], choice[1], unrolled, width)

    across, reduces_lanes = min(choices, key=cycles)
    rest = tuple(axis for axis in free if axis not in (*across, *unrolled))
    if shared and shared != across:
        down = shared
    else:
        down = tuple(axis for axis in rest if not product or axis not in product.batch)
    can_be_a_line = across and down and (down != shared or len(down) == 1)
    inside = _line_interior(stage, down[-1]) if can_be_a_line and (fixed or len(down) > 1) else None
    if inside is None:
        total = cycles((across, reduces_lanes))
    else:
        total, down = _cycles(stage, across, False, unrolled, width, skips_pad=True), down[-1:]
    middle = tuple(axis for axis in rest if axis not in down)
    if product and across:  # A tile with few rows or columns is bound by its loads.
        total *= max(1, 0.5 + 2 / points(down) * (points(product.m) > points(down)), 1.2 * (points(across) <= width))
    return Nest(stage, fixed, middle, down, across, unrolled, reduced, reduces_lanes, total, inside)


def slides(stage: Stage, tap: Expr) -> bool:
    """Whether a reduced variable moves a window, so that neighbouring results read the same elements."""
    indices = [index for access in stage.loads for index in access.args]
    return any(tap in index.vars and not index.vars.isdisjoint(stage.axes) for index in indices)


def _summing_order(stage: Stage) -> Group:
    """A contraction has channels innermost. Unrolled taps would share loads, for which it has no registers."""
    if not stage.contraction or not slides(stage, stage.reduced[-1]):
        return stage.reduced
    return tuple(sorted(stage.reduced, key=lambda each: not slides(stage, each)))


def _with_parities_split(stage: Stage) -> Stage:
    """Split `x` in two where a guard tests `x % c`, so that the inner part can be unrolled."""
    for expr in stage.nodes if not stage.contraction else ():
        if expr.op == "within" and expr.args[0].op == "mod":
            whole, step = expr.args[0].args[0], expr.args[0].data
            if whole in stage.axes and whole not in stage.rows and whole.extent % step == 0:
                return _with_parities_split(stage.split({whole: step}))
    return stage


def _guarded(stage: Stage, axes: list[Expr]) -> Group:
    tested = {expr.args[0] for expr in stage.nodes if expr.op == "within"}
    small = tuple(axis for axis in axes if axis in tested and axis.extent <= _MAX_UNROLLED_EXTENT)
    return small if points(small) <= _MAX_UNROLLED_POINTS and not stage.reduction else ()


@lru_cache(maxsize=1 << 14)
def _cycles(
    stage: Stage, along: Group, reduces_lanes: bool, unrolled: Group, width: int, skips_pad: bool = False
) -> float:
    """A count of instructions, for a core that runs two vector operations and two loads in a cycle."""
    extent = points(along)
    vectors = math.ceil(extent / width)
    product = stage.contraction if not reduces_lanes else None
    multiply = stage.reduction.args[0] if stage.reduction and stage.reduction.args[0].op == "mulf" else None
    outputs, inner = points(stage.axes), points(stage.reduced)
    total = outputs * inner * vectors / extent / 2 if stage.reduction else 0.0
    total += outputs * _LANE_SUM_CYCLES * reduces_lanes
    targets = [store.target for store in stage.stores]
    for expr in (*stage.nodes, *targets):
        is_vector, is_inner = not expr.vars.isdisjoint(along), not expr.vars.isdisjoint(stage.reduced)
        cost = 0.0 if expr is multiply else cost_of(expr) / 2
        if expr.op == "load":
            # A tile shares the loads of a window, and those of a contraction hide behind its multiplies.
            cost = 0.5 if not is_inner or reduces_lanes else 0.0 if product else 0.2
            if is_scattered(offset_of(expr), along, width):
                cost = width * (2 if expr in targets else 1)
        elif expr.op in ("min", "max", "within") or (expr.op in ("floordiv", "mod") and is_inner and not is_vector):
            cost = 1.5 * (is_inner or not is_vector)
        if skips_pad and is_inner and _is_edge_test(expr, stage):
            continue
        if not cost or (expr.op == "select" and expr.args[0].vars.intersection(unrolled)):
            continue
        # An op runs for each step of the innermost loop whose variables it uses.
        last = max((depth + 1 for depth, each in enumerate(stage.reduced) if each in expr.vars), default=0)
        runs = outputs * points(stage.reduced[:last]) / points(each for each in unrolled if each not in expr.vars)
        if product and is_inner:  # A tile shares each operand.
            runs *= vectors / extent / (min(6, points(product.m)) if is_vector else min(2, vectors))
        elif is_vector:
            runs *= vectors / extent / (2 if is_inner and expr.op == "select" and not reduces_lanes else 1)
        elif not reduces_lanes:
            runs /= extent
        total += cost * runs
    return total


def _is_edge_test(expr: Expr, stage: Stage) -> bool:
    if expr.op in ("select", "andi"):
        return _is_edge_test(expr.args[0], stage)
    return expr.op in TESTS and not expr.vars.isdisjoint(stage.axes)  # A concat's test has only a channel in it.
