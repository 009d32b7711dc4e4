"""Parse bounding boxes from VOC XML, COCO JSON and YOLO text annotations."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from cois_lightning.errors import UserError
from cois_lightning.storage.text import read_text

_ANNOTATION_SUFFIXES = (".json", ".xml", ".txt")
_YOLO_CLASS_FILE_PATTERNS = ("*.names", "classes.txt", "data*.y*ml")
# The stems of text files that accompany YOLO annotations and hold no boxes.
_YOLO_AUXILIARY_STEMS = ("classes", "train", "val", "valid", "test", "readme")
# YOLO coordinates are fractions of the image. A larger value must be in pixels.
_YOLO_MAX_COORDINATE = 1.5


class Box(NamedTuple):
    """An annotated bounding box.

    Attributes:
        name: The name of its class.
        corners: `(x1, y1, x2, y2)`.
        difficult: Whether it has VOC's `difficult` flag or COCO's `iscrowd` flag.
    """

    name: str
    corners: Sequence[float]
    difficult: bool = False


class ImageBoxes(NamedTuple):
    """The bounding boxes of one image.

    Attributes:
        image: COCO's `file_name` or, for VOC and YOLO, the relative path of the annotation file.
        size: `(width, height)` in the units of the boxes' corners, or zeros if it is not stated.
        boxes: The boxes. An image without objects has none.
    """

    image: str
    size: tuple[float, float]
    boxes: list[Box]


def read_annotations(path: Path) -> Iterator[ImageBoxes]:
    """Read box annotations in the format that the file suffixes indicate.

    Args:
        path: An annotation file, or a directory that is searched recursively. In a directory, only
            the files with the most common annotation suffix are read.

    Yields:
        The boxes of each annotated image.

    Raises:
        UserError: If `path` has no annotation files, or one is invalid.
    """
    if not path.exists():
        raise UserError(f"The box annotations {path} are missing.")
    directory = path if path.is_dir() else path.parent
    file_paths = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    suffixes = [file_path.suffix.lower() for file_path in file_paths]
    # Annotation tools also write a few other files, such as lists of images.
    suffix = max(_ANNOTATION_SUFFIXES, key=suffixes.count)
    if suffix not in suffixes:
        raise UserError(f"{path} holds no VOC .xml, COCO .json or YOLO .txt annotations.")
    class_names = _read_yolo_class_names(directory) if suffix == ".txt" else {}
    for file_path in file_paths:
        if file_path.suffix.lower() != suffix:
            continue
        image = file_path.relative_to(directory).as_posix()
        try:
            if suffix == ".json":
                yield from _parse_coco(file_path)
            elif suffix == ".xml":
                yield _parse_voc(file_path, image)
            elif file_path.name.lower().partition(".")[0] not in _YOLO_AUXILIARY_STEMS:
                yield ImageBoxes(image, (1, 1), list(_parse_yolo(file_path, class_names)))
        except (ElementTree.ParseError, ValueError, LookupError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{file_path} is not a valid annotation file: {cause}.") from error


def _parse_coco(path: Path) -> list[ImageBoxes]:
    """Return the boxes of each image in a COCO JSON file."""
    content = json.loads(read_text(path))
    class_names = {category["id"]: category["name"] for category in content["categories"]}
    images_by_id = {}
    for image in content["images"]:
        image_id = image["id"]
        size = (image.get("width", 0), image.get("height", 0))
        images_by_id[image_id] = ImageBoxes(image["file_name"], size, [])
    for annotation in content["annotations"]:
        x, y, width, height = map(float, annotation["bbox"])
        corners = (x, y, x + width, y + height)
        box = Box(class_names[annotation["category_id"]], corners, bool(annotation.get("iscrowd")))
        images_by_id[annotation["image_id"]].boxes.append(box)
    return list(images_by_id.values())


def _parse_voc(path: Path, image: str) -> ImageBoxes:
    """Return the boxes in a VOC XML file, under the name `image`.

    The file's `<filename>` element is ignored, because it goes stale when images are renamed.
    """
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotation":
        raise ValueError(f"a VOC file starts with <annotation>, and this one with <{root.tag}>")
    boxes = []
    for element in root.findall("object"):
        name = _get_required_text(element, "name")
        corners = [
            float(_get_required_text(element, f"bndbox/{coordinate}"))
            for coordinate in ("xmin", "ymin", "xmax", "ymax")
        ]
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        boxes.append(Box(name, corners, is_difficult))
    width = float(root.findtext("size/width") or 0)
    height = float(root.findtext("size/height") or 0)
    return ImageBoxes(image, (width, height), boxes)


def _get_required_text(element: ElementTree.Element, tag: str) -> str:
    """Return the text of the descendant `tag`, or raise `KeyError` if it is absent or empty."""
    text = element.findtext(tag)
    if not text:
        raise KeyError(tag)
    return text


def _parse_yolo(path: Path, class_names: dict[int, str]) -> Iterator[Box]:
    """Yield the boxes in a YOLO text file, with corners as fractions of the image."""
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        cells = line.split()
        if not cells:
            continue
        if len(cells) not in (5, 6):  # A sixth cell is a confidence, which is ignored.
            raise ValueError(f"line {line_number} should be: class, x, y, width, height")
        label, x, y, width, height = (float(cell.replace(",", ".")) for cell in cells[:5])
        if label not in class_names:
            raise ValueError(f"line {line_number} has class {cells[0]}, which has no name")
        if max(x, y, width, height) > _YOLO_MAX_COORDINATE:
            raise ValueError(
                f"line {line_number} should be in fractions of the image, not in pixels"
            )
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        yield Box(class_names[int(label)], corners)


def _read_yolo_class_names(directory: Path) -> dict[int, str]:
    """Return the name of each class index for the YOLO annotations in `directory`."""
    path = _find_yolo_class_file(directory)
    if path is None:
        raise UserError(f"YOLO boxes need a classes.txt, obj.names or data.yaml in {directory}.")
    if path.suffix in (".names", ".txt"):
        return dict(enumerate(filter(str.strip, read_text(path).splitlines())))
    try:
        names = yaml.safe_load(read_text(path))["names"]
        indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(label): str(name) for label, name in indexed_names}
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} should list the classes under `names`.") from error


def _find_yolo_class_file(directory: Path) -> Path | None:
    """Return the path of a YOLO file of class names, such as `classes.txt`, or None.

    This searches `directory`, then its two nearest ancestors, and then its descendants.
    """
    for search_directory in (directory, *directory.resolve().parents[:2]):
        for pattern in _YOLO_CLASS_FILE_PATTERNS:
            for path in search_directory.glob(pattern):
                return path
    return next(directory.rglob("classes.txt"), None)
