"""The time and memory of a cold `korch optimize`, for a stack of layers and for one that is ten times as deep."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from benchmark_cpu import watch
from tables import table

TOKENS, WIDTH, HIDDEN = 64, 128, 256
MODES = {"estimated": ["--estimate"], "measured": []}


def stack(layers: int, distinct: bool) -> onnx.ModelProto:
    """A transformer's feed-forward blocks. If they are `distinct`, each has its own hidden size."""
    lines, shapes = [], {}
    for n in range(layers):
        hidden = HIDDEN + 8 * n * distinct
        shapes |= {f"scale{n}": (WIDTH,), f"up{n}": (WIDTH, hidden), f"down{n}": (hidden, WIDTH)}
        lines += [
            f"norm{n} = LayerNormalization(x{n}, scale{n})",
            f"wide{n} = MatMul(norm{n}, up{n})",
            f"active{n} = Gelu(wide{n})",
            f"narrow{n} = MatMul(active{n}, down{n})",
            f"x{n + 1} = Add(x{n}, narrow{n})",
        ]
    signature = f"(float[{TOKENS}, {WIDTH}] x0) => (float[{TOKENS}, {WIDTH}] x{layers})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> stack {signature} {{ {" ".join(lines)} }}'
    )
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.1, shape).astype(np.float32), name))
    return model


def trials_of(path: Path) -> int:
    plan = json.loads(path.read_text())
    return 0 if plan["estimated"] else plan["trials"]


def cost(model: onnx.ModelProto, flags: list[str]) -> tuple[float, float, int]:
    """Seconds, megabytes and trials."""
    with tempfile.TemporaryDirectory() as folder:
        source, plan = f"{folder}/model.onnx", Path(folder, "plan.json")
        onnx.save(model, source)
        files = [f"--output={folder}/model.vmfb", f"--plan={plan}", f"--cache={folder}"]
        seconds, megabytes = watch(["korch", "optimize", source, "--target=cpu", *files, *flags])
        return seconds, megabytes, trials_of(plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of the shallow model")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="default: both")
    options = parser.parse_args()
    depths, rows = (options.layers, 10 * options.layers), []
    for mode, kind in itertools.product(options.modes, ("repeated", "distinct")):
        shallow, deep = (cost(stack(layers, kind == "distinct"), MODES[mode]) for layers in depths)
        cells = [f"{few:.0f} / {many:.0f} ({many / few:.1f}x)" if few else "" for few, many in zip(shallow, deep)]
        rows.append([f"{kind}, {mode}", *cells])
    print(table([f"{depths[0]} / {depths[1]} layers", "seconds", "MB", "trials"], rows))


if __name__ == "__main__":
    main()
