"""PyTorch's ops and layers against PyTorch itself, on values that the samples of an optimization do not reach."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import korch
from korch.dialects.errors import KorchError

SIZES = torch.tensor([0, 1e-8, 0.1, 0.3, 0.999, 1, 2.5, 7, 50, 1e3, 1e4, torch.inf])
AWKWARD = torch.cat([SIZES, -SIZES, torch.tensor([torch.nan])])


@pytest.fixture
def options(tmp_path):
    torch.manual_seed(0)
    torch.compiler.reset()
    return {"target": "cpu", "estimate": True, "cache": tmp_path}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_like_pytorch(function, samples, inputs, options):
    fast = korch.optimize(Function(function), samples, **options)
    assert (fast.plan["shipped"], fast.plan["left_to_iree"]) == ("korch", [])
    torch.testing.assert_close(fast(*inputs), function(*inputs), equal_nan=True)


def test_elementwise_ops_are_right_at_ties_infinities_and_nan(options):
    def function(x, y):
        return (
            *(x == x, x.isfinite(), x == 0.1, x != 0.3, x > 0.1, x <= 0.3),
            *(x.maximum(y), x.minimum(y), x.clamp(-1, 2), x.clamp(min=y)),
            *(functional.relu6(x), functional.hardsigmoid(x)),
            *(x.fmod(y), x % y, x // y, x // 0.1),
            *(x.asinh(), x.acosh(), x.atanh(), x.sinh(), x.cosh(), x.asin(), x.acos(), x.atan2(y), x.log10()),
        )

    inputs = torch.meshgrid(AWKWARD, AWKWARD, indexing="ij")
    assert_like_pytorch(function, [torch.rand_like(each) + 0.5 for each in inputs], inputs, options)


def test_extremes_and_searches_are_right_at_ties_and_nan(options):
    def function(x):
        bounds = torch.tensor([-3, -1, 0, 0, 1, 2.5, 7])
        return (
            *(*x.max(0), *x.min(-1, keepdim=True), x.cumprod(1), x.logcumsumexp(0)),
            x.index_put((x > 1,), torch.tensor(3.0)),
            *(torch.bucketize(x, bounds), torch.searchsorted(bounds.expand(5, 7).contiguous(), x, right=True)),
        )

    assert_like_pytorch(function, [torch.randn(5, 5)], [AWKWARD.round().view(5, 5)], options)


def test_a_nan_sorts_as_the_greatest_value(options):
    def function(x):
        return x.sort().values, x.sort(descending=True).values, *x.topk(3), *x.topk(2, largest=False)

    x = AWKWARD[torch.randperm(len(AWKWARD))]
    fast = korch.optimize(Function(function), torch.randn_like(x), **options)
    torch.testing.assert_close(fast(x), function(x), equal_nan=True)


def test_bytes_are_unsigned(options):
    def function(x):
        y = x.flip(0)
        return x / 255, x.sum(), x.abs(), x % 100, x.clamp(y), x + y, x * y.char(), x.div(y | 1, rounding_mode="trunc")

    x = torch.arange(256).byte()
    assert_like_pytorch(function, [torch.zeros_like(x)], [x], options)


def test_windows_that_the_importer_refuses(options):
    depthwise, grouped = nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), nn.ConvTranspose1d(5, 10, 3, 2, 3, 1, groups=5)

    @torch.no_grad()
    def function(x):
        return (
            *(depthwise(x), grouped(x[0]), functional.pad(x, (-1, 2, 1, -2), value=3)),
            *(functional.avg_pool2d(x[0], 2), functional.max_pool2d(x[0], 2), torch.cdist(x[0], x[0], 1)),
            functional.pad(x, (1, 1)).expand(3, -1, -1, -1),  # Fission joins these and parts them again.
            functional.interpolate(x, (5, 6), mode="bilinear"),
            functional.grid_sample(x, x[..., :2], padding_mode="reflection", align_corners=False),
        )

    assert_like_pytorch(function, [torch.randn(1, 4, 5, 6)], [torch.randn(1, 4, 5, 6)], options)


def test_scatters_take_negative_axes_and_negative_or_repeated_indices(options):
    def function(x, at):
        return (
            x.scatter_reduce(-1, at.abs().expand(5, 3), x * 2, "sum"),
            *(x.index_put((at,), x[:3], accumulate=True), x.index_fill(1, at, 7), x.index_add(0, at.abs(), x[:3])),
        )

    x, at = torch.randn(5, 4), torch.tensor([-1, 1, -1])
    fast = korch.optimize(Function(function), (x, torch.arange(3)), **options)
    torch.testing.assert_close(fast(x, at), function(x, at))


class Assorted(nn.Module):
    def forward(self, x, bias):
        attend = functional.scaled_dot_product_attention
        return (
            attend(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
            attend(x, x, x, bias, scale=0.3),
            functional.group_norm(x, 2, x[0, :, 0, 0], x[0, :, 1, 0]),
            functional.instance_norm(x),
            x.var(-1),
            *(x.cumsum(1), (x > 0).cumsum(-1), bias.cumsum(0)),
            *(x.argmax(2), x.round().argmin(-1, keepdim=True), x.int().argmax(), x.sqrt().argmax(1), bias.argmin(0)),
            functional.adaptive_avg_pool2d(x, (3, 4)),
            functional.interpolate(x, scale_factor=2),
            functional.interpolate(functional.pad(x, (1, 1, 2, 2), "reflect"), scale_factor=2, mode="bilinear"),
        )


def test_our_decompositions_mean_what_pytorchs_ops_do(options):
    inputs = torch.randn(1, 4, 5, 6), torch.randn(5, 5)
    inputs[1][2] = -torch.inf
    fast = korch.optimize(Assorted(), inputs, **options)
    assert (fast.plan["shipped"], fast.plan["left_to_iree"]) == ("korch", [])
    torch.testing.assert_close(fast(*inputs), Assorted()(*inputs))


class StockLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.recurrent = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LSTM(8, 8)

    def forward(self, x):
        y = functional.max_pool1d(self.recurrent(self.encoder(x))[0], 2)
        image = functional.grid_sample(y[None], y[None, ..., :2], align_corners=False)
        return functional.adaptive_avg_pool2d(image.contiguous(memory_format=torch.channels_last), 1)


def test_the_layers_that_pytorch_ships_import(options):
    model, x = StockLayers().eval(), torch.randn(2, 3, 8)
    fast = korch.optimize(model, (x,), **options)
    assert fast.plan["shipped"] == "korch"
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("route", ["optimize", "compile"])
def test_an_encoder_with_padded_tokens_gives_what_it_does_in_training(route, norm_first, options):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    if norm_first:
        inputs |= {"mask": torch.ones(5, 5, dtype=torch.bool).triu(1), "is_causal": True}
    expected = model(**inputs)
    if route == "optimize":
        fast = korch.optimize(model.eval(), inputs, **options)
    else:
        fast = torch.compile(model.eval(), backend="korch", options=options)
    with torch.no_grad():
        torch.testing.assert_close(fast(**inputs), expected)


def test_an_op_that_cannot_be_imported_is_named(options):
    with pytest.raises(KorchError, match=r"no rule for aten\.median"):
        korch.optimize(Function(torch.median), (torch.randn(4, 6),), **options)
