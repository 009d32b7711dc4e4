"""A dataset's box annotations as detections: the upper bound of a detector trained on them."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.ops import box_area

from cois_lightning.errors import UserError
from cois_lightning.models.detectors import Detector
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.structures import Regions


class AnnotatedBoxes(Detector):
    """A detector that returns the ground-truth boxes of a dataset's images, the largest first.

    The boxes are not saved with a model, so a loaded model can't predict.
    """

    def __init__(self, trunk: Backbone, classes: Sequence[str]) -> None:
        """Initialize a detector without boxes, and truncate `trunk` at its feature map.

        Args:
            trunk: The backbone to pool from.
            classes: The names of the object classes.
        """
        super().__init__()
        self.trunk = trunk
        self.classes = list(classes)
        self._packed_regions: Tensor | None = None
        trunk.cut_at_map()

    def set_annotations(self, packed_regions: Tensor) -> None:
        """Store the boxes of a dataset. Their scores are equal, so they are ranked by area.

        Args:
            packed_regions: `(images, boxes, 6)`, by dataset index, padded with rows of zeros.
        """
        areas = box_area(Regions.unpack(packed_regions).boxes)
        box_indices = areas.argsort(dim=1, descending=True, stable=True)
        self._packed_regions = packed_regions.take_along_dim(box_indices[..., None], dim=1)

    def detections(self) -> Tensor:
        """Return the packed regions of all images of the dataset, `(images, boxes, 6)`.

        Raises:
            UserError: If there are no boxes, as in a loaded model.
        """
        if self._packed_regions is None:
            raise UserError(
                "This model was trained with detector=annotations. Its regions are its dataset's "
                "own boxes, so it can't score new images. Train it with detector=faster_rcnn to "
                "get a model that can."
            )
        return self._packed_regions
