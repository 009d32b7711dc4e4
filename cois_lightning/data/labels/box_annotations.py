"""Match box annotations to the images of a dataset, and pack them into tensors."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cois_lightning.data.labels.box_formats import Box, read_annotations
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.features import ImageFile
from cois_lightning.structures import Regions

log = logging.getLogger(__name__)

_PACKED_REGION_SIZE = 6  # x1, y1, x2, y2, score, label


@dataclass(frozen=True)
class BoxAnnotations:
    """The ground-truth boxes of a dataset, padded to the same number for every image.

    Attributes:
        classes: The class names, which the boxes' labels index.
        regions: The boxes as `Regions.pack` returns them, `(images, boxes, 6)`.
        difficult: Whether a box is trained on but excluded from the metrics, `(images, boxes)`.
        is_annotated: Whether an image has an annotation, even one without boxes, `(images,)`.
    """

    classes: list[str]
    regions: Tensor
    difficult: Tensor
    is_annotated: Tensor


def read_boxes(
    path: Path, images: Sequence[str], files: Sequence[ImageFile]
) -> dict[int, list[Box]]:
    """Read box annotations and match them to images by file name.

    Args:
        path: An annotation file, or a directory of them.
        images: The relative path of each image in the dataset.
        files: The file of each image, whose size is used if its annotation states none.

    Returns:
        The boxes of each annotated image, by its index in `images`. Corners are fractions of the
        image, and class names are case-folded.

    Raises:
        UserError: If an annotation is invalid, an image has two, or no image has a box.
    """
    from cois_lightning.data.resolver.resolution import match_names  # Polars is slow to import

    annotations = list(read_annotations(path))
    names = [re.sub(r"(?i)\.(xml|txt)$", "", annotation.image) for annotation in annotations]
    try:
        image_indices = match_names(names, images, any_directory=True)
    except UserError as error:
        raise UserError(f"{path} may annotate an image twice: {error}") from error
    boxes_by_image: dict[int, list[Box]] = {}
    for annotation, index in zip(annotations, image_indices, strict=True):
        if index is None:
            continue
        if index in boxes_by_image:
            raise UserError(f"{path} annotates {images[index]} twice. Keep one set of boxes.")
        size = annotation.size
        if not all(size):
            size = (files[index].width, files[index].height)
        location = f"{path}, {annotation.image}"
        boxes_by_image[index] = [_normalize_box(box, size, location) for box in annotation.boxes]
    if not any(boxes_by_image.values()):
        raise UserError(f"{path} has no boxes for this dataset's images, such as {images[0]}.")
    unannotated = [image for index, image in enumerate(images) if index not in boxes_by_image]
    if unannotated:
        log.info(
            "The detector excludes images with no annotations: %s.",
            format_truncated_list(unannotated),
        )
    return boxes_by_image


def pack_box_annotations(
    boxes_by_image: Mapping[int, list[Box]],
    image_count: int,
    class_groups: Mapping[str, Sequence[str]] | None,
) -> BoxAnnotations:
    """Merge class names into groups, and pack the boxes into padded tensors.

    Args:
        boxes_by_image: The result of `read_boxes`.
        image_count: The number of images in the dataset.
        class_groups: The names that each merged class comprises. Any other name remains a class.

    Returns:
        The annotations, with the classes in alphabetical order.
    """
    class_by_name = {box.name: box.name for boxes in boxes_by_image.values() for box in boxes}
    for group, names in (class_groups or {}).items():
        for name in names:
            if name in class_by_name:
                class_by_name[name] = group
    classes = sorted(set(class_by_name.values()))

    max_box_count = max(map(len, boxes_by_image.values()))
    regions = torch.zeros(image_count, max_box_count, _PACKED_REGION_SIZE)
    difficult = torch.zeros(image_count, max_box_count, dtype=torch.bool)
    for index, boxes in boxes_by_image.items():
        corners = torch.tensor([box.corners for box in boxes]).view(-1, 4)
        labels = torch.tensor([classes.index(class_by_name[box.name]) for box in boxes])
        regions[index] = Regions(corners, torch.ones(len(boxes)), labels).pack(max_box_count)
        difficult[index, : len(boxes)] = torch.tensor([box.difficult for box in boxes])
    is_annotated = torch.tensor([index in boxes_by_image for index in range(image_count)])
    return BoxAnnotations(classes, regions, difficult, is_annotated)


def _normalize_box(box: Box, size: tuple[float, float], location: str) -> Box:
    """Return `box` with a case-folded name, and its corners as fractions of `size` in [0, 1].

    Raises:
        UserError: If the box has no area inside the image. The message starts with `location`.
    """
    extents = (*size, *size)
    fractions = [corner / extent for corner, extent in zip(box.corners, extents, strict=True)]
    x1, y1, x2, y2 = (min(max(fraction, 0), 1) for fraction in fractions)
    if not (all(map(math.isfinite, fractions)) and x1 < x2 and y1 < y2):
        raise UserError(
            f"{location}: the {box.name} at {list(box.corners)} has no area in the image."
        )
    return Box(" ".join(box.name.casefold().split()), (x1, y1, x2, y2), box.difficult)
