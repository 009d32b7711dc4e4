"""Assign a learning rate to each trainable parameter, with optional layer-wise decay."""

from collections import defaultdict
from typing import Any

from torch import nn

from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.models.weights import PretrainedModule


def make_parameter_groups(
    module: nn.Module, lr: float, head_lr: float, layer_decay: float | None = None
) -> list[dict[str, Any]]:
    """Group the trainable parameters by learning rate, for an optimizer.

    Args:
        module: The task or the model.
        lr: The learning rate of the parameters of pretrained modules, their adapters included.
        head_lr: The learning rate of all other parameters.
        layer_decay: The factor by which `lr` shrinks from each trainable layer of a backbone to
            the one before it. With None, all layers have `lr`.

    Returns:
        The pretrained groups from the top layer down, and then the group of `head_lr`. The first
        and the last are present even if they are empty.
    """
    depths = _get_pretrained_depths(module)
    parameters_by_depth: dict[int, list[nn.Parameter]] = defaultdict(list, {0: []})
    new_parameters = []
    for parameter in module.parameters():
        if not parameter.requires_grad:
            continue
        if parameter in depths:
            parameters_by_depth[depths[parameter] if layer_decay else 0].append(parameter)
        else:
            new_parameters.append(parameter)
    groups = [
        {"params": parameters, "lr": lr * (layer_decay or 1) ** depth}
        for depth, parameters in sorted(parameters_by_depth.items())
    ]
    return [*groups, {"params": new_parameters, "lr": head_lr}]


def _get_pretrained_depths(module: nn.Module) -> dict[nn.Parameter, int]:
    """Map each pretrained parameter to the number of trainable layers after its own layer."""
    depths: dict[nn.Parameter, int] = {}
    for submodule in module.modules():
        if isinstance(submodule, PretrainedModule):
            depths |= dict.fromkeys(submodule.parameters(), 0)
        if isinstance(submodule, Backbone):
            trainable_layers = [layer for layer in submodule.layers if _is_trainable(layer)]
            for depth, layer in enumerate(reversed(trainable_layers)):
                depths |= dict.fromkeys(layer.parameters(), depth)
    return depths


def _is_trainable(layer: nn.Module) -> bool:
    """Return whether any parameter of `layer` requires a gradient."""
    return any(parameter.requires_grad for parameter in layer.parameters())
