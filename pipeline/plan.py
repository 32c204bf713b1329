"""The plan: what was chosen and why, as JSON data. A module can be built again from it with no device."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from iree.compiler import ir

from korch.dialects.errors import KorchError, Unsupported
from korch.dialects.graph import tensor_blocks
from korch.dialects.kernel import Kernel
from korch.dialects.ops import LEFT_TO_IREE
from korch.passes.candidates.growth import Candidate
from korch.passes.codegen.generator import Config, Generator
from korch.passes.codegen.workload import workload
from korch.passes.lower import symbol_for
from korch.passes.selection.oracle import Oracle, Outcome, Trial
from korch.passes.selection.regions import Choice
from korch.passes.selection.select import Decision
from korch.passes.target import Target
from korch.pipeline.devices import Device, find_device
from korch.pipeline.rationale import fates, rationales

FORMAT = 1
Plan = dict[str, Any]

_DEVICE_FIELDS: dict[str, Any] = {field.name: field.type for field in fields(Target)}
_KERNEL_FIELDS: dict[str, Any] = {
    "key": str,
    "generator": str,
    "config": dict,
    "primitives": list,
    "outputs": list,
    "latency_us": int | float,
}
_MAX_LATENCY_US = 1e12


@lru_cache(maxsize=1 << 14)
def op_name(location: str) -> str:
    """The user's name for an op, or else its place in their file."""
    found = re.match(r'(?:callsite\()*"((?:[^"\\]|\\.)*)"((?::\d+)*)', location)
    if found is None:
        return location
    # MLIR escapes a backslash with another, and any other odd byte as two hexadecimal digits.
    escapes = re.compile(rb"\\(\\|[0-9A-F]{2})")
    name = escapes.sub(lambda each: b"\\" if each[1] == b"\\" else bytes.fromhex(each[1].decode()), found[1].encode())
    return name.decode(errors="replace") + found[2]


def left_to_iree(module: ir.Operation) -> list[dict[str, str]]:
    """The ops that fission did not split."""
    return [
        {
            "op": op.operation.name,
            "location": op_name(str(op.location)[4:-1]),
            "reason": op.attributes[LEFT_TO_IREE].value,
        }
        for block in tensor_blocks(module)
        for op in block.operations
        if LEFT_TO_IREE in op.attributes
    ]


def _identity(candidate: Candidate) -> tuple[str, list[int], list[int]]:
    outputs = [each.id for each in candidate.primitives if each.output in candidate.placement.outputs]
    return candidate.placement.kernel.key, [each.id for each in candidate.primitives], outputs


def _kernel_entry(choice: Choice) -> dict[str, Any]:
    kernel = choice.candidate.placement.kernel
    key, primitives, outputs = _identity(choice.candidate)
    return {
        "name": symbol_for(kernel, choice.implementation),
        "key": key,
        "form": kernel.form,
        "generator": choice.implementation.generator,
        "config": choice.implementation.config,
        "latency_us": choice.latency_us,  # Unrounded, so that a rebuild makes the same close calls.
        "primitives": primitives,
        "outputs": outputs,
        "shapes": [list(tensor.shape) for tensor in kernel.outputs],
        "rewrites": sorted({each.rule for each in choice.candidate.primitives if each.rule}),
        "ops": list(dict.fromkeys(map(op_name, choice.origins))),
        **asdict(workload(kernel)),
        **({"members": list(map(_kernel_entry, choice.members))} if choice.members else {}),
    }


def make_plan(decisions: Sequence[Decision], target: Target, primitives: int, left: list[dict[str, str]]) -> Plan:
    ledgers = list(dict.fromkeys(each for decision in decisions for each in (decision.ledger, decision.group_ledger)))
    choices = [choice for decision in decisions for choice in decision.plan]
    dropped = Counter(
        reason
        for ledger in ledgers
        for kernel in {*ledger.outcomes, *ledger.refusals}
        for reason in ledger.reasons(kernel)
    )
    return {
        "format": FORMAT,
        "target": f"{target.backend}:{target.arch}",
        "device": asdict(target),
        "primitives": primitives,
        "candidates": sum(len(decision.candidates) for decision in decisions),
        "trials": sum(len(outcomes) for ledger in ledgers for outcomes in ledger.outcomes.values()),
        "solver": "+".join(sorted({decision.selection.solver for decision in decisions})),
        "predicted_us": sum(decision.selection.latency_us - decision.saved_us for decision in decisions),
        "bound_us": sum(max(decision.selection.bound_us - decision.saved_us, 0) for decision in decisions),
        "kernels": [_kernel_entry(choice) | why for choice, why in zip(choices, rationales(decisions, op_name))],
        "fates": fates(decisions),
        "dropped": dict(sorted(dropped.items(), key=lambda item: (-item[1], item[0]))),
        "left_to_iree": left,
    }


def read_plan(path: str | Path) -> Plan:
    try:
        plan = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise KorchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise KorchError(f"{path} is not a plan: {error}") from error
    _validate(plan, path)
    if not isinstance(plan.get("further_shapes", []), list):
        raise KorchError(f"{path} is a damaged plan: it has no valid 'further_shapes'")
    for each in plans_of(plan)[1:]:
        _validate(each, path)
    return plan


def plans_of(plan: Plan) -> list[Plan]:
    """One plan for each shape of a module."""
    return [plan, *plan.get("further_shapes", ())]


def _validate(plan: Any, path: str | Path) -> None:
    if not isinstance(plan, dict) or not isinstance(plan.get("kernels"), list) or "format" not in plan:
        raise KorchError(f"{path} is not a plan: it lacks a format or a list of kernels")
    if plan["format"] != FORMAT:
        raise KorchError(f"{path} has format {plan['format']}, and this korch reads {FORMAT}")

    def require(where: str, part: Any, kinds: dict[str, Any]) -> None:
        for name, kind in kinds.items():
            is_valid = isinstance(part, dict) and isinstance(part.get(name), kind)
            if not is_valid or (name == "latency_us" and not 0 <= part[name] < _MAX_LATENCY_US):
                raise KorchError(f"{path} is a damaged plan: {where} has no valid '{name}'")

    require("it", plan, {"device": dict, **{name: str for name in ("rewrites", "shipped") if name in plan}})
    require("its device", plan["device"], _DEVICE_FIELDS)
    for number, kernel in enumerate(plan["kernels"]):
        require(f"kernel {number}", kernel, _KERNEL_FIELDS)
        require(f"kernel {number}", {"members": [], **kernel}, {"members": list})
        for member in kernel.get("members", ()):
            require(f"a member of kernel {number}", member, _KERNEL_FIELDS)


def device_for(plan: Plan, name: str | None, precision: str, threads: int | None) -> Device:
    """The device that a plan was made for. Code for a CPU is still compiled for this machine's instructions."""
    target = Target(**{field: plan["device"][field] for field in _DEVICE_FIELDS})
    target.validate()
    own_name = target.backend if target.backend == "cpu" else f"{target.backend}:{target.arch}"
    for option, asked, allowed in (
        ("target", name, (own_name, target.backend, None)),
        ("precision", precision, (target.precision, "exact")),
        ("threads", threads, (target.processors, None)),
    ):
        if asked not in allowed:
            raise KorchError(f"the plan was made with --{option} {allowed[0]}, not {asked}: leave the option out")
    return replace(find_device(own_name, target.precision), target=target)


class PlanOracle(Oracle):
    """Admits only the kernels of a plan, with the implementations that it gives them."""

    def __init__(self, plan: Plan) -> None:
        kernels = [each for kernel in plan["kernels"] for each in (kernel, *kernel.get("members", ()))]
        self._chosen = {str((each["key"], each["primitives"], each["outputs"])) for each in kernels}
        self._entries = {(each["key"], each["generator"]): each for each in kernels}
        self._found: set[str] = set()

    def admits(self, candidate: Candidate) -> bool:
        identity = str(_identity(candidate))
        self._found.update(self._chosen & {identity})
        return identity in self._chosen

    @contextmanager
    def requiring_a_fit(self) -> Iterator[None]:
        """Around selection. If the model lacks kernels of the plan, that is the error, whatever else went wrong."""
        try:
            yield
        except KorchError as error:
            if self._found == self._chosen:
                raise KorchError(f"the plan cannot be built: {error}") from error
        if missing := self._chosen - self._found:
            raise KorchError(
                "the plan was made for another model, for other shapes or by another version of korch: "
                f"{len(missing)} of its {len(self._chosen)} kernels are not in this model"
            )

    def _entry(self, kernel: Kernel, generator: str) -> dict[str, Any]:
        if (kernel.key, generator) not in self._entries:
            raise Unsupported("the plan has another generator")
        return self._entries[kernel.key, generator]

    def estimate_us(self, kernel: Kernel, generator: Generator) -> float:
        return float(self._entry(kernel, generator.name)["latency_us"])

    def measure(self, trials: Sequence[Trial], *, optional: bool) -> list[Outcome | None]:
        return [Outcome(self._entry(each.kernel, each.implementation.generator)["latency_us"]) for each in trials]

    def seeds(self, kernel: Kernel, generator: Generator) -> list[Config]:
        config, space = self._entry(kernel, generator.name)["config"], generator.space(kernel)
        lowest = {name: min(1, value, *space.get(name, ())) for name, value in generator.seeds(kernel)[0].items()}
        is_well_formed = config.keys() == lowest.keys() and all(
            isinstance(value, int) and value >= lowest[name] for name, value in config.items()
        )
        if not (is_well_formed and generator.is_valid(kernel, config)):
            raise KorchError(f"kernel {kernel.key} cannot run with {json.dumps(config)}")
        return [config]
