"""Faster R-CNN (Ren et al., 2015), the detector of COIS."""

from collections.abc import Sequence

from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.features import Feature, Source
from cois_lightning.models.detectors import Detector
from cois_lightning.models.detectors.rcnn_heads import DetectionHeads, Neck
from cois_lightning.models.detectors.roi_align import RoIAlign
from cois_lightning.models.encoders.backbone import Backbone
from cois_lightning.structures import Batch, Regions

_BOX_HEAD_DROPOUT = 0.3
_BOX_CONTEXT = 1.5  # the factor by which a box is enlarged for a newly initialized box head


class FasterRCNN(Detector):
    """The detector that the first stage trains.

    Attributes:
        heads: The neck, the region proposal network and the box head.
        map_layers: The trunk's layers whose outputs `heads` takes, the deepest first.
    """

    def __init__(
        self,
        trunk: Backbone,
        classes: Sequence[str],
        hidden: int | None = None,
        grid: int = 7,
        sampled_boxes: int = 128,
        anchors: Sequence[float] = (0.06, 0.12, 0.24, 0.45, 0.8),
    ) -> None:
        """Truncate `trunk` at its feature map, and build the heads.

        Args:
            trunk: The backbone.
            classes: The names of the object classes, without the background.
            hidden: Width of a small, newly initialized neck and box head, which suit a frozen
                trunk. With `None`, the box head is the trunk's fc6 and fc7, as in Ren et al.
            grid: Side of the RoIAlign output. Without `hidden`, fc6 determines it instead.
            sampled_boxes: Number of proposals per image on which the box head is trained.
            anchors: The anchors' sides, as fractions of the image's side.

        Raises:
            UserError: If `hidden` is `None` and `trunk` has no fc6.
        """
        super().__init__()
        self.trunk = trunk
        self.classes = list(classes)
        self.map_layers = [trunk.map_layer]
        removed_layers = trunk.cut_at_map()
        neck: nn.Module
        if hidden:
            if trunk.detail_layer:
                self.map_layers.append(trunk.detail_layer)
            neck = Neck(trunk.channels, trunk.detail_channels, hidden)
            box_head = _make_box_head(hidden, grid)
            roi_align = RoIAlign(grid, context=_BOX_CONTEXT)
        else:
            neck = nn.Identity()
            box_head, pretrained_grid = _extract_box_head(removed_layers, trunk.channels)
            roi_align = RoIAlign(pretrained_grid)
        self.heads = DetectionHeads(
            neck=neck,
            channels=hidden or trunk.channels,
            pool=roi_align,
            box_head=box_head,
            width=hidden or trunk.width,
            size=trunk.size,
            classes=len(classes),
            anchors=anchors,
            sampled_boxes=sampled_boxes,
        )

    def get_sources(self, augmented: bool = False) -> dict[str, Source]:
        """Return the trunk's input as `image`, and any finer feature map by its layer's name.

        The finer map is included only if its layer is frozen and `augmented` is false.
        """
        sources = super().get_sources(augmented)
        if not augmented:
            for layer_name in self.map_layers[1:]:
                source = self.trunk.get_frozen_source(layer_name)
                if source:
                    sources[layer_name] = source
        return sources

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the training losses.

        Args:
            batch: The values of `get_sources()`, and the packed ground-truth boxes under `truth`,
                `(batch, boxes, 6)`.

        Returns:
            The four scalar losses of `DetectionHeads.compute_losses`.
        """
        # If the entire trunk is frozen, `image` is the cached feature map and no layer runs.
        activations = {self.trunk.map_layer: batch["image"]} | batch
        activations |= self.trunk.forward_layers(batch["image"])
        feature_maps = [activations[layer_name] for layer_name in self.map_layers]
        return self.heads.compute_losses(feature_maps, Regions.unpack(batch["truth"]))

    def detections(self) -> Feature:
        """Return the output of `heads` as a feature. The detector must be frozen."""
        feature_maps = [self.trunk.get_frozen_source(name) for name in self.map_layers]
        assert all(feature_maps), "call freeze() before detections()"
        return Feature("boxes", self.heads, tuple(filter(None, feature_maps)))

    def get_transferable_components(self) -> dict[str, nn.Module]:
        """Return the trunk, the proposal network, the box head and the class-specific layers."""
        return {
            "trunk": self.trunk,
            "proposal network": nn.ModuleList([self.heads.neck, self.heads.proposer]),
            "box head": self.heads.classifier.box_head,
            "class outputs": self.heads.classifier.box_predictor,
        }


def _make_box_head(width: int, grid: int) -> nn.Sequential:
    """Build a two-layer MLP from `(boxes, width, grid, grid)` to `(boxes, width)`."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(width * grid**2, width),
        nn.ReLU(),
        nn.Dropout(_BOX_HEAD_DROPOUT),
        nn.Linear(width, width),
        nn.ReLU(),
    )


def _extract_box_head(removed_layers: nn.Sequential, channels: int) -> tuple[nn.Sequential, int]:
    """Return a trunk's layers from fc6 on, made trainable, and the grid side that fc6 expects.

    Raises:
        UserError: If `removed_layers` has no fc6.
    """
    if "fc6" not in dict(removed_layers.named_children()):
        raise UserError("This trunk has no fc6 to start a box head from. Set detector.hidden=256.")
    fc6 = next(layer for layer in removed_layers.modules() if isinstance(layer, nn.Linear))
    grid = round((fc6.in_features / channels) ** 0.5)
    box_head = removed_layers[1:]  # RoIAlign replaces pool5
    return box_head.requires_grad_(True), grid
