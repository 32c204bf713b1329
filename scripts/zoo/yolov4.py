"""YOLOv4 (Bochkovskiy et al., 2020) for 80 classes, up to the decoding of boxes."""

from functools import partial

import torch
from torch import nn

from zoo.blocks import Concat, Residual, conv_norm, join_upsampled, pyramid_pooling

_mish = partial(conv_norm, nn.Mish)
_leaky = partial(conv_norm, partial(nn.LeakyReLU, 0.1))


def _stage(width: int, depth: int, branch: int) -> nn.Module:
    residuals = [Residual(_mish(branch, width // 2), _mish(width // 2, branch, 3)) for _ in range(depth)]
    deep = nn.Sequential(_mish(width, branch), *residuals, _mish(branch, branch))
    return nn.Sequential(_mish(width // 2, width, 3, 2), Concat([deep, _mish(width, branch)]), _mish(2 * branch, width))


def _squeezes(inputs: int, width: int, expansions: int) -> nn.Module:
    layers = [_leaky(inputs, width)]
    for _ in range(expansions):
        layers += [_leaky(width, 2 * width, 3), _leaky(2 * width, width)]
    return nn.Sequential(*layers)


class YoloV4(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_8 = nn.Sequential(_mish(3, 32, 3), _stage(64, 1, 64), _stage(128, 2, 64), _stage(256, 8, 128))
        self.to_16 = _stage(512, 8, 256)
        pooling = _squeezes(1024, 512, 1), pyramid_pooling(), _squeezes(2048, 512, 1)
        self.to_32 = nn.Sequential(_stage(1024, 4, 512), *pooling)
        self.narrow_coarse = nn.ModuleList(_leaky(2 * width, width) for width in (256, 128))
        self.narrow_fine = nn.ModuleList(_leaky(2 * width, width) for width in (256, 128))
        self.up = nn.ModuleList(_squeezes(2 * width, width, 2) for width in (256, 128))
        self.shrink = nn.ModuleList(_leaky(width // 2, width, 3, 2) for width in (256, 512))
        self.down = nn.ModuleList(_squeezes(2 * width, width, 2) for width in (256, 512))
        self.heads = nn.ModuleList(
            nn.Sequential(_leaky(width, 2 * width, 3), nn.Conv2d(2 * width, 255, 1)) for width in (128, 256, 512)
        )

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        at_8 = self.to_8(image)
        at_16 = self.to_16(at_8)
        laterals = [self.to_32(at_16)]
        for narrow_coarse, narrow_fine, up, fine in zip(self.narrow_coarse, self.narrow_fine, self.up, (at_16, at_8)):
            laterals.append(up(join_upsampled(narrow_coarse(laterals[-1]), narrow_fine(fine))))
        levels = [laterals.pop()]
        for shrink, down in zip(self.shrink, self.down):
            levels.append(down(torch.cat([shrink(levels[-1]), laterals.pop()], 1)))
        return tuple(head(level) for head, level in zip(self.heads, levels))
