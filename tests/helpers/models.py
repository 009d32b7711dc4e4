"""Small models for tests."""

import torch

from cois_lightning.models.detectors.coco import COCO_NAMES, CocoDetector

SIGLIP_VOCABULARY = [
    *("<pad>", "?", "a", "photo", "of"),
    *("happy", "sad", "sun", "storm", "positive", "negative"),
]


class RandomHead(torch.nn.Linear):
    """A head that separates images without training; the default head starts at zero."""

    def __init__(self, width, classes):
        super().__init__(width, classes)


class FixedBoxDetector(CocoDetector):
    """Detects a tie and two dogs, one with a low score, in every image."""

    def _build(self):
        return torch.nn.Identity()

    def _detect(self, network, pixels, pixel_mask):
        dog_index = COCO_NAMES.index("dog")
        tie_index = COCO_NAMES.index("tie")
        detections = [
            [0, 0, 1, 1, 0.99, tie_index],
            [0.25, 0.25, 0.75, 1, 0.95, dog_index],
            [0, 0, 0.1, 0.1, 0.2, dog_index],
        ]
        return torch.tensor(detections).repeat(len(pixels), 1, 1)
