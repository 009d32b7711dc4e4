"""CaffeNet, the network of DeepSentiBank."""

import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.models.layers.deterministic import LocalResponseNorm
from cois_lightning.models.weights import RANDOM_WEIGHTS

_BGR_MEAN = (104.007, 116.669, 122.679)
_MIN_CROP_SIZE = 67  # for which pool5's output is 1 by 1
_POOL5_STRIDE = 32  # in pixels of the input


class CaffeNet(Backbone):
    """Caffe's AlexNet up to fc7, with grouped convolutions and with pooling before each LRN.

    The layers are `conv1` to `conv5`, `pool5`, `fc6` and `fc7`.
    """

    map_layer = "conv5"
    channels = 256

    def __init__(
        self,
        weights: str = RANDOM_WEIGHTS,
        train_from: str | None = "all",
        size: int = 256,
        crop: int = 227,
        hidden: int = 4096,
    ) -> None:
        """Build the network.

        Args:
            weights: `random`, or a file with Caffe's layer names, such as `conv1.weight`.
            train_from: The first trainable layer's name, `all`, or `none`.
            size: Side of the input image, in pixels.
            crop: Side of the crop that the network takes from the input image, in pixels.
            hidden: Width of fc6 and fc7.

        Raises:
            UserError: If `crop` is less than 67 or greater than `size`.
        """
        if not _MIN_CROP_SIZE <= crop <= size:
            raise UserError(
                f"encoder.crop is {crop}, and must be between {_MIN_CROP_SIZE} and "
                f"encoder.size, which is {size}."
            )
        pool5_side = (crop - _MIN_CROP_SIZE) // _POOL5_STRIDE + 1
        layers: dict[str, nn.Module] = {
            "conv1": nn.Sequential(_Preprocess(crop), nn.Conv2d(3, 96, 11, 4), *_make_pool_block()),
            "conv2": nn.Sequential(nn.Conv2d(96, 256, 5, padding=2, groups=2), *_make_pool_block()),
            "conv3": nn.Sequential(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
            "conv4": nn.Sequential(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
            "conv5": nn.Sequential(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU()),
            "pool5": nn.MaxPool2d(3, 2),
            "fc6": nn.Sequential(nn.Flatten(), nn.Linear(256 * pool5_side**2, hidden), nn.ReLU()),
            "fc7": nn.Sequential(nn.Dropout(0.5), nn.Linear(hidden, hidden), nn.ReLU()),
        }
        self.width = hidden
        super().__init__(layers, size, weights, train_from)

    def load_published_state(self) -> dict[str, Tensor]:
        """Load tensors with Caffe's names, such as `conv1.weight` for `layers.conv1.1.weight`."""
        tensors = self.weights.load_tensors()
        state = {}
        for key in self.state_dict():
            _, layer_name, _, parameter_name = key.split(".")
            state[key] = tensors[f"{layer_name}.{parameter_name}"]
        return state


class _Preprocess(nn.Module):
    """Crop, at random in training and otherwise at the center, and convert to centered BGR."""

    def __init__(self, crop_size: int) -> None:
        """Store the side of the crop, in pixels."""
        super().__init__()
        self.crop_size = crop_size

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, 3, crop_size, crop_size)`."""
        batch_size = len(pixels)
        device = pixels.device
        max_offset = pixels.shape[-1] - self.crop_size
        offsets = torch.full((2, batch_size), max_offset // 2, device=device)
        if self.training:
            offsets.random_(max_offset + 1)
        top, left = offsets
        all_crops = pixels.unfold(2, self.crop_size, 1).unfold(3, self.crop_size, 1)
        bgr = all_crops[torch.arange(batch_size, device=device), :, top, left].flip(1)
        mean = torch.tensor(_BGR_MEAN).to(device, non_blocking=True)
        return bgr.contiguous(memory_format=torch.channels_last) - mean[:, None, None]


def _make_pool_block() -> list[nn.Module]:
    """Build the ReLU, max pooling and LRN that follow conv1 and conv2."""
    return [nn.ReLU(), nn.MaxPool2d(3, 2), LocalResponseNorm()]
