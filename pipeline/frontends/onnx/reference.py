"""Runs the user's own ONNX model, for checks and for benchmarks."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.frontends.messages import brief

# Ops that add up many terms, which the reference evaluator would do in the operands' own type.
ACCUMULATING = re.compile("Reduce.*|.*Pool|.*Softmax|.*Normalization|Conv|ConvTranspose|Cum.*|Einsum|Gemm|MatMul")


def departs_from_specification(nodes: Sequence[onnx.NodeProto], samples: Sequence[np.ndarray]) -> bool:
    """Whether onnxruntime is known to give a wrong answer for one of `nodes`."""
    has_nan = any(is_float(array.dtype) and np.isnan(array).any() for array in samples)
    for node in nodes:
        dilated = any(item.name == "dilations" and max(item.ints, default=1) > 1 for item in node.attribute)
        if node.op_type == "AveragePool" and dilated:
            return True
        if node.op_type == "Attention" and len(node.output) == 4:  # Its masked scores are finite.
            return True
        if node.op_type.endswith("Loss"):  # It rounds a small loss to zero.
            return True
        if node.op_type in ("ArgMax", "ArgMin", "Hardmax", "ReduceMax", "ReduceMin") and has_nan:
            return True
    return False


@dataclass(frozen=True)
class OnnxRunner:
    source: Path | onnx.ModelProto
    input_names: Sequence[str]

    def answer(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs from onnxruntime, or from ONNX's reference evaluator where that has no kernel."""
        feeds = dict(zip(self.input_names, arrays))
        try:
            return self._session(threads=0, optimize=False).run(None, feeds)
        except Exception as refusal:  # onnxruntime's errors share no base class.
            try:
                return self.answer_by_specification(arrays)
            except KorchError as error:
                raise KorchError(f"onnxruntime cannot run the model: {brief(refusal)}") from error

    def answer_by_specification(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            model = onnx.load(self.source, format="protobuf") if isinstance(self.source, Path) else self.source
            evaluator = ReferenceEvaluator(model)
            for op in evaluator.rt_nodes_:
                if ACCUMULATING.fullmatch(op.op_type):
                    op.run = functools.partial(_run_widened, op.run)
            with np.errstate(all="ignore"):
                results = evaluator.run(None, dict(zip(self.input_names, arrays)))
        except Exception as error:  # Whatever NumPy raises inside an op.
            raise KorchError(f"onnx.reference cannot run the model: {brief(error)}") from error
        return [np.asarray(result) for result in results]

    def peer(self, arrays: Sequence[np.ndarray], threads: int) -> Callable[[], object]:
        try:
            session = self._session(threads, optimize=True)
        except Exception as error:
            raise KorchError(f"onnxruntime cannot run the model: {brief(error)}") from error
        return functools.partial(session.run, None, dict(zip(self.input_names, arrays)))

    def _session(self, threads: int, optimize: bool) -> Any:
        import onnxruntime

        levels = onnxruntime.GraphOptimizationLevel
        options = onnxruntime.SessionOptions()
        # Its rewrites have faults of their own, such as folding a Pad into a MaxPool.
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # Threads spin between the ops of a run, and stop when it ends, which leaves the cores to a rival.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model = str(self.source) if isinstance(self.source, Path) else self.source.SerializeToString()
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _run_widened(run: Callable[..., tuple], *operands: np.ndarray | None, **options: Any) -> tuple:
    """In float64, because the evaluator takes a variance as E[x^2] - E[x]^2."""

    def is_narrow(x: np.ndarray | None) -> bool:
        return x is not None and is_float(x.dtype) and x.itemsize < 8

    first, *rest = run(*(np.asarray(x, np.float64) if is_narrow(x) else x for x in operands), **options)
    if not is_narrow(operands[0]):
        return (first, *rest)
    rest = [x.astype(np.float32) if is_float(x.dtype) else x for x in rest]  # A norm's statistics, or a pool's indices.
    return (first.astype(np.asarray(operands[0]).dtype), *rest)
