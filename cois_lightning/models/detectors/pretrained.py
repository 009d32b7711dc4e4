"""A pretrained COCO detector as the source of regions, without fine-tuning."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.features import Feature
from cois_lightning.models.detectors import Detector
from cois_lightning.models.detectors.coco import COCO_NAMES, CocoDetector
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.structures import Regions

ClassGrouping = Mapping[str, Sequence[str]]
"""For each output class, the COCO and VOC class names that it includes."""

_DROPPED_LABEL = -1


class PretrainedDetector(Detector):
    """A detector that takes its boxes from a COCO network and its feature map from a trunk.

    Attributes:
        proposer: The COCO network.
        regroup: Maps COCO's labels to `classes`.
    """

    def __init__(
        self, trunk: Backbone, proposer: CocoDetector, grouping: ClassGrouping | None
    ) -> None:
        """Initialize the detector, and truncate `trunk` at its feature map.

        Args:
            trunk: The backbone to pool from. It is not trained.
            proposer: The COCO network.
            grouping: The output classes, or `None` for all of COCO's.
        """
        super().__init__()
        self.trunk = trunk
        self.proposer = proposer
        self.regroup = ClassRemap(grouping)
        self.classes = self.regroup.classes
        trunk.cut_at_map()

    def detections(self) -> Feature:
        """Return the COCO network's detections, with their classes remapped."""
        return Feature("boxes", self.regroup, (self.proposer.detections(),))


class ClassRemap(nn.Module):
    """Map COCO's labels to groups of classes, and drop the boxes that belong to no group.

    Attributes:
        classes: The names of the groups.
        label_map: The group index for each index of `COCO_NAMES`, or -1.
    """

    def __init__(self, grouping: ClassGrouping | None) -> None:
        """Build the mapping.

        Args:
            grouping: The output classes, or `None` for one group per COCO class.

        Raises:
            UserError: If `grouping` includes no COCO class.
        """
        super().__init__()
        if not grouping:
            grouping = {name: [name] for name in COCO_NAMES[1:] if name != "N/A"}
        group_by_name: dict[str, int] = {}
        for group_index, names in enumerate(grouping.values()):
            group_by_name |= dict.fromkeys(names, group_index)
        self.classes = list(grouping)
        self.label_map = [group_by_name.get(name, _DROPPED_LABEL) for name in COCO_NAMES]
        if max(self.label_map) == _DROPPED_LABEL:
            raise UserError(
                f"detector.classes is {grouping}, which has no COCO name, so no box would be "
                "detected. Add a name such as person or dog."
            )

    def forward(self, detections: Tensor) -> Tensor:
        """Remap the labels of a batch.

        Args:
            detections: Packed regions with COCO's labels, `(batch, boxes, 6)`.

        Returns:
            Packed regions of the same shape, by descending score. Dropped rows are zero.
        """
        boxes, scores, coco_labels = Regions.unpack(detections)
        labels = torch.tensor(self.label_map, device=detections.device)[coco_labels]
        scores = scores * (labels != _DROPPED_LABEL)
        order = scores.argsort(descending=True, stable=True)
        return Regions(boxes, scores, labels).pack().take_along_dim(order[..., None], dim=-2)
