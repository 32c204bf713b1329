"""The loops of a kernel on a CPU: which variables run along vectors, down a register tile, or across threads."""

import math
from dataclasses import dataclass
from functools import lru_cache

from korch.dialects.errors import Unsupported
from korch.dialects.expr import Expr, points, var
from korch.dialects.kernel import Kernel, Stage, Store
from korch.dialects.scalar import cost_of, offset_of, substitute
from korch.dialects.tensor import INDEX, Tensor
from korch.passes.codegen.cpu.access import Group, indices_of, is_scattered, joined_runs

SCRATCH_BYTES = 32 * 1024 - 512  # The stack that `iree-compile` allows by default.
_ENOUGH_ROWS = 16  # To keep the threads busy.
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


@dataclass(frozen=True)
class Schedule:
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
    def scratch_row_bytes(self) -> int:
        return sum(tensor.nbytes // self.rows for tensor in self.scratch)


@lru_cache(maxsize=1 << 15)
def schedule(kernel: Kernel, width: int) -> Schedule:
    if len(kernel.stages) == 1:
        (stage,) = kernel.stages
        fixed = stage.contraction.batch if stage.contraction else ()
        return Schedule((_nest(stage, fixed, None, width),), ((),), ())
    # The last row is often a contraction's columns, and then the rows before it make better tiles.
    choices = [_staged(kernel, count, width) for count in sorted({len(kernel.rows), max(len(kernel.rows) - 1, 0)})]
    fitting = [each for each in choices if each.scratch_row_bytes <= SCRATCH_BYTES]
    if not fitting:
        raise Unsupported("one row of its intermediate results does not fit on the stack")
    return min(fitting, key=lambda each: each.cycles / min(each.rows, _ENOUGH_ROWS))


def _staged(kernel: Kernel, count: int, width: int) -> Schedule:
    """Workgroups divide up the first `count` rows, and run over as many of them at once as the tiles allow."""
    stages = kernel.stages
    split = next(
        split for split in range(count + 1) if all(_can_share(each, each.rows[split:count]) for each in stages)
    )
    nests = tuple(_nest(stage, stage.rows[:split], stage.rows[split:count], width) for stage in stages)
    scratch = tuple(stage.result for stage in stages if stage.result not in kernel.outputs)
    return Schedule(nests, tuple(stage.rows[split:count] for stage in stages), scratch)


def _can_share(stage: Stage, rows: Group) -> bool:
    """Whether the rows can be one side of the stage's register tile."""
    product = stage.contraction
    return product is None or set(rows) <= set(product.m) or rows == product.n


def _nest(stage: Stage, fixed: Group, shared: Group | None, width: int) -> Nest:
    stage = _with_parities_split(stage)
    indices = indices_of(stage)
    reduced = tuple(joined_runs(stage.reduced, indices))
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
    middle = tuple(axis for axis in rest if axis not in down)
    total = cycles((across, reduces_lanes))
    if product and across:  # A tile with few rows or columns is bound by its loads.
        total *= max(1, 0.5 + 2 / points(down) * (points(product.m) > points(down)), 1.2 * (points(across) <= width))
    return Nest(stage, fixed, middle, down, across, unrolled, reduced, reduces_lanes, total)


def _with_parities_split(stage: Stage) -> Stage:
    """Split `x` in two where a guard tests `x % c`, so that the inner part can be unrolled."""
    for expr in stage.nodes if not stage.contraction else ():
        if expr.op == "within" and expr.args[0].op == "mod":
            whole, step = expr.args[0].args[0], expr.args[0].data
            if whole in stage.axes and whole not in stage.rows and whole.extent % step == 0:
                parts = var(f"{whole}o", whole.extent // step), var(f"{whole}i", step)
                values = {whole: parts[0] * step + parts[1]}
                axes = tuple(new for old in stage.axes for new in (parts if old is whole else (old,)))
                stores = [
                    Store(substitute(each.target, values), substitute(each.value, values)) for each in stage.stores
                ]
                return _with_parities_split(Stage(axes, tuple(stores), stage.rows))
    return stage


def _guarded(stage: Stage, axes: list[Expr]) -> Group:
    tested = {expr.args[0] for expr in stage.nodes if expr.op == "within"}
    small = tuple(axis for axis in axes if axis in tested and axis.extent <= _MAX_UNROLLED_EXTENT)
    return small if points(small) <= _MAX_UNROLLED_POINTS and not stage.reduction else ()


def _cycles(stage: Stage, along: Group, reduces_lanes: bool, unrolled: Group, width: int) -> float:
    """A count of instructions, for a core that runs two vector operations and two loads in a cycle."""
    extent = points(along)
    vectors = math.ceil(extent / width)
    product = stage.contraction if not reduces_lanes else None
    multiply = stage.reduction.args[0] if stage.reduction and stage.reduction.args[0].op == "mulf" else None
    outputs, inner = points(stage.axes), points(stage.reduced)
    total = outputs * inner * vectors / extent / 2 if stage.reduction else 0.0
    total += outputs * _LANE_SUM_CYCLES * reduces_lanes
    for expr in (*stage.nodes, *(store.target for store in stage.stores)):
        is_vector, is_inner = not expr.vars.isdisjoint(along), not expr.vars.isdisjoint(stage.reduced)
        cost = 0.0 if expr is multiply else cost_of(expr) / 2
        if expr.op == "load":
            # In a contraction, a plain load hides behind the multiplies.
            cost = width if is_scattered(offset_of(expr), along, width) else 0.5 * (not (product and is_inner))
        elif expr.op in ("min", "max", "within") or (expr.op in ("floordiv", "mod") and is_inner and not is_vector):
            cost = 1.5 * (is_inner or not is_vector)
        if not cost or (expr.op == "select" and expr.args[0].vars.intersection(unrolled)):
            continue
        # An op runs for each step of the innermost loop whose variables it uses.
        last = max((depth + 1 for depth, each in enumerate(stage.reduced) if each in expr.vars), default=0)
        runs = outputs * points(stage.reduced[:last]) / points(each for each in unrolled if each not in expr.vars)
        if product and is_inner:  # A tile shares each operand.
            runs *= vectors / extent / (min(6, points(product.m)) if is_vector else min(2, vectors))
        elif is_vector or (is_inner and not reduces_lanes and expr.dtype != INDEX):
            runs *= vectors / extent
        elif not reduces_lanes:
            runs /= extent
        total += cost * runs
    return total
