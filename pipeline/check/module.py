"""Checking a finished module against the model that it was made from."""

import io
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from iree.compiler import ir

from korch.dialects.errors import Unsupported
from korch.dialects.evaluate import Arrays, evaluate
from korch.dialects.primitive import Primitive
from korch.dialects.tensor import NARROW_FLOATS, NUMPY_TYPES, Tensor, is_float
from korch.passes.fission import Fission
from korch.pipeline.cache import Cache
from korch.pipeline.check.agreement import Agreement, compare, loosest
from korch.pipeline.check.meaning import Arithmetic, Interpreter, interpret, with_noise
from korch.pipeline.digests import module_digest, result_key
from korch.pipeline.frontends.model import Model, TensorSpec
from korch.pipeline.modules import all_operations
from korch.pipeline.weights import trim_heap

__all__ = ["Agreement", "Judge", "compare", "first_difference", "interpret"]

_NOISE_SAMPLES = 2
_MEANING = "float64 NumPy"


class Judge:
    """Says whether outputs are right for a model's samples. Make it before any pass changes `model.module`.

    The source framework has the last word, because importers are wrong too. The imported module is the reference only
    where there is no framework, and otherwise just tells how much of a difference rounding can explain.
    The framework is asked in each run. What NumPy works out from the imported module is slow, and goes to the `cache`.
    """

    def __init__(self, model: Model, precision: str = "exact", cache: Cache | None = None) -> None:
        self._model, self._cache = model, cache
        self._imported = model.module.operation.clone(ip=False).operation
        self._asked = precision
        self._precision = loosest(precision, *_narrow_types(self._imported))
        self.reference_name = model.reference_name if model.reference else _MEANING

    @cached_property
    def expected(self) -> list[np.ndarray] | None:
        """The reference's outputs. It is None for a model with no framework and with ops that only IREE runs."""
        if not self._model.reference:
            return self._exact
        outputs = self._model.reference(self._model.samples)
        trim_heap()
        return outputs

    def use_reference(self, name: str, outputs: list[np.ndarray]) -> None:
        """Give a model that has no reference another one, such as stock IREE."""
        self.reference_name, self.expected = name, outputs

    def __call__(self, outputs: Sequence[np.ndarray]) -> Agreement:
        if self.expected is None:
            return Agreement(np.inf, "there is no reference to check it against")
        specs, precision = self._model.outputs, self._precision
        found = compare(outputs, self.expected, specs, precision)
        if found.fault and self._noise:
            found = compare(outputs, self.expected, specs, precision, self._noise)
        if found.fault and self.reference_name == _MEANING:
            # An overflow in the declared types is a part of what such a module means.
            declared = compare(outputs, self._interpret(evaluate) or [], specs, precision, self._noise)
            found = found if declared.fault else declared
        return Agreement(found.error, found.fault, self.reference_name)

    def explain(self) -> str | None:
        """Why no plan can be right, if the cause lies in the import or in the precision."""
        if self._exact is None or self.expected is None:
            return None
        with np.errstate(all="ignore"):
            typed = [array.astype(spec.dtype) for array, spec in zip(self._exact, self._model.outputs)]
        if fault := self(typed).fault:
            return f"the imported model itself differs from {self.reference_name}: {fault}"
        return first_difference(self._primitives, self._model.samples, self._asked)

    @cached_property
    def _primitives(self) -> ir.Operation:
        Fission()(self._imported)
        return self._imported

    def _interpret(self, arithmetic: Arithmetic) -> list[np.ndarray] | None:
        return interpret(self._primitives, self._model.samples, arithmetic)

    @cached_property
    def _digest(self) -> str:
        return module_digest(self._primitives)

    def _remembered(self, kind: str, work_out: Callable[[], list[np.ndarray] | None]) -> list[np.ndarray] | None:
        """`work_out` depends on the imported module and the samples alone."""
        if self._cache is None:
            return work_out()
        key = result_key(kind, self._model.samples, self._digest)
        if known := self._cache.get_blob(key):
            return _decoded(known)
        if (arrays := work_out()) is not None:
            self._cache.put_blob(key, _encoded(arrays))
        return arrays

    @cached_property
    def _exact(self) -> list[np.ndarray] | None:
        return self._remembered("meaning", lambda: interpret(self._primitives, self._model.samples))

    @cached_property
    def _noise(self) -> list[np.ndarray] | None:
        return self._remembered("noise", self._sample_noise)

    def _sample_noise(self) -> list[np.ndarray] | None:
        """How far right computations in the declared types stray from the float64 one."""
        if self._exact is None:
            return None
        rng = np.random.default_rng(0)
        runs = [self._interpret(with_noise(rng)) or [] for _ in range(_NOISE_SAMPLES)]
        return [np.max([_distance(each, exact) for each in noisy], 0) for exact, *noisy in zip(self._exact, *runs)]


def _encoded(arrays: Sequence[np.ndarray]) -> bytes:
    """An .npz file has no name for bfloat16, so the types go into the arrays' names."""
    file = io.BytesIO()
    named: dict[str, Any] = {f"{number} {array.dtype.name}": array for number, array in enumerate(arrays)}
    np.savez(file, **named)
    return file.getvalue()


def _decoded(data: bytes) -> list[np.ndarray]:
    return [array.view(name.split()[1]) for name, array in np.load(io.BytesIO(data), allow_pickle=False).items()]


def _distance(noisy: np.ndarray, exact: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(noisy.astype(np.float64) - exact.astype(np.float64)), posinf=0)


def _narrow_types(module: ir.Operation) -> set[str]:
    """The narrow float types that a model computes with, which its signature may hide."""
    ops = [op for op in all_operations(module) if op.name == "arith.truncf" or op.name.startswith("linalg.")]
    found = {str(getattr(result.type, "element_type", result.type)) for op in ops for result in op.results}
    return found.intersection(NARROW_FLOATS)


def first_difference(module: ir.Operation, inputs: Sequence[np.ndarray], precision: str = "exact") -> str | None:
    """The first op of a module after fission whose result strays from its float64 meaning, and how it does.

    Under f16 or bf16 it rounds what contractions read and write, so `module` is one that was not narrowed yet.
    """
    allowed = loosest(precision, *_narrow_types(module))
    with module.context, np.errstate(all="ignore"):
        try:
            wide, narrow = Interpreter(module, inputs), Interpreter(module, inputs, _stored_as(precision))
        except Unsupported:
            return None
        for (primitive, wanted), (_, found) in zip(wide.steps(), narrow.steps()):
            if not is_float(primitive.output.dtype):
                continue
            where = ", ".join(primitive.origins) or "an op with no location"
            if np.any(np.isinf(found) & np.isfinite(wanted)):
                return f"{where}: its values, up to {np.abs(wanted[np.isfinite(wanted)]).max():.3g}, overflow"
            spec = TensorSpec("result", found.shape, found.dtype)
            if fault := compare([found], [wanted], [spec], allowed).fault:
                return f"{where}: {fault}"
    return None


def _stored_as(precision: str) -> Arithmetic:
    """The declared types, with contractions that read and write a narrow `precision`."""

    def rounded(array: np.ndarray) -> np.ndarray:
        return array.astype(NUMPY_TYPES[precision]).astype(np.float32) if array.dtype == np.float32 else array

    def compute(primitive: Primitive, arrays: Arrays) -> np.ndarray:
        if precision not in NARROW_FLOATS or not primitive.contraction:
            return evaluate(primitive, arrays)
        operands: dict[Tensor, np.ndarray] = {tensor: rounded(arrays(tensor)) for tensor in primitive.inputs}
        return rounded(evaluate(primitive, operands.__getitem__))

    return compute
