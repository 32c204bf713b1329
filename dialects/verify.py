"""Verifiers for the ops of the `korch` dialect, which MLIR itself takes for unregistered ones."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from iree.compiler import ir

from korch.dialects.ops import CANDIDATE, EITHER, KERNEL, PRIMITIVE_ID

FORMS = ("map", "reduce", "contract", "chain")
KERNEL_FORMS = (*FORMS, "group")
_SUPPORT_OPS = ("arith.constant", "tensor.empty", "linalg.fill")


class _Invalid(Exception):
    """Its message follows the op's name."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise _Invalid(message)


def _attribute(op: ir.Operation, name: str, kind: type, what: str) -> ir.Attribute:
    _require(name in op.attributes and isinstance(op.attributes[name], kind), f"needs '{name}', {what}")
    return op.attributes[name]


def _list(op: ir.Operation, name: str, kind: type, what: str) -> list:
    array = _attribute(op, name, ir.ArrayAttr, f"an array of {what}")
    _require(all(isinstance(each, kind) for each in array), f"needs '{name}', an array of {what}")
    return [each.value for each in array]


def _check_form(op: ir.Operation, forms: Sequence[str]) -> None:
    form = _attribute(op, "form", ir.StringAttr, "a string").value
    _require(form in forms, f"has form '{form}', which is none of {', '.join(forms)}")


def _is_primitive(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and PRIMITIVE_ID in value.owner.attributes


def _either(op: ir.Operation, ids: Container[int]) -> None:
    _require(len(op.operands) > 1 and len(op.results) == 1, "needs two or more operands and one result")
    _require(all(each.type == op.result.type for each in op.operands), "needs operands of its result's type")
    rules = _list(op, "rules", ir.StringAttr, "strings")
    _require(len(rules) == len(op.operands) - 1, "needs one of 'rules' for each operand after the first")
    for place, operand in enumerate(op.operands):
        _require(
            _is_primitive(operand) and operand.owner.operation.block == op.block,
            f"operand #{place} is no primitive of its block",
        )
        _require(len(list(operand.uses)) == 1, f"operand #{place} has another use")


def _candidate(op: ir.Operation, ids: Container[int]) -> None:
    _require(not op.operands and not op.results and not op.regions, "takes no operand, result or region")
    primitives, outputs = (_list(op, name, ir.IntegerAttr, "integers") for name in ("primitives", "outputs"))
    _require(primitives and len(set(primitives)) == len(primitives), "needs one or more 'primitives', each once")
    for number in primitives:
        _require(number in ids, f"names primitive {number}, which its block does not have")
    _require(set(outputs) <= set(primitives), "has 'outputs' that are not among its 'primitives'")
    _require(primitives[-1] in outputs, "needs its last primitive among its 'outputs'")
    _check_form(op, FORMS)
    _attribute(op, "key", ir.StringAttr, "a string")


def _kernel(op: ir.Operation, ids: Container[int]) -> None:
    _require(not op.operands and op.results, "needs one or more results and no operand")
    _check_form(op, KERNEL_FORMS)
    generator = _attribute(op, "generator", ir.StringAttr, "a string").value
    is_group = op.attributes["form"].value == "group"
    _require(is_group == (generator == "group"), "needs 'group' as both its form and its generator, or as neither")
    config = _attribute(op, "config", ir.DictAttr, "a dictionary of integers")
    _require(all(isinstance(each.attr, ir.IntegerAttr) for each in config), "needs 'config', a dictionary of integers")
    _require(_attribute(op, "latency_us", ir.FloatAttr, "a float").value >= 0, "has a negative 'latency_us'")
    _require(len(op.regions) == 1 and len(op.regions[0].blocks) == 1, "needs one region of one block")
    body = [each.operation for each in op.regions[0].blocks[0].operations]
    _require(body and body[-1].name == "flow.return", "must end in 'flow.return'")
    returned = list(body[-1].operands)
    _require([each.type for each in returned] == list(op.results.types), "must return values of its results' types")
    _require(
        all(_is_primitive(each) and each.owner.operation in body for each in returned),
        "must return primitives of its own",
    )
    for inner in body[:-1]:
        _require(
            PRIMITIVE_ID in inner.attributes or inner.name in _SUPPORT_OPS,
            f"holds '{inner.name}', which is no primitive",
        )


_VERIFIERS: Mapping[str, Callable[[ir.Operation, Container[int]], None]] = {
    EITHER: _either,
    CANDIDATE: _candidate,
    KERNEL: _kernel,
}


def _note_primitive(op: ir.Operation, ids: set[int]) -> None:
    _require(
        op.name == "linalg.generic" and len(op.results) == 1,
        f"has a '{PRIMITIVE_ID}', but is no 'linalg.generic' with one result",
    )
    number = _attribute(op, PRIMITIVE_ID, ir.IntegerAttr, "an integer").value
    _require(number not in ids, f"repeats '{PRIMITIVE_ID}' {number} of its block")
    ids.add(number)


def faults(parent: ir.Operation) -> Iterator[tuple[ir.Location, str]]:
    """Where each invalid op under `parent` is, and what is wrong with it."""
    for block in (block for region in parent.regions for block in region.blocks):
        ids: set[int] = set()
        # Primitives come first, because a candidate may stand ahead of those that it names.
        for op in sorted((each.operation for each in block.operations), key=lambda op: op.name == CANDIDATE):
            try:
                if PRIMITIVE_ID in op.attributes:
                    _note_primitive(op, ids)
                elif op.name.startswith("korch."):
                    _require(op.name in _VERIFIERS, "is not in the korch dialect")
                    _VERIFIERS[op.name](op, ids)
            except _Invalid as fault:
                yield op.location, f"'{op.name}' op {fault}"
            if not op.name.startswith("linalg."):
                yield from faults(op)
