"""Low-rank adaptation (LoRA) of linear layers, and the form in which adapters are saved.

An adapter adds `B @ A` to a frozen weight, and only `A` and `B` are trained. PEFT provides the
layers for training. A saved model holds the two factors, which are merged into the weight when it
is loaded, so prediction neither imports PEFT nor runs any additional layer.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import gelu

_BASE_LAYER_INFIX = ".base_layer."
_DOWN_SUFFIX = ".lora_A.default.weight"  # of `A`, which is `(rank, inputs)`
_UP_SUFFIX = ".lora_B.default.weight"  # of `B`, which is `(outputs, rank)`


def inject_adapters(module: nn.Module, layer_names: Iterable[str], rank: int) -> None:
    """Add an adapter to linear layers, and freeze all other parameters of `module`.

    The output is unchanged until the adapters are trained.

    Args:
        module: The network, which is modified in place.
        layer_names: The qualified names of linear layers in `module`.
        rank: The inner dimension of each adapter.
    """
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds to import

    layer_names = list(layer_names)
    # With lora_alpha equal to the rank, the update is B @ A without a scale factor.
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layer_names)
    inject_adapter_in_model(config, module)
    for name in layer_names:
        adapted_layer: Any = module.get_submodule(name)
        if getattr(adapted_layer.base_layer, "has_gelu", False):
            # The activation must follow the sum of the base layer and its adapter.
            adapted_layer.base_layer.has_gelu = False
            adapted_layer.register_forward_hook(_apply_gelu_to_output)


def get_unwrapped_state(module: nn.Module) -> dict[str, Tensor]:
    """Get a state dict in which adapted layers have the keys that they had without adapters.

    Args:
        module: A network, with or without adapters.

    Returns:
        Its tensors, including the factors of any adapters.
    """
    state = module.state_dict()
    return {key.replace(_BASE_LAYER_INFIX, "."): tensor for key, tensor in state.items()}


def merge_adapters(
    state: Mapping[str, Tensor], base_state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Replace each adapter's factors with the adapted weight.

    Args:
        state: All or part of a result of `get_unwrapped_state`.
        base_state: Supplies the frozen weights that `state` lacks.

    Returns:
        A state dict for the network without adapters. Factors that fit no weight are left in it.
    """
    merged_state = dict(state)
    layer_names = [key.removesuffix(_DOWN_SUFFIX) for key in state if key.endswith(_DOWN_SUFFIX)]
    for name in layer_names:
        weight_key = f"{name}.weight"
        weight = state.get(weight_key, base_state.get(weight_key))
        if weight is None or name + _UP_SUFFIX not in state:
            continue
        down_factor = merged_state.pop(name + _DOWN_SUFFIX)
        up_factor = merged_state.pop(name + _UP_SUFFIX)
        merged_state[weight_key] = weight.addmm(up_factor, down_factor)
    return merged_state


def _apply_gelu_to_output(_layer: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Return GELU of a layer's output, in the approximation of `FusedLinear`, as a forward hook."""
    return gelu(output, approximate="tanh")
