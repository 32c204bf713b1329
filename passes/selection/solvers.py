"""A binary linear program, and the two solvers that take one. Each is imported only when it is used."""

from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.util import find_spec


@dataclass
class BinaryProgram:
    """Minimize the summed cost of the variables set to 1, subject to `sum(coefficient * variable) >= least`."""

    costs: dict[int, float]
    rows: list[tuple[dict[int, int], int]] = field(default_factory=list)  # (coefficients by variable, least)


@dataclass(frozen=True)
class Solution:
    ones: list[int] | None  # None when the time ran out before any was found, or there is none.
    bound: float  # No solution costs less.
    proven: bool  # The search ended: `ones` is optimal, or there is no solution.


class NoLicence(Exception):
    """Gurobi has no licence, or an expired one."""


class LicenceTooSmall(Exception):
    """The program has more variables or rows than Gurobi's licence takes."""


def solve_with_gurobi(program: BinaryProgram, start: Collection[int], time_limit_s: float) -> Solution:
    if not find_spec("gurobipy"):
        raise NoLicence("gurobipy is not installed")
    import gurobipy
    from gurobipy import GRB

    parameters = {"OutputFlag": 0, "TimeLimit": time_limit_s, "MIPGap": 0}
    try:
        with gurobipy.Env(params=parameters) as environment, gurobipy.Model(env=environment) as model:
            variables = {key: model.addVar(obj=cost, vtype=GRB.BINARY) for key, cost in program.costs.items()}
            for coefficients, least in program.rows:
                total = gurobipy.LinExpr(list(coefficients.values()), [variables[key] for key in coefficients])
                model.addLConstr(total, GRB.GREATER_EQUAL, least)
            if start:
                for key, variable in variables.items():
                    variable.Start = key in start
            model.optimize()

            if model.Status == GRB.INTERRUPTED:  # Gurobi catches Ctrl-C itself.
                raise KeyboardInterrupt
            if model.Status in (GRB.INFEASIBLE, GRB.INF_OR_UNBD):
                return Solution(None, float("inf"), proven=True)
            ones = [key for key, variable in variables.items() if variable.X > 0.5] if model.SolCount else None
            return Solution(ones, model.ObjBound, proven=model.Status == GRB.OPTIMAL)
    except gurobipy.GurobiError as error:
        if error.errno == GRB.Error.SIZE_LIMIT_EXCEEDED:
            raise LicenceTooSmall from error
        raise NoLicence(str(error)) from error  # Licence servers and the cloud each have codes of their own.


def solve_with_ortools(program: BinaryProgram, start: Collection[int], time_limit_s: float) -> Solution:
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    variables = {key: model.new_bool_var("") for key in program.costs}
    for coefficients, least in program.rows:
        total = cp_model.LinearExpr.weighted_sum([variables[key] for key in coefficients], list(coefficients.values()))
        model.add(total >= least)
    model.minimize(cp_model.LinearExpr.weighted_sum(list(variables.values()), list(program.costs.values())))
    if start:
        for key, variable in variables.items():
            model.add_hint(variable, key in start)

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = time_limit_s
    solver.parameters.num_workers = 1  # So that runs repeat.
    solver.parameters.linearization_level = 2  # The relaxation is tight, and clauses alone prove little.
    solver.parameters.catch_sigint_signal = False  # It would swallow Ctrl-C, and unset Python's handler.
    status = solver.solve(model)

    if status == cp_model.INFEASIBLE:
        return Solution(None, float("inf"), proven=True)
    found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    ones = [key for key, variable in variables.items() if solver.value(variable)] if found else None
    return Solution(ones, solver.best_objective_bound, proven=status == cp_model.OPTIMAL)
