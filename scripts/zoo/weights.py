"""Random weights under which a comparison of outputs means something."""

import torch
from torch import nn


@torch.no_grad()
def randomize(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Leave no parameter uniform, and keep the activations for `inputs` near unit size.

    A kernel that dropped a bias of zeros or a scale of ones would pass any check.
    """
    for name, parameter in model.named_parameters():
        if (parameter == parameter.flatten()[0]).all():
            is_scale = name.endswith(("weight", "gamma", "scale"))
            parameter.normal_(1.0 if is_scale else 0.0, 0.1)
    hooks = [layer.register_forward_pre_hook(_fit_norm) for layer in _layers(model, nn.BatchNorm2d)]
    hooks += [layer.register_forward_hook(_fit_convolution) for layer in _layers(model, nn.Conv2d)]
    if hooks:
        model(*inputs)
    for hook in hooks:
        hook.remove()


def _layers(model: nn.Module, kind: type[nn.Module]) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, kind)]


def _fit_norm(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1 * variance.mean())
    # Centred on the bend of their activations, deep random networks are chaotic, and magnify rounding errors.
    norm.bias.normal_(1.0, 0.3)


def _fit_convolution(convolution: nn.Conv2d, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    size = output.square().mean().sqrt()
    for parameter in convolution.parameters():
        parameter /= size
    return output / size
