"""Class names and helpers that several dataset loaders share."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.labels.aggregation import aggregate_labels
from cois_lightning.data.labels.annotations import make_labeled_image
from cois_lightning.errors import UserError
from cois_lightning.storage.paths import get_data_root, validate_data_root

log = logging.getLogger(__name__)

MIKELS_EMOTIONS = (
    "amusement",
    "anger",
    "awe",
    "contentment",
    "disgust",
    "excitement",
    "fear",
    "sadness",
)
"""The eight emotions of Mikels et al., in alphabetical order."""

SENTIMENT_CLASSES = ("negative", "neutral", "positive")
"""The three sentiment classes, in ascending order."""


def find_dataset_directory(root: str | None, default_name: str | None) -> Path:
    """Locate a dataset that the user supplies.

    Args:
        root: The value of `data.root`.
        default_name: The subdirectory of `COIS_DATA` to use without `root`, if any.

    Returns:
        An existing directory.

    Raises:
        UserError: If `root` is not a directory, or is not given and there is no default.
    """
    if root:
        return validate_data_root(root)
    message = "Set data.root to the directory of images"
    if not default_name:
        raise UserError(f"{message}.")
    default_directory = get_data_root() / default_name
    if not default_directory.is_dir():
        raise UserError(f"{message}, or extract the dataset into {default_directory}.")
    return default_directory


def check_sample_size(sample: object) -> None:
    """Validate the option that selects a sample of a public dataset.

    Args:
        sample: The value of `data.sample`.

    Raises:
        UserError: If `sample` is neither None nor a positive integer.
    """
    if sample is not None and not (isinstance(sample, int) and sample > 0):
        raise UserError(f"data.sample is {sample}, and must be a number of images, such as 3000.")


def build_public_dataset(
    directory: Path, labels: Mapping[Path, object], **scale_options: Any
) -> ImageDataset:
    """Build a public dataset that has one label per image.

    Args:
        directory: The dataset's root.
        labels: The label of each image file below `directory`.
        **scale_options: Keyword arguments of `LabelScale.infer`.

    Returns:
        The dataset, marked as not supplied by the user.

    Raises:
        UserError: If `labels` is empty.
    """
    if not labels:
        raise UserError(f"{directory} holds none of the dataset's images. Check data.root.")
    annotated_images = {}
    for path, label in labels.items():
        image = path.relative_to(directory).as_posix()
        annotated_images[image] = make_labeled_image(image, label, source=path)
    dataset = aggregate_labels(directory, annotated_images, {}, **scale_options)
    return replace(dataset, user_supplied=False)


def attach_supplied_split(dataset: ImageDataset, splits: Mapping[str, str]) -> ImageDataset:
    """Make the split that comes with a dataset its published fold.

    Without test images, the validation images become the test split.

    Args:
        dataset: The dataset.
        splits: "train", "val" or "test", by image. An image without an entry is in no split.

    Returns:
        The dataset with one published fold, or unchanged if `splits` has no training images or
        only training images.
    """
    train_images = [image for image in dataset.images if splits.get(image) == "train"]
    val_images = [image for image in dataset.images if splits.get(image) == "val"]
    test_images = [image for image in dataset.images if splits.get(image) == "test"]
    if not train_images or not (val_images or test_images):
        return dataset
    if not test_images:
        log.info("The dataset has no test split, so its validation split serves as one.")
        test_images = val_images
        val_images = []
    log.info("The dataset's supplied split is used, except under split=kfold.")
    return replace(
        dataset,
        published_folds=lambda: [(train_images + val_images, test_images)],
        published_val=frozenset(val_images),
    )
