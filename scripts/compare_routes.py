"""Times MiniLM on this CPU through `korch optimize`, the iree-compile plugin and `torch.compile`, taking turns.

It downloads the model from Hugging Face, as ONNX and for PyTorch. Each route tunes for up to `--budget` seconds.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_input_shape_fixed
from transformers import AutoModel

import korch
from korch.pipeline import hal
from korch.pipeline.devices import find_device
from korch.pipeline.timing import take_turns

SHAPE = (1, 128)
Route = Callable[[], np.ndarray]
Inputs = Mapping[str, np.ndarray]


def tool(name: str, *arguments: object) -> str:
    command = [str(each) for each in (Path(sys.executable).with_name(name), *arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def through_optimize(path: str, inputs: Inputs, budget: float, estimate: bool) -> Route:
    module = korch.optimize(path, inputs, target="cpu", budget=budget, estimate=estimate)
    return lambda: module(**inputs)


def through_plugin(path: str, inputs: Inputs, budget: float, estimate: bool) -> Route:
    """Only stock tools touch the model before the plugin does."""
    model, device = onnx.load(path), find_device("cpu")
    for name in inputs:
        make_input_shape_fixed(model.graph, name, SHAPE)
    fix_output_shapes(model)
    flags = tool("korch", "plugin-flags", f"--budget={budget}", *["--estimate"] * estimate).split()
    with tempfile.TemporaryDirectory() as folder:
        pinned, imported, compiled = (Path(folder, f"model.{suffix}") for suffix in ("onnx", "mlir", "vmfb"))
        onnx.save(model, pinned)
        tool("iree-import-onnx", pinned, "--opset-version=17", "-o", imported)
        tool("iree-compile", imported, *flags, *device.flags, "-o", compiled)
        module = hal.open_module(hal.aligned_copy(compiled.read_bytes()))
    opened = hal.get_device(device.driver, device.target.processors)
    invoke = hal.Program(module, opened).function(model.graph.name)
    arrays = [inputs[each.name] for each in model.graph.input]
    return lambda: hal.mapped(invoke([hal.share(opened, array) for array in arrays])[0], np.dtype(np.float32))


def through_torch(model: torch.nn.Module, inputs: Inputs, budget: float, estimate: bool) -> Route:
    compiled = torch.compile(model, backend="korch", options={"target": "cpu", "budget": budget, "estimate": estimate})
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    return torch.no_grad()(lambda: compiled(**tensors).last_hidden_state.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=200)
    parser.add_argument("--estimate", action="store_true", help="choose kernels with no measuring")
    parser.add_argument("--seconds", type=float, default=5, help="how long to time each route")
    options = parser.parse_args()

    inputs = {
        "input_ids": np.random.default_rng(0).integers(0, 30000, SHAPE),
        "attention_mask": (np.arange(SHAPE[1]) < 100).astype(np.int64).reshape(SHAPE),
        "token_type_ids": np.zeros(SHAPE, np.int64),
    }
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0].numpy()
    routes = {
        "korch optimize": through_optimize(path, inputs, options.budget, options.estimate),
        "plugin": through_plugin(path, inputs, options.budget, options.estimate),
        "torch.compile": through_torch(model, inputs, options.budget, options.estimate),
    }
    timings = take_turns(routes, options.seconds)
    print(f"{'route':16}{'median ms':>10}{'ratio':>8}{'error to PyTorch':>18}")
    for name, route in routes.items():
        median_us, error = timings[name].median_us, np.linalg.norm(route() - expected) / np.linalg.norm(expected)
        print(f"{name:16}{median_us / 1000:10.2f}{median_us / timings['korch optimize'].median_us:8.2f}{error:18.1e}")


if __name__ == "__main__":
    main()
