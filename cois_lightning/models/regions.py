"""The region branch, which selects an image's regions and pools a vector for each."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from cois_lightning.errors import UserError
from cois_lightning.features import Column, Feature
from cois_lightning.models.detectors import Detector
from cois_lightning.models.fit_context import FitContext, has_fit
from cois_lightning.structures import Batch, Regions


class DetectedRegions(nn.Module):
    """The highest-scoring boxes of a detector, pooled from the feature map of its trunk.

    The detector is frozen and receives the unaugmented image, so its outputs are cached exactly.

    Attributes:
        detector: The frozen detector.
        count: Number of regions per image.
        channels: Size of one region's features.
        best: The `SoftNMS` that selects the regions from the detections.
        pool: A wrapper that applies the pooling to packed regions.
    """

    def __init__(
        self, detector: Detector, pooling: nn.Module, count: int = 5, min_score: float = 0.05
    ) -> None:
        """Initialize the branch, and freeze `detector`.

        Args:
            detector: The source of boxes and of the feature map.
            pooling: Maps feature maps and `Regions` to `(batch, count, channels)`.
            count: Number of regions per image.
            min_score: Detections with a lower score are discarded.

        Raises:
            UserError: If `count` is less than 1.
        """
        super().__init__()
        if count < 1:
            raise UserError(f"regions.count is {count}, and it must be at least 1.")
        detector.freeze()
        self.detector = detector
        self.count = count
        self.channels = detector.trunk.channels
        self.best = SoftNMS(count, min_score)
        self.pool = _PackedRegionPooling(pooling)

    @property
    def classes(self) -> list[str]:
        """The detector's class names, which the regions' labels index."""
        return self.detector.classes

    def get_sources(self) -> dict[str, Column]:
        """Declare the inputs of `forward`.

        Returns:
            The packed `regions`, and either the `pooled` features or, if those can't be cached,
            the feature `maps`.
        """
        feature_maps = self.detector.trunk.source()
        detections = self.detector.detections()
        if isinstance(detections, Tensor):  # not computed from pixels, so they have no cache key
            return {"regions": self.best(detections), "maps": feature_maps}
        regions = Feature("regions", self.best, (detections,))
        if self._is_pooling_trainable:
            return {"regions": regions, "maps": feature_maps}
        return {"regions": regions, "pooled": Feature("pooled", self.pool, (feature_maps, regions))}

    def fit(self, context: FitContext) -> None:
        """Fit the detector and then the pooling, if they have a `fit` method.

        Args:
            context: The fold's training data.
        """
        detector: Any = self.detector
        if has_fit(detector):
            detector.fit(context)
        pooling = self.pool.pooling
        if has_fit(pooling):
            regions = Regions.unpack(context.read(self.get_sources()["regions"]))
            feature_maps = context.read(detector.trunk.source())
            pooling.fit(feature_maps, regions, context)

    def forward(self, batch: Batch) -> tuple[Tensor, Regions]:
        """Compute the region features of a batch.

        Args:
            batch: The values of `get_sources()`, by name.

        Returns:
            The features, `(batch, count, channels)`, and the regions that they describe.
        """
        packed_regions = batch["regions"]
        features = self.pool(batch["maps"], packed_regions) if "maps" in batch else batch["pooled"]
        return features, Regions.unpack(packed_regions)

    @property
    def _is_pooling_trainable(self) -> bool:
        """Whether the pooling has trainable parameters, so that its output can't be cached."""
        return any(parameter.requires_grad for parameter in self.pool.parameters())


class SoftNMS(nn.Module):
    """Select boxes by score, discounted by their IoU with earlier selections (Bodla et al.)."""

    def __init__(self, count: int = 5, min_score: float = 0.05) -> None:
        """Initialize the selection.

        Args:
            count: Number of boxes to select per image.
            min_score: Boxes with a lower score are discarded.
        """
        super().__init__()
        self.count = count
        self.min_score = min_score

    def forward(self, detections: Tensor) -> Tensor:
        """Select the boxes of a batch.

        Args:
            detections: Packed regions, `(batch, detections, 6)`.

        Returns:
            Packed regions, `(batch, count, 6)`, in order of selection and with their undiscounted
            scores. Unfilled rows are zero.
        """
        is_confident = Regions.unpack(detections).scores >= self.min_score
        detections = detections * is_confident[..., None]
        scores = Regions.unpack(detections).scores
        selections = []
        for _ in range(self.count):
            top_score, top_index = scores.max(dim=1, keepdim=True)
            selection = detections.take_along_dim(top_index[..., None], dim=1)
            selection = selection * (top_score > 0)[..., None]
            selections.append(selection)
            ious = box_iou(selection[..., :4], detections[..., :4])[:, 0].nan_to_num()
            scores = (scores * (1 - ious)).scatter(1, top_index, 0)
        return torch.cat(selections, dim=1)


class _PackedRegionPooling(nn.Module):
    """An adapter that lets a pooling take packed regions, as the module of a `Feature` must."""

    def __init__(self, pooling: nn.Module) -> None:
        """Wrap `pooling`, which takes feature maps and `Regions`."""
        super().__init__()
        self.pooling: Any = pooling

    def forward(self, feature_maps: Tensor, packed_regions: Tensor) -> Tensor:
        """Pool `(batch, regions, 6)` packed regions to `(batch, regions, channels)`."""
        return self.pooling(feature_maps, Regions.unpack(packed_regions))
