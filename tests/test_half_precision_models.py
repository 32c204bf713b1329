"""A model that is itself in f16 or bf16 gets the rewrites that `--precision` gets, and what it keeps wide stays so."""

import pytest
import torch
from rewritten_models import Rewritten, relative_error
from torch import nn
from torch.nn import functional

from korch.pipeline.frontends.pytorch.call import Call
from korch.pipeline.frontends.pytorch.tensors import to_numpy


class Then(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.layer(self.function(x).to(self.layer.weight.dtype))


def layer_norm():
    norm = nn.LayerNorm(64)
    nn.init.normal_(norm.weight, 1), nn.init.normal_(norm.bias)
    return norm


def rms_norm(x):
    """As Llama writes it, with a rounding between the scaling and the gain."""
    scaled = x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()
    return torch.linspace(0.5, 2, 64).to(x.dtype) * scaled.to(x.dtype)


def doubled(x):
    return functional.interpolate(x, scale_factor=2, mode="bilinear")


ROWS, IMAGE = (8, 64), (1, 4, 6, 6)
MODELS = {
    "norm": (lambda: Then(layer_norm(), nn.Linear(64, 48)), ROWS),
    "norm, rms": (lambda: Then(rms_norm, nn.Linear(64, 48)), ROWS),
    "in-a-row": (lambda: Then(nn.Linear(64, 200), nn.Linear(200, 48)), ROWS),
    "phases": (lambda: nn.ConvTranspose2d(4, 8, 3, 2), IMAGE),
    "resize": (lambda: Then(doubled, nn.Conv2d(4, 8, 1)), IMAGE),
    "upsampling": (
        lambda: Then(nn.Sequential(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1)), nn.Conv2d(4, 8, 3)),
        IMAGE,
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error_by(rule, model, x):
    rewritten = Rewritten(Call(model, x))
    assert rule in rewritten.rules
    assert {each.contraction.narrow_type for each in rewritten.contractions} <= {"f16", "bf16"}
    (found,) = rewritten(to_numpy(x), by=[rule])
    return relative_error(found, model.double()(x.double()).detach().numpy())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_rewrite_is_offered_keeps_narrow_operands_and_is_right(name, dtype):
    make, shape = MODELS[name]
    assert error_by(name.split(",")[0], make().to(dtype), torch.randn(shape).to(dtype)) < torch.finfo(dtype).eps


def test_a_large_mean_cancels_against_the_rounded_weights():
    x = (torch.randn(ROWS).mul(2).round() + 1000).half()
    assert error_by("norm", MODELS["norm"][0]().half(), x) < 2e-3


@pytest.mark.parametrize("first", [layer_norm, lambda: nn.Linear(64, 64)], ids=["norm", "in-a-row"])
def test_what_a_mixed_model_keeps_in_f32_is_not_narrowed(first):
    model = Then(first(), nn.Linear(64, 48).half())
    assert not Rewritten(Call(model, torch.randn(ROWS))).rules
