"""The models of the benchmarks, with seeded weights: python scripts/models.py FOLDER [NAME...] exports them to ONNX."""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torchvision
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import nn
from transformers.models.speech_to_text.modeling_speech_to_text import Speech2TextEncoder
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from zoo.blocks import FirstOutput
from zoo.candy import candy
from zoo.weights import randomize
from zoo.yolov4 import YoloV4
from zoo.yolox import YoloxNano

from korch.pipeline.files import atomic_write

_VOCABULARY = 30000  # Every language model here has at least as many tokens.


@dataclass(frozen=True)
class Recipe:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of the input, without its batch axis.
    batch: int = 1
    takes_tokens: bool = False


def _timm(name: str, batch: int = 1) -> Recipe:
    return Recipe(lambda: timm.create_model(name), (3, 224, 224), batch)


def _vision(make: Callable[[], nn.Module], size: int = 224) -> Recipe:
    return Recipe(lambda: FirstOutput(make()), (3, size, size))


def _language(make: Callable[[], nn.Module], tokens: int = 128, batch: int = 1, **options: object) -> Recipe:
    return Recipe(lambda: FirstOutput(make(), **options), (tokens,), batch, takes_tokens=True)


def _llama() -> nn.Module:
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return hf.LlamaModel(
        hf.LlamaConfig(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, **heads)
    )


def _efficientvit() -> nn.Module:
    model = timm.create_model("efficientvit_b0")
    return nn.Sequential(model.stem, model.stages)


RECIPES = {
    # The paper's five. EfficientViT is the backbone of MIT's B0, with no head.
    "candy": Recipe(candy, (3, 224, 224)),
    "segformer": _vision(lambda: hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)), 512),
    "yolox_nano": Recipe(YoloxNano, (3, 416, 416)),
    "yolov4": Recipe(YoloV4, (3, 416, 416)),
    "efficientvit": Recipe(_efficientvit, (3, 2048, 2048)),
    "resnet50": _vision(lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))),
    "vit": _vision(lambda: hf.ViTModel(hf.ViTConfig(), add_pooling_layer=False)),
    "bert": _language(lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False)),
    "llama": _language(_llama, use_cache=False),
    # Other families, and sizes that are not round.
    "mobilenet_v3": _timm("mobilenetv3_large_100"),
    "efficientnet_b0": _timm("efficientnet_b0"),
    "convnext_tiny": _timm("convnext_tiny"),
    "resnet18": _timm("resnet18", batch=4),
    "regnet": _timm("regnety_008"),
    "squeezenet": Recipe(torchvision.models.squeezenet1_1, (3, 224, 224)),
    "whisper_tiny_encoder": Recipe(lambda: FirstOutput(WhisperEncoder(hf.WhisperConfig())), (80, 3000)),
    "wav2vec2": Recipe(lambda: FirstOutput(hf.Wav2Vec2Model(hf.Wav2Vec2Config())), (32000,)),
    "distilgpt2": _language(lambda: hf.GPT2Model(hf.GPT2Config(n_layer=6)), tokens=77, use_cache=False),
    "distilbert": _language(lambda: hf.DistilBertModel(hf.DistilBertConfig()), tokens=53, batch=3),
    "mobilenet_v2": _timm("mobilenetv2_100"),
    "convnextv2_pico": _timm("convnextv2_pico"),
    "speech2text": Recipe(lambda: FirstOutput(Speech2TextEncoder(hf.Speech2TextConfig())), (583, 80)),
    "electra": _language(lambda: hf.ElectraModel(hf.ElectraConfig()), tokens=91, batch=2),
}
NAMES = (*RECIPES, "minilm")


def build(name: str, batch: int | None = None, pretrained: bool = False) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """A model in eval mode and its example inputs. `pretrained` gives resnet50 its published weights."""
    recipe = RECIPES[name]

    def example(count: int) -> tuple[torch.Tensor, ...]:
        shape = (count, *recipe.shape)
        return (torch.randint(_VOCABULARY, shape) if recipe.takes_tokens else torch.randn(shape),)

    torch.manual_seed(0)
    if pretrained and name == "resnet50":
        model = FirstOutput(hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")).eval()
    else:
        model = recipe.make().eval()
        randomize(model, example(1))
    return model, example(batch or recipe.batch)


def export(name: str, folder: Path, batch: int | None = None, pretrained: bool = False) -> Path:
    """Write FOLDER/NAME.onnx. MiniLM is the published file, with its open batch and length."""
    path = folder / f"{name}.onnx"
    with atomic_write(path) as file:
        if name == "minilm":
            with open(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "rb") as published:
                shutil.copyfileobj(published, file)
        else:
            model, inputs = build(name, batch, pretrained)
            program = torch.onnx.export(model, inputs, input_names=["x"], opset_version=18, verbose=False)
            file.write(program.model_proto.SerializeToString())
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--batch", type=int, help="default: 1, or the small batch that a model's recipe gives")
    parser.add_argument("--pretrained", action="store_true", help="give resnet50 the weights of microsoft/resnet-50")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(NAMES)):
        parser.error(f"there is no model called {unknown[0]}: choose from {', '.join(NAMES)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        print(export(name, arguments.folder, arguments.batch, arguments.pretrained), flush=True)


if __name__ == "__main__":
    main()
