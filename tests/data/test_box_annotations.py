"""Reading bounding boxes in the VOC, COCO and YOLO formats."""

import json
from pathlib import Path

import pytest
import torch

from cois_lightning.data.labels.box_annotations import pack_box_annotations, read_boxes
from cois_lightning.errors import UserError
from cois_lightning.features import ImageFile
from tests.helpers.dataset_files import inspect_voc100, write_file

IMAGE_NAMES = ["photos/a.1.jpg", "photos/b.png", "photos/c.jpg"]
IMAGE_FILES = [ImageFile(Path(name), name, 200, 100) for name in IMAGE_NAMES]
VOC_XML = """<annotation><size><width>200</width><height>100</height></size>
<object><name> Dog </name>
<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>100.0</xmax><ymax>50</ymax></bndbox>
<part><name>head</name></part></object></annotation>"""
COCO_ANNOTATIONS = {
    "images": [{"id": 7, "file_name": "D:\\x\\A.1.JPG"}, {"id": 8, "file_name": "b.png"}],
    "categories": [{"id": 3, "name": "dog"}],
    "annotations": [{"image_id": 7, "category_id": 3, "bbox": [20, 10, 80, 40]}],
}
YOLO_FILES = {"a.1.txt": "\ufeff1\t0.3 0.3 0.4 0.4\r\n\r\n", "b.txt": ""}


def write_and_read_boxes(directory, annotation_files):
    """Write `annotation_files`, texts by path, to `directory` and read the boxes from there."""
    for name, text in annotation_files.items():
        write_file(directory / name, text)
    return read_boxes(directory, IMAGE_NAMES, IMAGE_FILES)


def convert_to_pixel_boxes(boxes, image_file):
    """Return the sorted pairs of each box's class name and its corners in integer pixels."""
    scales = [image_file.width, image_file.height] * 2
    pixel_boxes = []
    for box in boxes:
        corners = [round(value * scale) for value, scale in zip(box.corners, scales, strict=True)]
        pixel_boxes.append((box.name, corners))
    return sorted(pixel_boxes)


@pytest.mark.parametrize(
    "annotation_files",
    [
        {"a.1.XML": VOC_XML, "b.xml": "<annotation/>", "._b.xml": "junk", "list.txt": "a"},
        {"boxes.json": json.dumps(COCO_ANNOTATIONS)},
        YOLO_FILES | {"classes.txt": "cat\r\nDog\r\n"},
        {f"labels/{name}": text for name, text in YOLO_FILES.items()}
        | {"data.yaml": "names: {0: cat, 1: dog}", "README.dataset.txt": "Exported."},
    ],
    ids=["voc", "coco", "yolo_classes_txt", "yolo_data_yaml"],
)
def test_every_format_gives_same_boxes(tmp_path, annotation_files):
    boxes = write_and_read_boxes(tmp_path, annotation_files)
    actual = pack_box_annotations(boxes, 3, {"animal": ["dog"]})
    assert actual.classes == ["animal"]
    # b is annotated and has no objects; c has no annotation.
    assert actual.is_annotated.tolist() == [True, True, False]
    expected_regions = torch.tensor([[0.1, 0.1, 0.5, 0.5, 1, 0], [0] * 6])
    torch.testing.assert_close(actual.regions[:2, 0], expected_regions)


def test_class_outside_grouping_is_retained(tmp_path):
    boxes = write_and_read_boxes(tmp_path, {"a.1.xml": VOC_XML})
    assert pack_box_annotations(boxes, 3, {"vehicle": ["car"]}).classes == ["dog"]


@pytest.mark.parametrize(
    ("annotation_files", "error_pattern"),
    [
        ({}, "holds no VOC"),
        ({"b.xml": VOC_XML[:50]}, "b.xml is not a valid"),
        ({"b.xml": VOC_XML.replace(">100.0<", ">20<")}, "has no area"),
        ({"b.xml": VOC_XML.replace("xmin", "left")}, "lacks 'bndbox/xmin'"),
        ({"other.xml": VOC_XML}, "no boxes for this dataset"),
        ({"b.xml": VOC_XML, "old/b.xml": VOC_XML}, "twice"),
        ({"boxes.json": "[]"}, "not a valid"),
        ({"b.txt": "0 .5 .5 .1 .1"}, "need a classes.txt"),
        ({"b.txt": "0 50 50 10 10", "classes.txt": "dog"}, "not in pixels"),
        ({"b.txt": "4 .5 .5 .1 .1", "classes.txt": "dog"}, "class 4, which has no name"),
    ],
)
def test_invalid_annotations_are_rejected(tmp_path, annotation_files, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        write_and_read_boxes(tmp_path, annotation_files)


def test_real_voc100_has_same_boxes_in_every_format(real_data):
    directory, image_names, image_files = inspect_voc100(real_data)
    voc_boxes = read_boxes(directory / "voc_xml", image_names, image_files)
    assert sum(map(len, voc_boxes.values())) == 273
    assert sum(box.difficult for boxes in voc_boxes.values() for box in boxes) == 38
    for annotation_path in (directory / "coco.json", directory / "yolo"):
        boxes = read_boxes(annotation_path, image_names, image_files)
        for index, image_file in enumerate(image_files):
            actual = convert_to_pixel_boxes(boxes[index], image_file)
            assert actual == convert_to_pixel_boxes(voc_boxes[index], image_file)
