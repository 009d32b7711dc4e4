"""A generated dataset of street scenes, in which one small face determines the label."""

import json
import random
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from cois_lightning.cache.code_digest import compute_code_digest
from cois_lightning.cache.maintenance import mark_used
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError
from cois_lightning.evaluation.predictions import POLARITIES
from cois_lightning.storage.atomic import write_cache_entry
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.paths import get_cache_root
from cois_lightning.targets import Targets

_MIN_IMAGE_COUNT = 10
_ENTRY_NAME_LENGTH = 12
_BOXES_FILE_NAME = "boxes.json"
_JPEG_QUALITY = 90

# Sizes are in pixels. Each object lies in a separate cell of a grid, so that none overlap.
_IMAGE_WIDTH = 240
_IMAGE_HEIGHT = 192
_CELL_WIDTH = 80
_CELL_HEIGHT = 96
_HILL_VERTEX_SPACING = 40

# Inclusive ranges of random integers.
_OBJECT_COUNT_RANGE = (3, 5)
_FACE_SIZE_RANGE = (32, 44)
_DISTRACTOR_SIZE_RANGE = (44, 72)
_SKY_CHANNEL_RANGE = (120, 230)
_HILL_CHANNEL_RANGE = (70, 190)
_OBJECT_CHANNEL_RANGE = (30, 255)

_SceneObject = tuple[str, list[int]]
"""An object's category, and its box as COCO has it: `[x, y, width, height]` in pixels."""


def generate_demo(images: int = 500, seed: int = 0) -> ImageDataset:
    """Generate the demo dataset, or reuse it from the cache.

    A scene with a smiling sun is positive, and one with a frowning storm cloud is negative. Its
    houses and trees are distractors.

    Args:
        images: The number of images. Their labels alternate.
        seed: The seed of the scenes' layout and colors.

    Returns:
        The dataset, with a box for every object.

    Raises:
        UserError: If `images` is less than 10.
    """
    if images < _MIN_IMAGE_COUNT:
        raise UserError(
            f"The demo needs at least {_MIN_IMAGE_COUNT} images, and data.images is {images}."
        )
    cache_key = compute_digest(images, seed, compute_code_digest(_write_dataset))
    directory = get_cache_root() / "demo" / cache_key[:_ENTRY_NAME_LENGTH]
    file_names = [f"scene_{index:05d}.jpg" for index in range(images)]
    labels = torch.arange(images) % 2
    if not directory.exists():
        with write_cache_entry(directory) as temp_directory:
            labels_by_name = dict(zip(file_names, labels.tolist(), strict=True))
            _write_dataset(temp_directory, labels_by_name, seed)
    mark_used(directory)
    targets = Targets(POLARITIES, labels, ordered=True)
    return ImageDataset(directory, file_names, targets, boxes=directory / _BOXES_FILE_NAME)


def _write_dataset(directory: Path, labels_by_name: dict[str, int], seed: int) -> None:
    """Create `directory` with one scene per file name, and the boxes in COCO format."""
    directory.mkdir()
    rng = random.Random(seed)
    annotations = []
    for file_name, label in labels_by_name.items():
        image, objects = _draw_scene(rng, face_category="sun" if label else "storm")
        image.save(directory / file_name, quality=_JPEG_QUALITY)
        for category, box in objects:
            annotations.append({"image_id": file_name, "category_id": category, "bbox": box})
    coco = {
        "images": [{"id": file_name, "file_name": file_name} for file_name in labels_by_name],
        "categories": [{"id": category, "name": category} for category in _DRAW_FUNCTIONS],
        "annotations": annotations,
    }
    (directory / _BOXES_FILE_NAME).write_text(json.dumps(coco), encoding="utf-8")


def _draw_scene(rng: random.Random, face_category: str) -> tuple[Image.Image, list[_SceneObject]]:
    """Draw a scene with one face of `face_category`, "sun" or "storm", among houses and trees.

    Returns:
        The image, and each object's category and `[x, y, width, height]` box, the face first.
    """
    image = Image.new("RGB", (_IMAGE_WIDTH, _IMAGE_HEIGHT), _sample_color(rng, _SKY_CHANNEL_RANGE))
    draw = ImageDraw.Draw(image)
    _draw_hills(rng, draw)
    grid_cells = [
        (left, top)
        for left in range(0, _IMAGE_WIDTH, _CELL_WIDTH)
        for top in range(0, _IMAGE_HEIGHT, _CELL_HEIGHT)
    ]
    object_count = rng.randint(*_OBJECT_COUNT_RANGE)
    objects = []
    for index, (left, top) in enumerate(rng.sample(grid_cells, object_count)):
        if index == 0:
            category = face_category
            size = rng.randint(*_FACE_SIZE_RANGE)
        else:
            category = rng.choice(["house", "tree"])
            size = rng.randint(*_DISTRACTOR_SIZE_RANGE)
        x = left + rng.randrange(_CELL_WIDTH - size)
        y = top + rng.randrange(_CELL_HEIGHT - size)
        color = _sample_color(rng, _OBJECT_CHANNEL_RANGE)
        _DRAW_FUNCTIONS[category](_Canvas(draw, x, y, size), color)
        objects.append((category, [x, y, size, size]))
    return image, objects


def _draw_hills(rng: random.Random, draw: ImageDraw.ImageDraw) -> None:
    """Draw the background: two overlapping ranges of hills."""
    bottom_corners = [(_IMAGE_WIDTH, _IMAGE_HEIGHT), (0, _IMAGE_HEIGHT)]
    for min_y in (_IMAGE_HEIGHT // 3, _IMAGE_HEIGHT // 2):
        ridge = [
            (x, min_y + rng.randrange(_IMAGE_HEIGHT // 3))
            for x in range(0, _IMAGE_WIDTH + 1, _HILL_VERTEX_SPACING)
        ]
        draw.polygon([*ridge, *bottom_corners], fill=_sample_color(rng, _HILL_CHANNEL_RANGE))


def _sample_color(rng: random.Random, channel_range: tuple[int, int]) -> str:
    """Return a color as "#rrggbb", with each channel uniform in `channel_range`."""
    return "#" + "".join(f"{rng.randint(*channel_range):02x}" for _ in range(3))


class _Canvas:
    """A square region of an image, with its top left corner at (`x`, `y`), `size` pixels wide."""

    def __init__(self, draw: ImageDraw.ImageDraw, x: int, y: int, size: int) -> None:
        self.draw = draw
        self.origin = (x, y)
        self.size = size

    def to_pixels(self, *percentages: int) -> list[float]:
        """Convert alternating x and y coordinates from percent of the square to image pixels."""
        return [
            self.origin[index % 2] + percentage * self.size / 100
            for index, percentage in enumerate(percentages)
        ]


def _draw_eyes(canvas: _Canvas, color: str) -> None:
    """Draw the two eyes of a face."""
    for x in (30, 58):
        canvas.draw.ellipse(canvas.to_pixels(x, 28, x + 12, 42), fill=color)


def _draw_sun(canvas: _Canvas, _color: str) -> None:
    """Draw a smiling sun, whose colors are fixed."""
    canvas.draw.ellipse(
        canvas.to_pixels(0, 0, 100, 100), fill="#ffd21f", outline="#e07b00", width=2
    )
    _draw_eyes(canvas, "black")
    canvas.draw.arc(canvas.to_pixels(22, 30, 78, 80), start=20, end=160, fill="black", width=3)


def _draw_storm(canvas: _Canvas, _color: str) -> None:
    """Draw a frowning cloud with rain, whose colors are fixed."""
    canvas.draw.ellipse(canvas.to_pixels(0, 0, 100, 84), fill="#39404f")
    _draw_eyes(canvas, "white")
    canvas.draw.arc(canvas.to_pixels(26, 52, 74, 90), start=200, end=340, fill="white", width=3)
    for x in (24, 50, 76):
        canvas.draw.line(canvas.to_pixels(x, 84, x - 6, 100), fill="#1f4fd8", width=2)


def _draw_house(canvas: _Canvas, color: str) -> None:
    """Draw a house with walls of `color`, a roof and a door."""
    canvas.draw.rectangle(canvas.to_pixels(10, 40, 90, 100), fill=color, outline="black")
    canvas.draw.polygon(canvas.to_pixels(0, 40, 50, 0, 100, 40), fill="#8c2f24")
    canvas.draw.rectangle(canvas.to_pixels(42, 66, 60, 100), fill="#4a3018")


def _draw_tree(canvas: _Canvas, color: str) -> None:
    """Draw a tree with a crown of `color`."""
    canvas.draw.rectangle(canvas.to_pixels(42, 60, 58, 100), fill="#5a3a1a")
    canvas.draw.ellipse(canvas.to_pixels(0, 0, 100, 70), fill=color, outline="#14451a", width=2)


_DRAW_FUNCTIONS: dict[str, Callable[[_Canvas, str], None]] = {
    "sun": _draw_sun,
    "storm": _draw_storm,
    "house": _draw_house,
    "tree": _draw_tree,
}
