"""Attention, and the fused encoder layer that `torch.compile` finds in `nn.TransformerEncoderLayer`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from korch.dialects.errors import KorchError
from korch.pipeline.frontends.pytorch.decompositions.table import aten, replaces, widened

_PADDING_MASK = 1


@replaces(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise KorchError("the model applies dropout: call model.eval() first")
    if enable_gqa:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = widened(query) @ widened(key).transpose(-1, -2)
    scores = scores * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(each.size(-2), device=query.device) for each in (query, key))
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1).to(value.dtype) @ value
    # A row that sees no key gives zeros, where a plain softmax would give NaN.
    if attn_mask.dtype == torch.bool:
        sees_any = attn_mask.any(-1, keepdim=True)
        bias = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    else:
        sees_any = (attn_mask != -math.inf).any(-1, keepdim=True)
        bias = torch.where(sees_any, attn_mask, 0.0)
    return ((scores + bias).softmax(-1).to(value.dtype) @ value) * sees_any.to(value.dtype)


@replaces(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        query, key, value = functional.linear(y, in_weight, in_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = widened(query) @ widened(key).transpose(-1, -2) * (1 / math.sqrt(width // heads))
        if mask is not None:  # This op reads even a mask of floats as flags.
            is_hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
            scores = torch.where(is_hidden.bool(), -math.inf, scores)
        mixed = scores.softmax(-1).to(y.dtype) @ value
        return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
