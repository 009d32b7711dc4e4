"""Random boxes, the control condition for a detector."""

import torch
import xxhash
from torch import Tensor, nn

from cois_lightning.features import Feature, Pixels
from cois_lightning.models.detectors import Detector
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.structures import Regions

_BOX_COUNT = 20
# A box's width and height are uniform between 0.2 and 0.8 of the image's.
_MIN_SIDE = 0.2
_SIDE_RANGE = 0.6


class RandomBoxes(Detector):
    """A detector whose boxes are unrelated to the image's content.

    Attributes:
        draw: The module that samples the boxes.
    """

    def __init__(self, trunk: Backbone, seed: int = 0) -> None:
        """Initialize the detector, and truncate `trunk` at its feature map.

        Args:
            trunk: The backbone to pool from.
            seed: Seeds the boxes, together with each image's pixels.
        """
        super().__init__()
        self.trunk = trunk
        self.classes = ["random"]
        self.draw = _BoxSampler(seed)
        trunk.cut_at_map()

    def detections(self) -> Feature:
        """Return the random boxes as a feature."""
        return Feature("boxes", self.draw, (Pixels(self.trunk.size),))


class _BoxSampler(nn.Module):
    """Sample boxes with a seed that depends on the pixels, so that an image's boxes repeat."""

    def __init__(self, seed: int) -> None:
        """Store the seed of the pixels' hash."""
        super().__init__()
        self.seed = seed

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, 20, 6)` packed regions."""
        packed_regions = []
        for image in pixels.cpu():
            image_seed = xxhash.xxh32_intdigest(image.contiguous().numpy().tobytes(), self.seed)
            generator = torch.Generator().manual_seed(image_seed)
            size_draws, position_draws = torch.rand(2, _BOX_COUNT, 2, generator=generator)
            sizes = _MIN_SIDE + _SIDE_RANGE * size_draws
            top_left = position_draws * (1 - sizes)
            boxes = torch.cat([top_left, top_left + sizes], dim=1)
            regions = Regions(boxes, scores=torch.ones(_BOX_COUNT), labels=torch.zeros(_BOX_COUNT))
            packed_regions.append(regions.pack())
        return torch.stack(packed_regions).to(pixels.device)
