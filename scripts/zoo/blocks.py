"""Ways to put modules together."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Concat(nn.ModuleList):
    """Gives each branch the same input, and joins their channels."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from one tensor to one tensor."""

    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def conv_norm(
    activation: type[nn.Module], inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def pyramid_pooling() -> nn.Module:
    return Concat([nn.Identity(), *(nn.MaxPool2d(size, 1, size // 2) for size in (5, 9, 13))])


def join_upsampled(coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    return torch.cat([nn.functional.interpolate(coarse, scale_factor=2), fine], 1)
