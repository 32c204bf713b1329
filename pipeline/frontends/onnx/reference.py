"""Runs the user's own ONNX model, for checks and for benchmarks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.onnx.graph import brief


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
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(model).run(None, dict(zip(self.input_names, arrays)))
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
