"""The boxes that the detector trains on: annotations, or pseudo-labels from a pretrained model."""

from functools import cached_property
from pathlib import Path

import torch

from cois_lightning.cache.feature_graph import compute_cache_key
from cois_lightning.config import specs
from cois_lightning.data.labels.box_annotations import (
    BoxAnnotations,
    pack_box_annotations,
    read_boxes,
)
from cois_lightning.errors import UserError
from cois_lightning.features import Feature, Source
from cois_lightning.models.detectors.pretrained import ClassRemap
from cois_lightning.models.weights import RANDOM_WEIGHTS, Weights
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.paths import expand_user
from cois_lightning.structures import Regions
from cois_lightning.training.context import RunContext

MIN_EVALUATION_SCORE = 0.9
"""The score from which a pseudo-labeled box counts in the detector's metrics."""


class BoxTargets:
    """The ground-truth boxes of a dataset.

    They come from `detector.boxes`, else from the dataset's own annotations, else from the model in
    `detector.labeller`.

    Attributes:
        classes: The names of the object classes.
        origin: How the boxes were made, for the log and metrics.json.
        sources: The cached features that hold the pseudo-labels. Empty for annotations.
        cache_digest: Identifies the boxes in the cache key of a trained detector.
        input_digest: Identifies the annotations or the labeler's weights in the run's identity.
            Unlike `cache_digest`, it does not change with the version of a library.
    """

    def __init__(self, context: RunContext) -> None:
        """Read the annotations, or build the labeler without running it.

        Args:
            context: The run's configuration and dataset.

        Raises:
            UserError: If there are neither annotations nor a labeler.
        """
        self._dataset = context.dataset
        self._config = context.config.detector
        self._file_annotations: BoxAnnotations | None = None
        self.sources: list[Source] = []
        path = expand_user(self._config.boxes) if self._config.boxes else self._dataset.data.boxes
        if path:
            self._read_annotations(path)
        elif self._config.labeller:
            self._build_labeler(self._config.labeller)
        else:
            raise UserError(
                f"detector={self._config.name} needs boxes, and the dataset has none. "
                "Set detector.boxes to your annotations."
            )

    @cached_property
    def annotations(self) -> BoxAnnotations:
        """The boxes of every image. The first access runs the labeler, if there is one."""
        if self._file_annotations is not None:
            return self._file_annotations
        return self._compute_pseudo_labels()

    def _read_annotations(self, path: Path) -> None:
        """Take the boxes from the annotation file or directory at `path`."""
        images = self._dataset.data.images
        boxes = read_boxes(path, images, self._dataset.files)
        self._file_annotations = pack_box_annotations(boxes, len(images), self._config.classes)
        self.classes = self._file_annotations.classes
        self.origin = "annotated"
        self.cache_digest = compute_digest(sorted(boxes.items()))
        self.input_digest = self.cache_digest

    def _build_labeler(self, labeler_spec: specs.Spec) -> None:
        """Build the pretrained detector in `labeler_spec`, whose detections will be the boxes.

        This sets the public attributes, and does not run the detector.
        """
        labeler = specs.instantiate(labeler_spec)
        class_remap = ClassRemap(self._config.classes)
        self.sources = [Feature("labels", class_remap, (labeler.detections(),))]
        self.classes = class_remap.classes
        self.origin = f"model-labelled by {type(labeler).__name__}"
        self.cache_digest = compute_cache_key(self.sources[0])
        weight_names = [
            spec.get("weights", RANDOM_WEIGHTS) for spec in specs.iter_specs(labeler_spec)
        ]
        weight_digests = [Weights(name).digest for name in weight_names if name != RANDOM_WEIGHTS]
        self.input_digest = compute_digest(weight_digests)

    def _compute_pseudo_labels(self) -> BoxAnnotations:
        """Run the labeler, and keep its non-empty boxes that reach `detector.label_score`.

        A box with a score below `MIN_EVALUATION_SCORE` is marked as difficult, which excludes it
        from the metrics.
        """
        self._dataset.populate_cache(self.sources)
        boxes, scores, labels = Regions.unpack(self._dataset.read_column(self.sources[0]))
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)
        keep_mask = (scores >= self._config.label_score) & has_area  # (images, boxes)
        max_box_count = int(keep_mask.any(dim=0).nonzero().max()) + 1 if keep_mask.any() else 1
        regions = Regions(boxes, keep_mask.float(), labels).pack(max_box_count)
        is_difficult = scores[:, :max_box_count] < max(
            MIN_EVALUATION_SCORE, self._config.label_score
        )
        is_annotated = torch.ones(len(boxes), dtype=torch.bool)
        return BoxAnnotations(self.classes, regions, is_difficult, is_annotated)
