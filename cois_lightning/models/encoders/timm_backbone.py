"""Any of timm's networks as a `Backbone`."""

import copy
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.models.encoders.backbone import Backbone, Normalize
from cois_lightning.models.layers.vit import ToFeatureMap

# The members of timm's `VisionTransformer` that come before and after its blocks.
_EMBED_MEMBERS = ("patch_embed", "cls_token", "reg_token", "pos_embed", "pos_drop", "norm_pre")
_POOL_MEMBERS = ("norm", "attn_pool", "fc_norm", "head_drop", "head")


class TimmBackbone(Backbone):
    """A timm network without its classifier.

    A plain vision transformer has the layers `embed`, `block1` to `blockN`, and `pool`. Any other
    network has `body` and `pool`.
    """

    cache_key_exclude = ("_network",)  # `layers` holds all of its submodules that run

    def __init__(
        self, name: str, weights: str, train_from: str | None = "none", size: int | None = None
    ) -> None:
        """Build the network.

        Args:
            name: The name in timm, with its tag, such as `resnet50.a1_in1k`. It determines the
                normalization and the default `size`.
            weights: A source, as for `Weights`, in timm's layout.
            train_from: The first trainable layer's name, `all`, or `none`.
            size: Side of the input image, in pixels.

        Raises:
            UserError: If timm doesn't know the architecture or the tag in `name`.
        """
        if not timm.is_model(name):
            raise UserError(f"timm has no network '{name}'. timm.list_pretrained() lists them.")
        try:
            config = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
        except RuntimeError as error:
            raise UserError(
                f"timm has no weights '{name}'. timm.list_pretrained() lists them."
            ) from error
        assert config
        size = size or config.input_size[-1]
        network = self._create_network(name, {"img_size": size} if config.fixed_input_size else {})
        normalize = Normalize(config.mean, config.std)
        if type(network) is timm.models.VisionTransformer:
            layers = _split_transformer(network, normalize)
        else:
            layers = _split_body_and_pool(network, normalize, size)
        timm_keys = {tensor: key for key, tensor in network.state_dict(keep_vars=True).items()}
        state = nn.ModuleDict(layers).state_dict(keep_vars=True)
        self._published_keys = {f"layers.{key}": timm_keys[tensor] for key, tensor in state.items()}
        self._network = (network,)  # in a tuple, so that its submodules aren't registered twice
        self.map_layer = "grid"
        self.channels = network.num_features
        self.width = network.num_classes or network.head_hidden_size
        super().__init__(layers, size, weights, train_from)

    def load_published_state(self) -> dict[str, Tensor]:
        """Load timm's tensors, with any position embeddings resized for the input size."""
        (network,) = self._network
        tensors = self.weights.load_tensors()
        if isinstance(network, timm.models.VisionTransformer):
            tensors = timm.models.vision_transformer.checkpoint_filter_fn(tensors, network)
        return {key: tensors[timm_key] for key, timm_key in self._published_keys.items()}

    def cut_at_map(self) -> nn.Sequential:
        """Replace `pool` with a layer `grid` that outputs a feature map, and return `pool`."""
        (network,) = self._network
        removed_layers = self.layers[-1:]
        self.layers = self.layers[:-1]
        prefix_token_count = getattr(network, "num_prefix_tokens", 0)
        is_channels_last = getattr(network, "output_fmt", "NCHW") == "NHWC"
        self.layers.add_module("grid", ToFeatureMap(prefix_token_count, is_channels_last))
        return removed_layers

    def _create_network(self, name: str, options: dict[str, Any]) -> Any:
        """Create timm's network, randomly initialized and without its last linear layer."""
        return timm.create_model(name, num_classes=0, **options)


class ClipBackbone(TimmBackbone):
    """CLIP's image encoder, including its projection into the joint image-text space."""

    def _create_network(self, name: str, options: dict[str, Any]) -> Any:
        """Create timm's network with its last linear layer, which is the projection."""
        return timm.create_model(name, **options)


class _NetworkSegment(nn.Module):
    """A layer that calls some methods of a network, and registers only the members that they use.

    Attributes:
        network: A shallow copy of the network, without its other submodules and tensors.
    """

    def __init__(
        self, network: nn.Module, method_names: Sequence[str], member_names: Sequence[str]
    ) -> None:
        """Copy `network`, keeping the submodules, parameters and buffers in `member_names`."""
        super().__init__()
        self.method_names = list(method_names)
        self.network = copy.copy(network)
        for registry_name in ("_modules", "_parameters", "_buffers"):
            members = {
                name: member
                for name, member in getattr(network, registry_name).items()
                if name in member_names or member is None
            }
            setattr(self.network, registry_name, members)

    def forward(self, activations: Tensor) -> Tensor:
        """Apply the methods in order. The shapes are those of the network's methods."""
        for method_name in self.method_names:
            activations = getattr(self.network, method_name)(activations)
        return activations


def _split_transformer(network: Any, normalize: Normalize) -> dict[str, nn.Module]:
    """Split timm's `VisionTransformer` into the layers `embed`, `block1` to `blockN` and `pool`."""
    embed = _NetworkSegment(network, ("patch_embed", "_pos_embed", "norm_pre"), _EMBED_MEMBERS)
    blocks = {f"block{number}": block for number, block in enumerate(network.blocks, start=1)}
    pool = _NetworkSegment(network, ("norm", "forward_head"), _POOL_MEMBERS)
    return {"embed": nn.Sequential(normalize, embed), **blocks, "pool": pool}


def _split_body_and_pool(network: Any, normalize: Normalize, size: int) -> dict[str, nn.Module]:
    """Split a timm network into the layers `body`, which normalizes first, and `pool`.

    One forward pass on a blank image of side `size` finds the submodules that `forward_head` calls.
    They form `pool`, and all other members form `body`.
    """
    pool_members: list[str] = []
    with torch.no_grad():
        features = network.eval().forward_features(torch.zeros(1, 3, size, size))
        hooks = [
            child.register_forward_pre_hook(lambda *_, name=name: pool_members.append(name))
            for name, child in network.named_children()
        ]
        network.forward_head(features)
    for hook in hooks:
        hook.remove()
    all_members = (*network._modules, *network._parameters, *network._buffers)
    body_members = [name for name in all_members if name not in pool_members]
    body = _NetworkSegment(network, ["forward_features"], body_members)
    pool = _NetworkSegment(network, ["forward_head"], pool_members)
    return {"body": nn.Sequential(normalize, body), "pool": pool}
