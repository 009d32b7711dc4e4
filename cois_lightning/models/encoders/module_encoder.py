"""An adapter that makes any `nn.Module` feature extractor the encoder of a model."""

import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.features import Pixels
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.encoders.backbone import Normalize
from cois_lightning.models.weights import RANDOM_WEIGHTS, PretrainedModule


class ModuleEncoder(Encoder, PretrainedModule):
    """Applies a network to images that are normalized with ImageNet's mean and deviation.

    The network trains at the learning rate of pretrained layers, and is saved in full.

    Args:
        network: Maps `(batch, 3, size, size)` float images to `(batch, width)` features.
        size: Side of the input image, in pixels.

    Raises:
        UserError: If the network's output has another number of dimensions.
    """

    def __init__(self, network: nn.Module, size: int = 224) -> None:
        super().__init__(RANDOM_WEIGHTS)
        self.normalize = Normalize()
        self.network = network
        self.size = size
        device = next(network.parameters(), torch.empty(0)).device
        with torch.no_grad():
            features = network.eval()(torch.zeros(1, 3, size, size, device=device))
        if features.ndim != 2:
            raise UserError(
                f"The encoder's output has the shape {tuple(features.shape)}, and must be "
                "(batch, width). Add a pooling layer and nn.Flatten()."
            )
        self.width = features.shape[1]

    @property
    def trained_layers(self) -> list[str]:
        """The single name `all` if any parameter is trainable, since the layers are unknown."""
        return ["all"] if any(parameter.requires_grad for parameter in self.parameters()) else []

    def source(self, augmented: bool = False) -> Pixels:
        """Return the pixels at the network's input size."""
        return Pixels(self.size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, width)`."""
        return self.network(self.normalize(pixels).contiguous())
