import functools
import math
import subprocess
import sys

import gurobipy
import pytest
from selection_graphs import brute_force_us, deep_problem, small_problem

from korch.dialects.errors import KorchError
from korch.passes.selection import blp
from korch.passes.selection.blp import select
from korch.passes.selection.problem import Infeasible, Option, is_valid, plan_latency_us
from korch.passes.selection.solvers import Solution
from korch.passes.selection.sweep import sweep

METHODS = {
    "sweep": lambda options, results: sweep(options, results, width=1000),
    "gurobi": lambda options, results: select(options, results, solver="gurobi").chosen,
    "ortools": lambda options, results: select(options, results, solver="ortools").chosen,
}
CHAIN = [Option((), (0,), 2), Option((0,), (1,), 2), Option((), (1,), 3)]


@functools.cache
def gurobi_refusal():
    try:
        select(CHAIN, [1], solver="gurobi")
    except KorchError as error:
        return str(error)


def need_gurobi():
    if gurobi_refusal():
        pytest.skip(gurobi_refusal())


@pytest.fixture(params=METHODS)
def solve(request, monkeypatch):
    if request.param == "gurobi":
        need_gurobi()
    # A start from the sweep would hide a solver that finds nothing.
    monkeypatch.setattr(blp, "_first_plan", lambda *_: None)
    return METHODS[request.param]


@functools.cache
def solved_problems():
    problems = [small_problem(seed) for seed in range(250)]
    return [(options, results, brute_force_us(options, results)) for options, results in problems]


def test_matches_brute_force(solve):
    assert 20 < sum(best_us is None for *_, best_us in solved_problems()) < 125
    for options, results, best_us in solved_problems():
        if best_us is None:
            with pytest.raises(Infeasible):
                solve(options, results)
        else:
            plan = solve(options, results)
            assert is_valid(options, plan, results)
            assert plan_latency_us(options, plan) == pytest.approx(best_us)


def test_narrowest_beam_finds_a_plan_whenever_there_is_one():
    for options, results, best_us in solved_problems():
        if best_us is not None:
            assert is_valid(options, sweep(options, results, width=1), results)


def test_recomputes_unless_exclusive(solve):
    def fork(exclusive):
        stored = [Option((), (0,), 5, exclusive), Option((0,), (1,), 1), Option((0,), (2,), 1)]
        return [*stored, Option((), (1,), 3, exclusive), Option((), (2,), 3, exclusive)]

    assert solve(fork(()), [1, 2]) == [3, 4]
    assert solve(fork((7,)), [1, 2]) == [0, 1, 2]


def test_infinite_latency_is_never_chosen(solve):
    with pytest.raises(Infeasible, match="tensor 0"):
        solve([Option((), (0,), math.inf)], [0])


def test_no_results_need_no_kernels(solve):
    assert solve(CHAIN, []) == []


def test_beam_is_not_lured_by_a_branch_that_puts_work_off():
    shared = [Option((), (0,), 100), Option((), (1,), 1), Option((), (2,), 50), Option((0,), (3,), 1)]
    last = [Option((2, 3), (4,), 1), Option((0, 1, 3), (4,), 5)]
    assert set(sweep(shared + last, [4], width=1)) == {0, 1, 3, 5}


def test_inputs_must_rank_below_outputs():
    with pytest.raises(ValueError, match="rank"):
        sweep([Option((1,), (0, 2), 1), Option((0,), (1,), 1)], [2])


def test_default_beam_is_near_the_optimum():
    for seed in range(3):
        options, results = deep_problem(seed, primitives=40, options_each=3)
        best = select(options, results, time_limit_s=60)
        plan = sweep(options, results)
        assert is_valid(options, plan, results)
        assert best.bound_us == best.latency_us <= plan_latency_us(options, plan) <= 1.03 * best.latency_us


def test_windows_improve_a_plan_when_the_whole_does_not_solve(monkeypatch):
    options, results = deep_problem(0, primitives=40, options_each=3)
    best = select(options, results, time_limit_s=60)
    singles = [index for index in range(len(options)) if index % 7 == 1]
    start = [*singles, len(options) - 7]
    solve = blp.solve_with_ortools

    def windows_only(program, *rest):
        return solve(program, *rest) if len(program.costs) < 150 else Solution(None, 1.0, proven=False)

    monkeypatch.setattr(blp, "solve_with_ortools", windows_only)
    monkeypatch.setattr(blp, "WINDOW_OPTIONS", 80)
    found = select(options, results, solver="ortools", start=start, time_limit_s=60)
    assert is_valid(options, found.chosen, results)
    assert found.latency_us < 1.05 * best.latency_us < plan_latency_us(options, start)
    assert found.bound_us < found.latency_us


@pytest.mark.parametrize("solver", ["auto", "ortools"])
def test_no_time_still_gives_a_valid_plan(solver):
    options, results = deep_problem(1, primitives=30)
    found = select(options, results, solver=solver, time_limit_s=0)
    assert is_valid(options, found.chosen, results)
    assert 0 <= found.bound_us <= found.latency_us


def test_bad_arguments():
    with pytest.raises(ValueError, match="start"):
        select(CHAIN, [1], start=[1])
    with pytest.raises(KorchError, match="unknown solver 'cplex'"):
        select(CHAIN, [1], solver="cplex")


def test_expired_licence(monkeypatch):
    def expired(**_):
        raise gurobipy.GurobiError(gurobipy.GRB.Error.NO_LICENSE, "License expired 2020-01-01")

    monkeypatch.setattr(gurobipy, "Env", expired)
    assert select(CHAIN, [1]) == blp.Selection([2], 3, 3, "ortools")
    with pytest.raises(KorchError, match="License expired"):
        select(CHAIN, [1], solver="gurobi")


def test_unreadable_licence_file_falls_back_quietly(tmp_path, monkeypatch):
    (tmp_path / "gurobi.lic").write_text("not a licence\n")
    monkeypatch.setenv("GRB_LICENSE_FILE", str(tmp_path / "gurobi.lic"))
    script = "from korch.passes.selection.blp import *; print(select([Option((), (0,), 1)], [0]).solver)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("ortools\n", "")


def test_program_beyond_the_free_licence_is_solved(capfd):
    options = [Option((), (tensor,), 1) for tensor in range(2100)]
    found = select(options, range(2100), time_limit_s=60)
    assert found.latency_us == found.bound_us == 2100
    assert capfd.readouterr() == ("", "")
