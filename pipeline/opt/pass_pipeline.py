"""Textual pass pipelines, in which korch's passes and MLIR's own stand side by side."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from korch.dialects.errors import KorchError
from korch.passes.base import Pass
from korch.passes.options import with_options
from korch.passes.set_target import SetTarget
from korch.pipeline.passes import PASSES
from korch.pipeline.whole_pass import Optimize

_KINDS: list[type[Pass]] = [SetTarget, *PASSES, Optimize]
KORCH_PASSES = {kind.name: kind for kind in _KINDS}


@dataclass(frozen=True)
class MlirPass(Pass):
    """One element of a pipeline that MLIR runs itself."""

    text: str

    def manager(self) -> PassManager:
        manager = PassManager("builtin.module")
        try:
            manager.add(self.text)
        except ValueError as error:
            raise KorchError(f"cannot add '{self.text}': {str(error).splitlines()[0]}") from error
        return manager

    def apply(self, module: ir.Operation) -> None:
        self.manager().run(module)


def name_of(step: Pass) -> str:
    return step.text.partition("{")[0] if isinstance(step, MlirPass) else step.name


def parse_pass(text: str) -> Pass:
    found = re.fullmatch(r"([\w-]+)\s*(?:\{(.*)\})?", text, re.DOTALL)
    if found and found[1] in KORCH_PASSES:
        return with_options(KORCH_PASSES[found[1]], found[2] or "")
    if nested := re.search(r"[(,]\s*(korch[\w-]*)", text):
        raise KorchError(f"{nested[1]} runs on the whole module, and cannot be nested in '{text.partition('(')[0]}'")
    step = MlirPass(text)
    with ir.Context():
        step.manager()
    return step


def parse_pipeline(text: str) -> list[Pass]:
    found = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    if not found:
        raise KorchError("a pass pipeline is wrapped in its anchor, as in 'builtin.module(korch-fission, cse)'")
    return [parse_pass(element) for element in _elements(found[1]) if element]


def _elements(text: str) -> Iterator[str]:
    """Split at the commas that are outside all brackets and quotes."""
    depth = start = 0
    for token in re.finditer(r""""[^"]*"|'[^']*'|[(){},]""", text):
        depth += (token[0] in "({") - (token[0] in ")}")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()
