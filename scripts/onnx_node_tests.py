#!/usr/bin/env python
"""Run the node tests of the installed `onnx` package through korch, and count their verdicts."""

import argparse
import json
import random
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from korch.dialects.errors import KorchError
from korch.pipeline.devices import find_device
from korch.pipeline.frontends import load_model
from korch.pipeline.frontends.arrays import is_float
from korch.pipeline.shipping import optimize_model
from korch.pipeline.tuner import Settings, Tuner, open_tuner

# A test is refused on import, and rejected when it imports but no module compiles and passes korch's own check.
VERDICTS = ("right", "refused", "rejected", "wrong", "crashed")
# Operands that are not integers, yet decide the shape of the result or the kind of op.
STATIC_OPERANDS = {
    "Dropout": (1, 2),
    "Loop": (1,),
    "MelWeightMatrix": (3, 4),
    "OneHot": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}
# Their small int64 operands are data, and stay inputs so that the kernels run.
INTEGER_DATA = re.compile("Gather|Scatter|Mod|Pow|Bit|Max$|Min$|.*Loss|Attention|Rotary|TensorScatter")


def node_tests() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}  # type: ignore[arg-type]


def as_array(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def prepare(case: Any, op: str) -> tuple[onnx.ModelProto, dict[str, Any], list[Any]]:
    """The test's model with its axes, shapes and the like made constant, its other inputs, and its answers."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    given, answers = case.data_sets[0]
    inputs = {}
    for index, (value, array) in enumerate(zip(model.graph.input, map(as_array, given))):
        is_tensor = isinstance(array, np.ndarray) and value.type.HasField("tensor_type")
        is_setting = is_tensor and array.dtype in (np.int32, np.int64) and array.ndim <= 1
        if (is_setting and not INTEGER_DATA.match(op)) or index in STATIC_OPERANDS.get(op, ()):
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        elif is_tensor or value.type.HasField("tensor_type"):
            inputs[value.name] = array
    return model, inputs, [as_array(answer) for answer in answers]


def op_under_test(cases: dict[str, Any], name: str) -> str:
    return cases.get(name.partition("_expanded")[0], cases[name]).model.graph.node[0].op_type


def is_float32(case: Any) -> bool:
    """Whether the test has floats, and all of them are float32."""
    arrays = [as_array(data) for side in case.data_sets[0] for data in side]
    floats = {array.dtype for array in arrays if isinstance(array, np.ndarray) and is_float(array.dtype)}
    return floats == {np.dtype(np.float32)}


def judge(case: Any, op: str, tuner: Tuner) -> tuple[str, str]:
    """The test's verdict, and the reason for it."""
    proto, inputs, answers = prepare(case, op)
    try:
        model = load_model(proto, inputs=inputs)
    except KorchError as error:
        return "refused", str(error)
    try:
        results = optimize_model(model, tuner).run(model.samples)
    except KorchError as error:
        return "rejected", str(error)
    for result, answer in zip(results, answers, strict=True):
        if (result.shape, result.dtype) != (answer.shape, answer.dtype):
            return "wrong", f"{result.dtype}{result.shape} in place of {answer.dtype}{answer.shape}"
        if is_float(answer.dtype):
            # ONNX's answers in narrow types were rounded at every step, and korch accumulates in float32.
            slack = {"float16": 2e-3, "bfloat16": 2e-2}.get(answer.dtype.name, 1e-6)
            # Where terms cancel, rounding errors are in proportion to the largest element.
            largest = np.abs(answer.astype(float)).max(initial=0, where=np.isfinite(answer))
            bounds = (case.rtol + slack, case.atol + slack * min(largest, 1e4))
            agree = np.isclose(result.astype(float), answer.astype(float), *bounds, equal_nan=True)
        else:
            agree = result == answer
        if not agree.all():
            return "wrong", f"{result[~agree][:4]} in place of {answer[~agree][:4]}"
    return "right", ""


def summarize(results: list[dict]) -> None:
    for title, group in (("all", results), ("float32", [result for result in results if result["float32"]])):
        counts = Counter(result["verdict"] for result in group)
        share = counts["right"] / max(len(group), 1)
        print(
            f"{title}: " + ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS) + f" ({share:.1%} right)"
        )
    refused = Counter(result["op"] for result in results if result["verdict"] == "refused")
    print("refused: " + ", ".join(f"{op} {count}" for op, count in sorted(refused.items())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="run only the tests whose names match this regular expression")
    parser.add_argument("--sample", type=int, help="run this many tests, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a JSON Lines file to add to; tests that it holds are not rerun")
    parser.add_argument("--retry", nargs="+", default=[], choices=VERDICTS, help="rerun tests with these verdicts")
    options = parser.parse_args()

    cases = node_tests()
    names = sorted(name for name in cases if re.search(options.filter, name))
    if options.sample:
        names = sorted(random.Random(options.seed).sample(names, min(options.sample, len(names))))
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    results = {result["name"]: result for result in map(json.loads, lines)}
    # What `korch.optimize(model, estimate=True)` does, with the workers started only once.
    with open_tuner(find_device("cpu"), Settings(estimate=True)) as tuner:
        for name in names:
            if name in results and results[name]["verdict"] not in options.retry:
                continue
            case, op = cases[name], op_under_test(cases, name)
            try:
                verdict, detail = judge(case, op, tuner)
            except Exception as error:
                verdict, detail = "crashed", repr(error)
            results[name] = {"name": name, "op": op, "float32": is_float32(case), "verdict": verdict, "detail": detail}
            if verdict != "right":
                print(f"{name}: {verdict}: {detail}", flush=True)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(results[name]), file=file)
    summarize([results[name] for name in names])
    return int(any(results[name]["verdict"] in ("wrong", "crashed") for name in names))


if __name__ == "__main__":
    sys.exit(main())
