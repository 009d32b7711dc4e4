"""Object detection metrics: COCO mean average precision, and class-agnostic recall."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import box_iou

from cois_lightning.structures import Regions

_RECALL_IOU_THRESHOLD = 0.5
_STEPS_PER_PIXEL = 64  # box coordinates are rounded to this grid


def compute_detection_metrics(
    detections: Tensor,
    selected_regions: Tensor,
    ground_truth: Tensor,
    is_difficult: Tensor,
    image_sizes: Tensor,
) -> dict[str, float | None]:
    """Compute COCO mAP, mAP at IoU 0.5, and the recall of the selected regions.

    Boxes are packed as by `Regions.pack`. Difficult boxes are treated as COCO treats crowds:
    neither detecting nor missing one counts.

    Args:
        detections: All detections, `(images, detections, 6)`.
        selected_regions: The detections that the classifier receives, `(images, regions, 6)`.
        ground_truth: The annotated boxes, `(images, boxes, 6)`.
        is_difficult: Whether each annotated box is marked as difficult, `(images, boxes)`.
        image_sizes: Each image's width and height in pixels, `(images, 2)`.

    Returns:
        "map", "map_50" and "recall". They are None if every annotated box is difficult.
    """
    easy_ground_truth = ground_truth * ~is_difficult[..., None]
    if not Regions.unpack(easy_ground_truth).present.any():
        return dict.fromkeys(("map", "map_50", "recall"))
    metric = MeanAveragePrecision(
        # The default thresholds of torchmetrics are float32, which moves mAP in the fourth decimal.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        backend="faster_coco_eval",
        sync_on_compute=False,
    )
    targets = []
    for packed, is_crowd, image_size in zip(ground_truth, is_difficult, image_sizes, strict=True):
        target = _to_torchmetrics_input(packed, image_size)
        target["iscrowd"] = is_crowd[Regions.unpack(packed).present].long()
        targets.append(target)
    predictions = list(map(_to_torchmetrics_input, detections, image_sizes, strict=True))
    metric.update(predictions, targets)
    results = metric.compute()
    return {
        "map": float(results["map"]),
        "map_50": float(results["map_50"]),
        "recall": compute_box_recall(selected_regions, easy_ground_truth),
    }


def compute_box_recall(detections: Tensor, ground_truth: Tensor) -> float:
    """Compute the fraction of annotated boxes that a detection of any class matches at IoU 0.5.

    Args:
        detections: Packed regions, `(images, detections, 6)`. Only the boxes are used.
        ground_truth: The packed annotated boxes, `(images, boxes, 6)`.

    Returns:
        The recall over all images, from 0 to 1.
    """
    is_matched = []
    for detected_boxes, packed in zip(detections[..., :4], ground_truth, strict=True):
        annotated = Regions.unpack(packed)
        ious = box_iou(annotated.boxes[annotated.present], detected_boxes)
        is_matched.append((ious >= _RECALL_IOU_THRESHOLD).any(dim=1))
    return float(torch.cat(is_matched).float().mean())


def _to_torchmetrics_input(packed: Tensor, image_size: Tensor) -> dict[str, Tensor]:
    """Convert one image's packed regions to boxes in pixels, scores and labels, without padding."""
    boxes, scores, labels = Regions.unpack(packed[Regions.unpack(packed).present])
    # Boxes in integer pixels often meet an IoU threshold exactly, where rounding error matters.
    pixel_boxes = (boxes * image_size.repeat(2) * _STEPS_PER_PIXEL).round() / _STEPS_PER_PIXEL
    return {"boxes": pixel_boxes, "scores": scores, "labels": labels}
