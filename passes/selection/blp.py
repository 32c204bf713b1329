"""The final selection: a binary linear program with one variable per option, minimizing the summed latency."""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from korch.dialects.errors import KorchError
from korch.passes.selection.problem import (
    Infeasible,
    Option,
    is_valid,
    launch_order,
    plan_latency_us,
    usable_options,
    without_spare_kernels,
)
from korch.passes.selection.solvers import (
    BinaryProgram,
    LicenceTooSmall,
    NoLicence,
    Solution,
    solve_with_gurobi,
    solve_with_ortools,
)
from korch.passes.selection.sweep import sweep

SOLVERS = ("auto", "gurobi", "ortools")
WINDOW_OPTIONS = 600  # Solves in a moment, and fits the licence that comes with gurobipy.


@dataclass(frozen=True)
class Selection:
    chosen: list[int]  # Indices of the options, in launch order.
    latency_us: float
    bound_us: float  # No plan is faster. Equal to `latency_us` when this one is proven optimal.
    solver: str  # What ran: "gurobi", "ortools", or "gurobi+ortools" when the licence took only the windows.


def select(
    options: Sequence[Option],
    results: Iterable[int],
    *,
    solver: str = "auto",
    start: Iterable[int] | None = None,
    time_limit_s: float = 10.0,
) -> Selection:
    """The cheapest plan found in the time, and never one worse than `start` (by default, the sweep's).

    The whole program gets half of the time. If that does not prove a plan optimal, the rest goes to windows.
    """
    deadline = time.monotonic() + time_limit_s
    backend = _Backend(solver)
    results = sorted(set(results))
    usable = usable_options(options, results)
    plan = _first_plan(options, results, start)

    whole = backend.solve(_program(options, results, usable, fixed=[]), plan or [], time_limit_s / 2)
    plan = _cheaper(options, results, plan, whole.ones)
    if plan is None:
        raise Infeasible("found no set of kernels that computes each reduction only once")
    if not whole.proven:
        plan = _improve_in_windows(options, results, usable, plan, backend, deadline)
    latency_us = plan_latency_us(options, plan)
    bound_us = latency_us if whole.proven else min(max(whole.bound, 0.0), latency_us)
    return Selection(plan, latency_us, bound_us, "+".join(sorted(backend.used)))


def _program(options: Sequence[Option], results: list[int], free: list[int], fixed: list[int]) -> BinaryProgram:
    """Which of the `free` options to add to the `fixed` ones, which are chosen already."""
    given = {tensor for index in fixed for tensor in options[index].outputs}
    taken = {exclusive for index in fixed for exclusive in options[index].exclusive}
    required = {tensor for index in fixed for tensor in options[index].inputs}.union(results)
    free = [index for index in free if taken.isdisjoint(options[index].exclusive)]

    writers: dict[int, list[int]] = defaultdict(list)
    readers: dict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    claimants: dict[int, list[int]] = defaultdict(list)
    for index in free:
        option = options[index]
        for tensor in option.outputs:
            writers[tensor].append(index)
        for tensor in set(option.inputs) - given:
            readers[tensor, option.outputs].append(index)
        for exclusive in option.exclusive:
            claimants[exclusive].append(index)

    program = BinaryProgram({index: options[index].latency_us for index in free})
    for tensor in sorted(required - given):  # sum(writers) >= 1
        program.rows.append((dict.fromkeys(writers[tensor], 1), 1))
    # The paper has sum(writers) >= reader, for each reader. But no cheapest plan holds two options with the same
    # outputs, so those share one row, sum(writers) >= sum(readers), which makes the relaxation far tighter.
    for (tensor, _), rivals in readers.items():
        program.rows.append((dict.fromkeys(writers[tensor], 1) | dict.fromkeys(rivals, -1), 0))
    for rivals in claimants.values():  # sum(claimants) <= 1
        if len(rivals) > 1:
            program.rows.append((dict.fromkeys(rivals, -1), -1))
    for crossing in _crossings(options, results, free, fixed):  # sum(crossing) >= 1
        program.rows.append((dict.fromkeys(crossing, 1), 1))
    return program


def _crossings(options: Sequence[Option], results: list[int], free: list[int], fixed: list[int]) -> list[list[int]]:
    """Sets of free options of which any plan holds one.

    Give each tensor the earliest time at which it could be ready. For each time up to the last result's, some
    kernel reads only tensors ready before it and writes one that is not. Without these rows the relaxation
    halves its demand at each fork of the graph, and its bound is next to nothing.
    """
    ready_us: dict[int, float] = {}
    starts_us = {}
    for index in launch_order(options, free + fixed):
        option = options[index]
        start_us = max((ready_us.get(tensor, math.inf) for tensor in option.inputs), default=0.0)
        starts_us[index] = start_us
        for tensor in option.outputs:
            ready_us[tensor] = min(ready_us.get(tensor, math.inf), start_us + option.latency_us)

    end_us = max((ready_us[tensor] for tensor in results), default=0.0)
    times_us = sorted({time_us for time_us in ready_us.values() if 0 < time_us <= end_us})
    crossings: list[list[int]] = [[] for _ in times_us]
    for index, start_us in starts_us.items():
        finish_us = max(ready_us[tensor] for tensor in options[index].outputs)
        for crossing in crossings[bisect_right(times_us, start_us) : bisect_right(times_us, finish_us)]:
            crossing.append(index)
    chosen = set(fixed)
    return [crossing for crossing in crossings if chosen.isdisjoint(crossing)]


@dataclass
class _Backend:
    """Hands each program to Gurobi if it is wanted and its licence allows, and otherwise to OR-Tools."""

    wanted: str
    used: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.wanted not in SOLVERS:
            raise KorchError(f"unknown solver '{self.wanted}': choose from {', '.join(SOLVERS)}")

    def solve(self, program: BinaryProgram, start: Iterable[int], time_limit_s: float) -> Solution:
        time_limit_s = max(time_limit_s, 0.0)
        if self.wanted != "ortools":
            try:
                solution = solve_with_gurobi(program, set(start), time_limit_s)
                self.used.add("gurobi")
                return solution
            except LicenceTooSmall:
                pass
            except NoLicence as error:
                if self.wanted == "gurobi":
                    raise KorchError(f"Gurobi cannot run: {error}\nUse --solver ortools.") from error
                self.wanted = "ortools"
        self.used.add("ortools")
        return solve_with_ortools(program, set(start), time_limit_s)


def _first_plan(options: Sequence[Option], results: list[int], start: Iterable[int] | None) -> list[int] | None:
    if start is not None:
        plan = launch_order(options, start)
        if not is_valid(options, plan, results):
            raise ValueError("the start is not a valid plan")
        return without_spare_kernels(options, plan, results)
    with suppress(Infeasible):  # The solver may find what the beam missed.
        return sweep(options, results)
    return None


def _cheaper(options: Sequence[Option], results: list[int], *plans: list[int] | None) -> list[int] | None:
    trimmed = [without_spare_kernels(options, plan, results) for plan in plans if plan is not None]
    return min(trimmed, key=lambda plan: plan_latency_us(options, plan), default=None)


def _improve_in_windows(
    options: Sequence[Option],
    results: list[int],
    usable: list[int],
    plan: list[int],
    backend: _Backend,
    deadline: float,
) -> list[int]:
    """Choose again within each of a row of half-overlapping windows, keeping the plan's kernels outside it."""
    firsts = range(0, max(len(usable) - WINDOW_OPTIONS // 2, 1), WINDOW_OPTIONS // 2)
    for done, first in enumerate(firsts):
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            break
        window = usable[first : first + WINDOW_OPTIONS]
        ranks = range(min(options[window[0]].outputs), min(options[window[-1]].outputs) + 1)
        inside = [index for index in plan if min(options[index].outputs) in ranks]
        fixed = [index for index in plan if min(options[index].outputs) not in ranks]
        program = _program(options, results, sorted({*window, *inside}), fixed)
        # Most windows end early, so one may take a few times its share.
        solution = backend.solve(program, inside, min(left_s, 3 * left_s / (len(firsts) - done)))
        if solution.ones is not None:
            plan = _cheaper(options, results, plan, fixed + solution.ones) or plan
    return plan
