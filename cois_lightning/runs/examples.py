"""Select the few test images that a run shows in its report and in W&B."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from cois_lightning.data.cached_dataset import CachedDataset
from cois_lightning.data.decoding import load_pixels
from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.data.image_io import convert_to_upright_rgb, downscale_to_fit, open_image
from cois_lightning.errors import UserError
from cois_lightning.evaluation.predictions import AnyPredictions
from cois_lightning.runs.fold_result import FoldResult
from cois_lightning.runs.thumbnails import Thumbnail, encode_jpeg_base64
from cois_lightning.structures import Regions

_EXAMPLE_COUNT = 12
_LONG_SIDE_PIXELS = 256
_REGION_EXAMPLE_COUNT = 6
_REGION_LONG_SIDE_PIXELS = 448
_MAX_DECODED_PIXELS = 2_500_000  # decoding more would delay the end of a run
_MAX_BOXES = 10
_BOX_DECIMALS = 4


class Example(NamedTuple):
    """A test image with the model's outputs for it.

    Attributes:
        pixels: The downscaled image.
        image: Its name in the dataset.
        caption: Its label and prediction, or "" for a run of a detector alone.
        regions: Its detected regions, if the model has a detector.
        region_classes: The names of the regions' classes.
        is_sample: Whether it was selected to show regions, regardless of its prediction.
    """

    pixels: Image.Image
    image: str
    caption: str
    regions: Regions | None
    region_classes: Sequence[str]
    is_sample: bool = False

    def to_thumbnail(self) -> Thumbnail:
        """Return the JSON-serializable form that `thumbnails.json` stores."""
        region_rows = self.regions.pack(_MAX_BOXES).tolist() if self.regions else []
        boxes = []
        for *corners, score, label in region_rows:
            if score > 0:  # the other rows are padding
                class_name = self.region_classes[int(label)]
                rounded_corners = [round(corner, _BOX_DECIMALS) for corner in corners]
                boxes.append((class_name, round(score, _BOX_DECIMALS), rounded_corners))
        jpeg = encode_jpeg_base64(self.pixels)
        return Thumbnail(self.image, self.caption, self.pixels.size, boxes, jpeg, self.is_sample)


class ExampleSelector:
    """Selects examples from the test images of all folds.

    Args:
        dataset: The dataset, whose cache provides the pixels.
        results: The result of each fold.
        predictions: The test predictions of all folds in the order of `results`, or None for a run
            of a detector alone.

    Attributes:
        predictions: The `predictions` argument.
    """

    def __init__(
        self,
        dataset: CachedDataset,
        results: Sequence[FoldResult],
        predictions: AnyPredictions | None,
    ) -> None:
        """Index the test images of all folds."""
        self.predictions = predictions
        self._dataset = dataset
        # For each row of `predictions`: its fold's result, and its row within that.
        self._fold_rows = [
            (result, row) for result in results for row in range(len(result.test["index"]))
        ]

    def select_samples(self) -> list[Example]:
        """Return up to `_EXAMPLE_COUNT` evenly spaced test images."""
        return [self._make_example(row) for row in self._space_rows(_EXAMPLE_COUNT)]

    def select_for_report(self) -> list[Example]:
        """Return the worst errors, then larger, evenly spaced images if the model has regions."""
        if self.predictions is None:
            return [
                self._make_example(row, is_sample=True) for row in self._space_rows(_EXAMPLE_COUNT)
            ]
        error_rows = self.predictions.rank_errors()[:_EXAMPLE_COUNT]
        examples = [self._make_example(row) for row in error_rows]
        first_result, _ = self._fold_rows[0]
        if "regions" in first_result.test:
            sample_rows = self._space_rows(_REGION_EXAMPLE_COUNT)
            examples += [self._make_example(row, is_sample=True) for row in sample_rows]
        return examples

    def _space_rows(self, count: int) -> np.ndarray:
        """Return up to `count` evenly spaced rows of the predictions of all folds."""
        return np.unique(np.linspace(0, len(self._fold_rows) - 1, count, dtype=int))

    def _make_example(self, row: int, is_sample: bool = False) -> Example:
        """Return the example for a row of the predictions of all folds."""
        result, fold_row = self._fold_rows[row]
        image_index = int(result.test["index"][fold_row])
        packed_regions = result.test.get("regions")
        pixels = self._decode_original(image_index) if is_sample else None
        return Example(
            pixels or self._load_pixels(image_index),
            self._dataset.data.images[image_index],
            "" if self.predictions is None else self.predictions.describe_row(row),
            None if packed_regions is None else Regions.unpack(packed_regions[fold_row]),
            result.objects,
            is_sample,
        )

    def _decode_original(self, image_index: int) -> Image.Image | None:
        """Return a dataset image with more detail than its cached thumbnail has.

        It is None if the file is no longer readable, or is too large to decode quickly.
        """
        path = self._dataset.files[image_index].path
        with suppress(UserError, OSError), open_image(path) as image:
            if image.format in ("JPEG", "MPO"):  # their decoder can downscale
                image.draft(None, (_REGION_LONG_SIDE_PIXELS, _REGION_LONG_SIDE_PIXELS))
            if image.width * image.height <= _MAX_DECODED_PIXELS:
                upright_image = convert_to_upright_rgb(load_pixels(image, path))
                return downscale_to_fit(upright_image, _REGION_LONG_SIDE_PIXELS)
        return None

    def _load_pixels(self, image_index: int) -> Image.Image:
        """Return a dataset image at its aspect ratio, `_LONG_SIDE_PIXELS` on its longer side.

        It is resized from the cached square thumbnail, since decoding large originals takes
        seconds.
        """
        square = self._dataset.read_column(THUMBNAIL, [image_index])[0].permute(1, 2, 0).numpy()
        file = self._dataset.files[image_index]
        long_side = max(file.width, file.height)
        width = max(1, _LONG_SIDE_PIXELS * file.width // long_side)
        height = max(1, _LONG_SIDE_PIXELS * file.height // long_side)
        return Image.fromarray(square).resize((width, height))
