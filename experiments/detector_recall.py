"""Measure the recall of DETR's confident boxes by a run's five regions, on its validation images.

    python -m experiments.detector_recall RUN [SHEET.png]

RUN is a run of COIS on you1269. The control is five fixed boxes, selected greedily to match as
many training boxes as possible. SHEET.png shows DETR's boxes in green and the regions in red.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torchvision.ops import box_iou
from torchvision.utils import draw_bounding_boxes, save_image

from cois_lightning.config import specs
from cois_lightning.data.cached_dataset import CachedDataset
from cois_lightning.data.splits import read_split
from cois_lightning.evaluation.detection import compute_box_recall
from cois_lightning.features import Feature, Pixels
from cois_lightning.models.detectors.pretrained import ClassRemap
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.runtime.hardware import Hardware
from cois_lightning.structures import Regions
from cois_lightning.training.box_targets import MIN_EVALUATION_SCORE

_REGION_COUNT = 5
_MIN_IOU = 0.5
_SHEET_IMAGE_COUNT = 20
_SHEET_COLUMN_COUNT = 5
_SHEET_IMAGE_SIZE = 224


def select_fixed_boxes(ground_truth: Tensor, box_count: int = _REGION_COUNT) -> Tensor:
    """Greedily select the ground-truth boxes that match the most others, at an IoU of 0.5.

    Args:
        ground_truth: Packed `Regions`, `(images, boxes, fields)`.
        box_count: The number of boxes to select.

    Returns:
        The boxes in relative coordinates, `(box_count, 4)`.
    """
    boxes = _get_present_boxes(ground_truth)
    matches = box_iou(boxes, boxes) >= _MIN_IOU
    selected_indices = []
    for _ in range(box_count):
        best_index = int(matches.sum(dim=1).argmax())
        selected_indices.append(best_index)
        matches = matches & ~matches[best_index]
    return boxes[selected_indices]


def report_recall(run_directory: Path, sheet_path: str | None = None) -> None:
    """Print the recall per fold and overall, with the control's recall and the upper bound.

    Args:
        run_directory: A finished run that trained a detector.
        sheet_path: An image file to which the first 20 validation images are drawn, if given.
    """
    config = yaml.safe_load((run_directory / ".hydra" / "config.yaml").read_text(encoding="utf-8"))
    dataset = CachedDataset(specs.instantiate(config["data"]), Hardware.choose())
    ground_truth = _compute_ground_truth(dataset, config["detector"])
    folds = read_split(run_directory, dataset.data.images)
    fold_regions = []
    fold_fixed_boxes = []
    for fold in folds:
        model = _open_fold_model(run_directory, fold.number).build_model()
        source = model.get_sources()["regions"]
        dataset.populate_cache([source])
        regions = dataset.read_column(source, fold.val)
        fold_regions.append(regions)
        fixed_boxes = select_fixed_boxes(ground_truth[fold.train])
        fold_fixed_boxes.append(fixed_boxes.expand(len(fold.val), -1, -1))
        print(f"fold {fold.number}: {compute_box_recall(regions, ground_truth[fold.val]):.3f}")

    val_indices = np.concatenate([fold.val for fold in folds])
    val_ground_truth = ground_truth[val_indices]
    val_regions = torch.cat(fold_regions)
    box_counts = Regions.unpack(val_ground_truth).present.sum(dim=1)
    control_recall = compute_box_recall(torch.cat(fold_fixed_boxes), val_ground_truth)
    max_recall = box_counts.clamp(max=_REGION_COUNT).sum() / box_counts.sum()
    print(f"{box_counts.sum()} confident boxes on {len(val_indices)} validation images")
    print(f"five regions:     {compute_box_recall(val_regions, val_ground_truth):.3f}")
    print(f"five fixed boxes: {control_recall:.3f}")
    print(f"upper bound:      {max_recall:.3f}")
    if sheet_path:
        view = Pixels(_SHEET_IMAGE_SIZE)
        dataset.populate_cache([view])
        images = dataset.read_column(view, val_indices[:_SHEET_IMAGE_COUNT])
        tiles = [
            _draw_boxes(image, val_ground_truth[index], val_regions[index]) / 255
            for index, image in enumerate(images)
        ]
        save_image(tiles, sheet_path, nrow=_SHEET_COLUMN_COUNT)


def _open_fold_model(run_directory: Path, fold_number: int) -> SavedModel:
    """Open a fold's model, which is the run's main model unless `other_folds` contains it."""
    fold_directory = run_directory / "other_folds" / str(fold_number)
    return SavedModel(fold_directory if fold_directory.exists() else run_directory)


def _compute_ground_truth(dataset: CachedDataset, detector_config: dict[str, Any]) -> Tensor:
    """Return the pseudo-labeler's packed `Regions`, with the low-confidence boxes zeroed."""
    labeler = specs.instantiate(detector_config["labeller"])
    source = Feature("labels", ClassRemap(detector_config["classes"]), (labeler.detections(),))
    dataset.populate_cache([source])
    detections = dataset.read_column(source)
    scores = detections[..., 4:5]
    return detections * (scores >= MIN_EVALUATION_SCORE)


def _get_present_boxes(packed_regions: Tensor) -> Tensor:
    """Return the coordinates of the regions that are not padding, `(boxes, 4)`."""
    return packed_regions[Regions.unpack(packed_regions).present][:, :4]


def _draw_boxes(image: Tensor, ground_truth: Tensor, regions: Tensor) -> Tensor:
    """Return `image` with its ground-truth boxes in green and its predicted regions in red."""
    for packed_regions, color in ((ground_truth, "lime"), (regions, "red")):
        boxes = _get_present_boxes(packed_regions)
        if len(boxes):
            image = draw_bounding_boxes(image, boxes * (_SHEET_IMAGE_SIZE - 1), colors=color)
    return image


if __name__ == "__main__":
    report_recall(Path(sys.argv[1]), *sys.argv[2:])
