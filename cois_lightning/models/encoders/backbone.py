"""`Backbone`: a network as a sequence of named layers, frozen up to a configurable depth."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.features import Feature, Pixels, Source
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.layers.lora import inject_adapters
from cois_lightning.models.weights import PretrainedModule

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Normalize(nn.Module):
    """Standardize the channels of images whose values range from 0 to 255.

    Attributes:
        shift: `255 * mean`, of shape `(3, 1, 1)`. It is not saved.
        scale: `255 * std`, of shape `(3, 1, 1)`. It is not saved.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        """Initialize the transform.

        Args:
            mean: The RGB means, on a scale from 0 to 1.
            std: The RGB standard deviations, on the same scale.
        """
        super().__init__()
        self.mean = tuple(mean)
        self.std = tuple(std)
        shift, scale = 255 * torch.tensor([self.mean, self.std])[..., None, None]
        self.register_buffer("shift", shift, persistent=False)
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, height, width)` images to channels-last floats of that shape."""
        return (pixels.contiguous(memory_format=torch.channels_last) - self.shift) / self.scale


class Backbone(Encoder, PretrainedModule):
    """The base class of networks that serve as the global encoder or as a detector's trunk.

    Attributes:
        layers: The named layers, in order.
        size: Side of the input image, in pixels.
        frozen_depth: Number of leading layers that are frozen.
        map_layer: The layer whose feature map regions are pooled from.
        channels: Number of channels of that feature map.
        detail_layer: An earlier layer whose feature map has twice the resolution, if any.
        detail_channels: Number of channels of that feature map, or 0.
    """

    map_layer: str
    channels: int
    detail_layer: str | None = None
    detail_channels = 0
    cache_key_exclude = ("weights",)  # the loaded tensors are hashed, whatever their source
    _has_adapters = False

    def __init__(
        self, layers: dict[str, nn.Module], size: int, weights: str, train_from: str | None
    ) -> None:
        """Freeze the leading layers, and load the pretrained weights.

        Args:
            layers: The layers by name, in order. The first takes uint8 images.
            size: Side of the input image, in pixels.
            weights: A source, as for `Weights`.
            train_from: The first trainable layer's name, `all`, or `none`. `None` means `none`.

        Raises:
            UserError: If `train_from` is unknown, or `weights` don't match the architecture.
        """
        super().__init__(weights)
        self.size = size
        self.layers = nn.Sequential(OrderedDict(layers))
        layer_indices = {name: index for index, name in enumerate(layers)}
        frozen_depths = {"all": 0, **layer_indices, "none": len(layers)}
        first_trained = train_from or "none"
        if first_trained not in frozen_depths:
            raise make_unknown_choice_error("layer to train from", train_from, frozen_depths)
        self.frozen_depth = frozen_depths[first_trained]
        self.layers[: self.frozen_depth].requires_grad_(False)
        if not self.weights.is_random:
            self._load_pretrained()

    @property
    def layer_names(self) -> list[str]:
        """The names of all layers, in order."""
        return [name for name, _ in self.layers.named_children()]

    @property
    def trained_layers(self) -> list[str]:
        """The names of the layers that are not frozen."""
        names = self.layer_names[self.frozen_depth :]
        return list(filter(_is_block, names)) if self._has_adapters else names

    def add_lora(self, rank: int) -> None:
        """Train LoRA adapters in the trainable transformer blocks, and no pretrained weight.

        Args:
            rank: The inner dimension of the adapter of each linear layer.

        Raises:
            UserError: If no transformer block is trainable.
        """
        trainable_layers = self.layers[self.frozen_depth :]
        linear_names = [
            name
            for name, module in trainable_layers.named_modules()
            if _is_block(name) and isinstance(module, nn.Linear)
        ]
        if not linear_names:
            raise UserError(
                f"lora_rank={rank} needs trainable transformer blocks, and this encoder trains "
                f"{', '.join(self.trained_layers) or 'no layer'}. Choose a vision transformer, "
                "such as encoder=siglip2_base, with train_from=all or the name of a block. Or set "
                "lora_rank=null."
            )
        inject_adapters(trainable_layers, linear_names, rank)
        self._has_adapters = True

    def source(self, augmented: bool = False) -> Source:
        """Declare the input of `forward`.

        Args:
            augmented: Whether the input will be augmented.

        Returns:
            The cacheable output of the frozen layers. With augmentation, or with no frozen layer,
            the pixels.
        """
        # `cut_at_map` can leave fewer layers than `frozen_depth`.
        depth = 0 if augmented else min(self.frozen_depth, len(self.layers))
        return self._make_source(depth)

    def get_frozen_source(self, layer_name: str) -> Source | None:
        """Declare a frozen layer's output as a cacheable source.

        Args:
            layer_name: One of `layer_names`.

        Returns:
            The source, or `None` if the layer is trainable.
        """
        depth = self.layer_names.index(layer_name) + 1
        return self._make_source(depth) if depth <= self.frozen_depth else None

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute the last layer's output.

        Args:
            inputs: A batch of the values of `source()`, as for `forward_layers`.

        Returns:
            `(batch, width)` or, after `cut_at_map`, a map of shape `(batch, channels, rows,
            columns)`.
        """
        activations = list(self.forward_layers(inputs).values())
        return activations[-1] if activations else inputs

    def forward_layers(self, inputs: Tensor) -> dict[str, Tensor]:
        """Run the layers that `inputs` has not passed through yet.

        Args:
            inputs: uint8 images, `(batch, 3, size, size)`, on which all layers run. Any other dtype
                is taken as the output of the frozen layers, and only the trainable layers run.

        Returns:
            The output of each layer that ran, by name and in order.
        """
        start = 0 if inputs.dtype == torch.uint8 else self.frozen_depth
        activations = {}
        for name, layer in list(self.layers.named_children())[start:]:
            inputs = layer(inputs)
            activations[name] = inputs
        return activations

    def cut_at_map(self) -> nn.Sequential:
        """Remove the layers after `map_layer`, so that `forward` returns a feature map.

        Returns:
            The removed layers.
        """
        depth = self.layer_names.index(self.map_layer) + 1
        removed_layers = self.layers[depth:]
        self.layers = self.layers[:depth]
        return removed_layers

    def freeze(self) -> None:
        """Freeze all layers, and switch to evaluation mode."""
        self.frozen_depth = len(self.layers)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, except that frozen layers stay in evaluation mode."""
        super().train(mode)
        self.layers[: self.frozen_depth].eval()
        return self

    def _make_source(self, depth: int) -> Source:
        """Declare the output of the first `depth` layers as a `Feature`, or `Pixels` for depth 0.

        The chain of features is split at each feature map, so that a trunk and an encoder with
        equal weights share the computation of that map.
        """
        if depth == 0:
            return Pixels(self.size)
        *earlier_names, name = self.layer_names[:depth]
        start = 0
        for index, earlier_name in enumerate(earlier_names):
            if earlier_name in (self.detail_layer, self.map_layer):
                start = index + 1
        inputs = (self._make_source(start),)
        return Feature(name, self.layers[start:depth], inputs, reusable=name == self.map_layer)

    def _load_pretrained(self) -> None:
        """Replace every tensor of `state_dict` with the published one, cast to the same dtype.

        Raises:
            UserError: If a tensor is missing from the weights, or has another shape.
        """
        try:
            published = self.load_published_state()
            state = {
                key: published[key].to(value.dtype) for key, value in self.state_dict().items()
            }
            self.load_state_dict(state, assign=True)
        except (KeyError, RuntimeError) as error:
            raise self._make_weights_mismatch_error() from error


def _is_block(layer_name: str) -> bool:
    """Return whether `layer_name` names a transformer block, or a module inside one."""
    return layer_name.startswith("block")
