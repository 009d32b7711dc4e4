"""A network small enough to train from scratch on the demo dataset, on a laptop."""

from torch import nn

from cois_lightning.models.encoders.backbone import Backbone, Normalize
from cois_lightning.models.layers.deterministic import GlobalMaxPool
from cois_lightning.models.weights import RANDOM_WEIGHTS


class Tiny(Backbone):
    """The stages `conv1` to `conv3`, with a total stride of 8, and a global maximum, `pool`.

    It has no pretrained weights.
    """

    map_layer = "conv3"

    def __init__(self, train_from: str | None = "all", size: int = 96, channels: int = 64) -> None:
        """Build the network.

        Args:
            train_from: The first trainable layer's name, `all`, or `none`.
            size: Side of the input image, in pixels.
            channels: Number of channels of the last stage. Each earlier stage has half as many.
        """
        conv1_channels = channels // 4
        conv2_channels = channels // 2
        layers: dict[str, nn.Module] = {
            "conv1": nn.Sequential(Normalize(), *_make_conv_block(3, conv1_channels, stride=2)),
            "conv2": nn.Sequential(
                *_make_conv_block(conv1_channels, conv2_channels, stride=2),
                *_make_conv_block(conv2_channels, conv2_channels),
            ),
            "conv3": nn.Sequential(
                *_make_conv_block(conv2_channels, channels, stride=2),
                *_make_conv_block(channels, channels),
            ),
            "pool": GlobalMaxPool(),
        }
        self.channels = channels
        self.width = channels
        super().__init__(layers, size, RANDOM_WEIGHTS, train_from)


def _make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    """Build a 3 by 3 convolution, a group norm and a ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return [convolution, nn.GroupNorm(min(4, out_channels), out_channels), nn.ReLU()]
