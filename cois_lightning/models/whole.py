"""An adapter that trains any `nn.Module` image classifier as a method."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from cois_lightning.features import Pixels
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.encoders.backbone import IMAGENET_MEAN, IMAGENET_STD, Normalize
from cois_lightning.models.fusion import Concatenation
from cois_lightning.models.sentiment import SentimentModel


class WholeNetwork(SentimentModel):
    """A custom network from images to logits, trained end to end.

    The network takes the encoder's slot. The fusion and the head pass its logits on unchanged.
    """

    def __init__(
        self,
        classes: Sequence[str],
        module: Callable[..., nn.Module],
        size: int = 224,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        """Build the network.

        Args:
            classes: The class names.
            module: Factory that takes the number of classes as the keyword `classes`. Its result
                maps normalized `(batch, 3, size, size)` images to `(batch, classes)` logits.
            size: Side of the input image, in pixels.
            mean: The RGB means for normalization, on a scale from 0 to 1.
            std: The RGB standard deviations for normalization, on the same scale.
        """
        network = nn.Sequential(Normalize(mean, std), module(classes=len(classes)))
        encoder = _NetworkEncoder(network, size, len(classes))
        identity_fusion = partial(Concatenation, normalize=False)
        super().__init__(classes, identity_fusion, nn.Identity, encoder)


class _NetworkEncoder(Encoder):
    """An encoder that applies a fully trainable network to pixels."""

    def __init__(self, network: nn.Module, size: int, width: int) -> None:
        """Wrap `network`, which maps images of side `size` to `width` values."""
        super().__init__()
        self.network = network
        self.size = size
        self.width = width

    @property
    def trained_layers(self) -> list[str]:
        """The single name `all`, since the network's layers are unknown."""
        return ["all"]

    def source(self, augmented: bool = False) -> Pixels:
        """Return the pixels at the network's input size."""
        return Pixels(self.size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, width)`."""
        return self.network(pixels)
