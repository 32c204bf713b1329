"""Candy: the network of fast neural style transfer (Johnson et al., 2016)."""

from torch import nn

from zoo.blocks import Residual


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)]


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [*_conv(inputs, outputs, size, stride), nn.InstanceNorm2d(outputs, affine=True)]


def candy() -> nn.Module:
    layers: list[nn.Module] = []
    for shape in (3, 32, 9, 1), (32, 64, 3, 2), (64, 128, 3, 2):
        layers += [*_normed(*shape), nn.ReLU()]
    layers += [Residual(*_normed(128, 128, 3), nn.ReLU(), *_normed(128, 128, 3)) for _ in range(5)]
    for width in 128, 64:
        layers += [nn.Upsample(scale_factor=2), *_normed(width, width // 2, 3), nn.ReLU()]
    return nn.Sequential(*layers, *_conv(32, 3, 9))
