"""One case of the GPU benchmark, for one system. `gpu_run.py` starts it, so that a crash or a hang costs no other."""

import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import korch
from korch.pipeline.files import atomic_write
from korch.pipeline.runtime import Module
from korch.pipeline.timing import take_turns

_TIMING_S = 0.6
_WARM_UP_CALLS = 3
_TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}

Inputs = tuple[torch.Tensor, ...]


def median_us(call: Callable[[], object], target: str) -> float:
    """The one method: the host's clock, data resident on the device, and a sync after each call."""

    def finished() -> None:
        call()
        if target == "cuda":
            torch.cuda.synchronize()

    return take_turns({"call": finished}, _TIMING_S)["call"].median_us


def roofline_us(module: Module, plan: Mapping[str, Any]) -> float | None:
    """The longer of the plan's multiplies at the peak rate, and its weights, inputs and outputs moved once."""
    from korch.passes.codegen.cuda.hardware import GPUS

    device = plan["device"]
    if device["backend"] != "cuda":
        return None
    gpu = GPUS[device["arch"]]
    slower_rates = {"exact": gpu.float_lanes, "tf32": gpu.tensor_multiply_adds / 2}
    rate = slower_rates.get(device["precision"], gpu.tensor_multiply_adds) * gpu.cycles_per_us * device["processors"]
    moved = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in (*module.inputs, *module.outputs))
    moved += sum(kernel["weight_bytes"] for kernel in plan["kernels"])
    return max(sum(kernel["multiply_adds"] for kernel in plan["kernels"]) / rate, moved / gpu.memory_bytes_per_us)


def time_korch(model: torch.nn.Module, inputs: Inputs, job: Mapping[str, Any]) -> dict[str, Any]:
    target = job["target"]
    options = {"precision": job["precision"], "budget": job["budget"], "cache": Path(job["cache"], "korch")}
    module = korch.optimize(model, inputs, target=target, **options)
    plan, bound = module.plan, module.bind()
    Path(job["result"]).with_suffix(".plan.json").write_text(json.dumps(plan))
    for resident, tensor in zip(bound.inputs, inputs, strict=True):
        resident.write(tensor.numpy())
    on_device = [tensor.to(target) for tensor in inputs]
    reported = ("predicted_us", "error", "shipped", "korch_note", "replay_note", "tuning_s")
    return {
        "us": median_us(bound.run, target),
        "plain_us": median_us(lambda: module(*on_device), target),
        "roofline_us": roofline_us(module, plan),
        "kernels": len(plan["kernels"]),
        **{name: plan.get(name) for name in reported},
    }


def time_torch(model: torch.nn.Module, inputs: Inputs, job: Mapping[str, Any]) -> dict[str, Any]:
    target, dtype = job["target"], _TORCH_TYPES.get(job["precision"], torch.float32)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(job["cache"], "inductor"))
    import_module("torch._inductor.config").freezing = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job["precision"] != "exact"
    wanted = model(*inputs)
    on_device = [tensor.to(target, dtype if tensor.is_floating_point() else tensor.dtype) for tensor in inputs]
    # Both modes are replayed from the same kind of graph, captured here.
    mode = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}[job["system"]]
    compiled = torch.compile(model.to(target, dtype), mode=mode)
    for _ in range(_WARM_UP_CALLS):
        found = compiled(*on_device)
    error = float((found.cpu().float() - wanted).norm() / wanted.norm())
    if target != "cuda":
        return {"us": median_us(lambda: compiled(*on_device), target), "error": error}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(*on_device)
    return {"us": median_us(graph.replay, target), "error": error}


def main() -> None:
    job = json.loads(sys.argv[1])
    model, inputs = import_module(job["zoo"]).build(job["model"], job["batch"])
    with torch.no_grad():
        result = (time_korch if job["system"] == "korch" else time_torch)(model, inputs, job)
    with atomic_write(job["result"]) as file:
        file.write(json.dumps(result).encode())


if __name__ == "__main__":
    main()
