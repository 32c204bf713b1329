"""Draw korch's speed-up over onnxruntime, from the results that benchmark_cpu.py leaves in a folder."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DEVELOPED_ON = "minilm", "resnet50", "candy", "segformer", "yolox_nano", "efficientvit"
TITLES = {
    "bert": "BERT-base",
    "candy": "Candy",
    "convnext_tiny": "ConvNeXt-T",
    "convnextv2_pico": "ConvNeXt V2 Pico",
    "distilbert": "DistilBERT",
    "distilgpt2": "DistilGPT2",
    "efficientnet_b0": "EfficientNet-B0",
    "efficientvit": "EfficientViT-B0",
    "electra": "ELECTRA-small",
    "llama": "Llama 135M",
    "minilm": "MiniLM-L6",
    "mobilenet_v2": "MobileNetV2",
    "mobilenet_v3": "MobileNetV3",
    "regnet": "RegNetY-800MF",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "segformer": "Segformer-B0",
    "speech2text": "Speech2Text encoder",
    "squeezenet": "SqueezeNet",
    "vit": "ViT-B/16",
    "wav2vec2": "wav2vec 2.0",
    "whisper_tiny_encoder": "Whisper tiny encoder",
    "yolov4": "YOLOv4",
    "yolox_nano": "YOLOX-Nano",
}
# The page shows through, so these have to stand out on both white and near-black.
INK, BAR_COLOURS = "#737c87", ("#3b82d6", "#2a9d78")
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys((f"axes.spines.{side}" for side in ("left", "right", "top", "bottom")), False),
    "font.size": 11,
    "svg.hashsalt": "korch",  # Equal figures give an equal file.
}


def read_speedups(folder: Path) -> dict[str, float]:
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.result.json"))]
    if wrong := [each["name"] for each in results if "korch" in each["faults"]]:
        raise SystemExit(f"korch's result is wrong for {', '.join(wrong)}")
    return {each["name"]: each["ms"]["onnxruntime"] / each["ms"]["korch"] for each in results}


def draw_group(axes: Axes, title: str, speedups: dict[str, float], colour: str) -> None:
    names = sorted(speedups, key=speedups.__getitem__)
    bars = axes.barh([TITLES.get(name, name) for name in names], [speedups[name] for name in names], 0.7, color=colour)
    axes.bar_label(bars, fmt="{:.2f}x", padding=6, fontweight="bold")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    mean = statistics.geometric_mean(speedups.values())
    axes.set_title(f"{title}: geometric mean {mean:.2f}x", loc="left", fontsize=11, fontweight="bold")
    axes.set_ylim(-0.5, len(names) - 0.5)
    axes.tick_params(length=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parent.parent / "docs" / "speed.svg")
    parser.add_argument("--developed-on", nargs="+", default=DEVELOPED_ON, metavar="NAME", help="the rest are unseen")
    options = parser.parse_args()
    speedups = read_speedups(options.folder)
    if not speedups:
        parser.error(f"there is no NAME.result.json in {options.folder}")
    seen = {name: each for name, each in speedups.items() if name in options.developed_on}
    unseen = {name: each for name, each in speedups.items() if name not in seen}
    groups = {title: each for title, each in (("Developed on", seen), ("Unseen", unseen)) if each}

    plt.rcParams.update(STYLE)
    figure = plt.figure(figsize=(7.5, 1.3 + 0.28 * len(speedups)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=list(map(len, groups.values())))
    for axes, (title, group), colour in zip(panels.flat, groups.items(), BAR_COLOURS):
        draw_group(axes, title, group, colour)
    axes.set(xlim=(0, 1.12 * max(1, *speedups.values())), xlabel="speed-up over onnxruntime")
    axes.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(options.output, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
