"""EmoSet, in eight emotions. The user must obtain it."""

import json
from pathlib import PurePosixPath

from cois_lightning.data.datasets.common import attach_supplied_split, find_dataset_directory
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.labels.aggregation import aggregate_labels
from cois_lightning.data.labels.annotations import make_labeled_image
from cois_lightning.errors import UserError
from cois_lightning.storage.text import read_text


def load_emoset(root: str | None = None, polarity: bool = False) -> ImageDataset:
    """Load EmoSet with its official split.

    Args:
        root: The directory that has `train.json`, `val.json` and `test.json`, or its parent. The
            default is `emoset` in `COIS_DATA`.
        polarity: Map the eight emotions to negative and positive.

    Returns:
        The dataset.

    Raises:
        UserError: If the directory or one of the lists is missing, or a list is malformed.
    """
    directory = find_dataset_directory(root, "emoset")
    if not (directory / "train.json").exists():
        nested_lists = sorted(directory.glob("*/train.json"))
        if nested_lists:
            directory = nested_lists[0].parent
    annotated_images = {}
    splits = {}
    for split in ("train", "val", "test"):
        path = directory / f"{split}.json"
        try:
            # Some releases have an ID between the emotion and the two paths.
            for emotion, *_, image_path, _annotation_path in json.loads(read_text(path)):
                image = str(PurePosixPath(image_path.replace("\\", "/")))
                annotated_images[image] = make_labeled_image(image, emotion, source=path)
                splits[image] = split
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} isn't EmoSet's list of emotions, images and annotations: {error}."
            ) from error
    dataset = aggregate_labels(directory, annotated_images, {}, polarity=polarity)
    return attach_supplied_split(dataset, splits)
