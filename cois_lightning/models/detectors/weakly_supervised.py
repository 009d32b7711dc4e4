"""A weakly supervised detector: its regions come from image labels, and need not be objects."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, relu
from torchvision.ops import nms

from cois_lightning.features import Feature
from cois_lightning.models.detectors import Detector
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads.logistic import LogisticRegression
from cois_lightning.structures import Regions

_GRID_SIZE = 8  # windows start and end at multiples of 1/8 of the image's side
_WINDOW_SIDES = (2, 3, 4, 6, 8)  # in those multiples
_MAX_WINDOW_AREA = _GRID_SIZE**2 / 2
_MAX_DETECTIONS = 10
_NMS_IOU = 0.2


class WeaklySupervisedDetector(Detector):
    """A detector of the windows that most strongly support any class, such as a sky or a ruin.

    It uses class activation maps (Zhou et al., 2016): a linear classifier of a feature map's mean
    is also a classifier of each of its cells.

    Attributes:
        windows: Scores and selects the windows.
    """

    def __init__(self, trunk: Backbone) -> None:
        """Initialize an unfitted detector, and truncate `trunk` at its feature map.

        Args:
            trunk: The backbone whose feature map is classified and pooled.
        """
        super().__init__()
        self.trunk = trunk
        self.classes = ["evidence"]
        trunk.cut_at_map()
        self.windows = _WindowScorer(trunk.channels)

    def fit(self, context: FitContext) -> None:
        """Fit a logistic regression on the spatial means of the feature maps.

        Args:
            context: The fold's training data.
        """
        means = context.read(Feature("mean", _GlobalAveragePool(), (self.trunk.source(),)))
        classifier = LogisticRegression(means.shape[1], len(context.targets.classes))
        classifier.fit(means, context)
        self.windows.weight = classifier.weight - classifier.weight.mean(dim=0)
        self.windows.centre = means.mean(dim=0)

    def detections(self) -> Feature:
        """Return the selected windows as a feature."""
        return Feature("boxes", self.windows, (self.trunk.source(),))


class _GlobalAveragePool(nn.Module):
    """The spatial mean of a feature map, in float32."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Map `(batch, channels, height, width)` to `(batch, channels)`."""
        return feature_maps.float().mean(dim=(2, 3))


class _WindowScorer(nn.Module):
    """Score a fixed set of windows on class activation maps, and select among them by NMS.

    Attributes:
        weight: The classifier's weight, centered over the classes, `(classes, channels)`.
        centre: The mean feature vector of the training images, `(channels,)`.
        boxes: The windows, as `x1, y1, x2, y2` in eighths of the image's side.
    """

    weight: Tensor
    centre: Tensor

    def __init__(self, channels: int) -> None:
        """Enumerate the windows, and allocate buffers for a feature map of `channels` channels."""
        super().__init__()
        self.register_buffer("weight", torch.zeros(1, channels))
        self.register_buffer("centre", torch.zeros(channels))
        intervals = [
            (start, start + side)
            for side in _WINDOW_SIDES
            for start in range(_GRID_SIZE - side + 1)
        ]
        self.boxes = [
            (x1, y1, x2, y2)
            for x1, x2 in intervals
            for y1, y2 in intervals
            if (x2 - x1) * (y2 - y1) <= _MAX_WINDOW_AREA
        ]
        self.register_load_state_dict_pre_hook(_resize_weight)

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Select the best windows of `(batch, channels, height, width)` feature maps.

        Returns:
            `(batch, 10, 6)` rows as in `Regions.pack`. Scores are relative to the image's highest.
        """
        height, width = feature_maps.shape[2:]
        boxes = torch.tensor(self.boxes, device=feature_maps.device) / _GRID_SIZE
        with torch.autocast(feature_maps.device.type, enabled=False):
            centered = feature_maps.float() - self.centre[:, None, None]
            activation_maps = conv2d(centered, self.weight[..., None, None])
            row_coverage = _compute_coverage(boxes[:, 1::2], height)
            column_coverage = _compute_coverage(boxes[:, ::2], width)
            sums = torch.einsum("bchw,nh,nw->bcn", activation_maps, row_coverage, column_coverage)
        # Divided by the square root of the area, a score rises only if added cells support it.
        areas = row_coverage.sum(dim=1) * column_coverage.sum(dim=1)
        raw_scores = relu(sums.amax(dim=1)) / areas.sqrt()
        relative_scores = raw_scores / raw_scores.amax(dim=1, keepdim=True).clamp(min=1e-9)
        packed_regions = []
        for scores in relative_scores:
            indices = nms(boxes, scores, _NMS_IOU)[:_MAX_DETECTIONS]
            regions = Regions(boxes[indices], scores[indices], labels=torch.zeros_like(indices))
            packed_regions.append(regions.pack(_MAX_DETECTIONS))
        return torch.stack(packed_regions)


def _compute_coverage(intervals: Tensor, cell_count: int) -> Tensor:
    """Map `(windows, 2)` intervals to the covered fraction of each cell, `(windows, cells)`."""
    cell_starts = torch.arange(cell_count, device=intervals.device)
    before_stop = (intervals[:, 1:] * cell_count - cell_starts).clamp(0, 1)
    before_start = (intervals[:, :1] * cell_count - cell_starts).clamp(0, 1)
    return before_stop - before_start


def _resize_weight(
    module: _WindowScorer, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Resize `module.weight` to its shape in `state`, as a `load_state_dict` pre-hook.

    The number of classes is unknown before `fit`.
    """
    module.weight = torch.empty_like(state[f"{prefix}weight"])
