"""Detection mAP and recall, against a worked example and pycocotools."""

import json

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cois_lightning.data.labels.box_annotations import pack_box_annotations, read_boxes
from cois_lightning.evaluation.detection import compute_detection_metrics
from cois_lightning.structures import Regions
from tests.helpers.dataset_files import inspect_voc100


def read_detections(path):
    """Return each detection of a COCO file as (image name, class name, xywh box, score)."""
    content = json.loads(path.read_text())
    image_names = {image["id"]: image["file_name"] for image in content["images"]}
    class_names = {category["id"]: category["name"] for category in content["categories"]}
    return [
        (image_names[row["image_id"]], class_names[row["category_id"]], row["bbox"], row["score"])
        for row in content["annotations"]
    ]


def compute_reference_map(annotation_path, detections):
    """Return pycocotools' mAP and mAP at IoU 0.5 for the result of `read_detections`."""
    ground_truth = COCO(annotation_path)
    image_ids = {image["file_name"]: image["id"] for image in ground_truth.imgs.values()}
    class_ids = {category["name"]: category["id"] for category in ground_truth.cats.values()}
    results = [
        {
            "image_id": image_ids[image_name],
            "category_id": class_ids[class_name],
            "bbox": box,
            "score": score,
        }
        for image_name, class_name, box, score in detections
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return list(evaluation.stats[:2])


def pack_detections(detections, image_names, image_files, classes):
    """Convert the result of `read_detections` to `(images, 100, 6)` packed regions."""
    packed_regions = []
    for name, image_file in zip(image_names, image_files, strict=True):
        rows = [
            [left, top, left + width, top + height, score, classes.index(class_name)]
            for image_name, class_name, (left, top, width, height), score in detections
            if image_name == name
        ]
        scales = torch.tensor([image_file.width, image_file.height] * 2 + [1, 1])
        packed_regions.append(Regions.unpack(torch.tensor(rows).view(-1, 6) / scales).pack(100))
    return torch.stack(packed_regions)


def test_metrics_match_worked_example():
    ground_truth = torch.tensor(
        [[[0, 0, 0.2, 0.2, 1, 0], [0.5, 0.5, 0.9, 0.9, 1, 0], [0, 0.6, 0.2, 0.9, 1, 0]]]
    )
    is_difficult = torch.tensor([[False, False, True]])
    detections = torch.tensor([[[0, 0.6, 0.2, 0.9, 0.95, 0], [0, 0, 0.2, 0.2, 0.9, 0], [0] * 6]])
    image_sizes = torch.tensor([[200, 100]])
    actual = compute_detection_metrics(
        detections, detections, ground_truth, is_difficult, image_sizes
    )
    # One of two non-difficult boxes is detected, so precision is 1 at 51 of 101 recall points.
    assert actual == pytest.approx({"map": 51 / 101, "map_50": 51 / 101, "recall": 0.5})


def test_map_on_real_voc100_matches_pycocotools(real_data):
    directory, image_names, image_files = inspect_voc100(real_data)
    detections = read_detections(directory / "detections_coco" / "coco_dets.json")
    expected = compute_reference_map(directory / "coco.json", detections)

    boxes = read_boxes(directory / "coco.json", image_names, image_files)
    ground_truth = pack_box_annotations(boxes, 100, None)
    regions = pack_detections(detections, image_names, image_files, ground_truth.classes)
    image_sizes = torch.tensor([[file.width, file.height] for file in image_files])
    metrics = compute_detection_metrics(
        regions, regions, ground_truth.regions, ground_truth.difficult, image_sizes
    )
    assert [metrics["map"], metrics["map_50"]] == pytest.approx(expected, abs=1e-6)
