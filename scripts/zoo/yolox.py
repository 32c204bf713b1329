"""YOLOX-Nano (Ge et al., 2021) for 80 classes, up to the decoding of boxes."""

from functools import partial

import torch
from torch import nn

from zoo.blocks import Concat, Residual, conv_norm, join_upsampled, pyramid_pooling

_conv = partial(conv_norm, nn.SiLU)


def _separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, inputs, 3, stride, groups=inputs), _conv(inputs, outputs))


def _cross_stage(inputs: int, outputs: int, depth: int = 1, chain: type[nn.Sequential] = nn.Sequential) -> nn.Module:
    half = outputs // 2
    bottlenecks = [chain(_conv(half, half), _separable(half, half)) for _ in range(depth)]
    branches = Concat([nn.Sequential(_conv(inputs, half), *bottlenecks), _conv(inputs, half)])
    return nn.Sequential(branches, _conv(outputs, outputs))


def _stage(width: int, depth: int) -> nn.Module:
    return nn.Sequential(_separable(width // 2, width, 2), _cross_stage(width, width, depth, Residual))


def _head(inputs: int, width: int = 64) -> nn.Module:
    def tower(end: nn.Module) -> nn.Module:
        return nn.Sequential(_separable(width, width), _separable(width, width), end)

    def scores(count: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(width, count, 1), nn.Sigmoid())

    box_and_objectness = Concat([nn.Conv2d(width, 4, 1), scores(1)])
    return nn.Sequential(_conv(inputs, width), Concat([tower(box_and_objectness), tower(scores(80))]), nn.Flatten(2))


class YoloxNano(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_8 = nn.Sequential(_conv(12, 16, 3), _stage(32, 1), _stage(64, 3))
        self.to_16 = _stage(128, 3)
        pooling = _conv(256, 128), pyramid_pooling(), _conv(512, 256)
        self.to_32 = nn.Sequential(_separable(128, 256, 2), *pooling, _cross_stage(256, 256), _conv(256, 128))
        self.up_16 = nn.Sequential(_cross_stage(256, 128), _conv(128, 64))
        self.up_8 = _cross_stage(128, 64)
        self.shrink = nn.ModuleList(_separable(width, width, 2) for width in (64, 128))
        self.down = nn.ModuleList(_cross_stage(width, width) for width in (128, 256))
        self.heads = nn.ModuleList(map(_head, (64, 128, 256)))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        at_8 = self.to_8(torch.cat([image[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))
        at_16 = self.to_16(at_8)
        at_32 = self.to_32(at_16)
        at_16 = self.up_16(join_upsampled(at_32, at_16))
        levels = [self.up_8(join_upsampled(at_16, at_8))]
        for shrink, down, lateral in zip(self.shrink, self.down, (at_16, at_32)):
            levels.append(down(torch.cat([shrink(levels[-1]), lateral], 1)))
        return torch.cat([head(level) for head, level in zip(self.heads, levels)], 2).transpose(1, 2)
