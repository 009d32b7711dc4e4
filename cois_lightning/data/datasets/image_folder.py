"""A user's dataset with one subdirectory per class (`data=folder`)."""

from collections.abc import Sequence
from pathlib import Path

from cois_lightning.data.datasets.common import attach_supplied_split, find_dataset_directory
from cois_lightning.data.file_discovery import ImageListing
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.labels.aggregation import aggregate_labels
from cois_lightning.data.labels.annotations import make_labeled_image
from cois_lightning.data.labels.split_names import parse_split_name
from cois_lightning.data.labels.text_labels import is_unlabeled_name
from cois_lightning.errors import UserError, format_truncated_list

_ImageDirectories = dict[str, tuple[str, ...]]
"""By image, the names of the directories that contain it, outermost first."""


def load_image_folder(
    root: str | None = None,
    kind: str = "auto",
    classes: Sequence[object] | None = None,
    polarity: bool = False,
    home: str | None = None,
) -> ImageDataset:
    """Load images that are labeled by the name of their directory.

    The layout is `CLASS/`, `SPLIT/CLASS/` or `CLASS/SPLIT/`, where a split is train, val or test.
    Images outside the class directories, or in one such as `unlabeled`, are excluded.

    Args:
        root: The dataset's directory.
        kind: The kind of label: "auto", "classes", "levels" or "rating".
        classes: The classes, in ascending order. By default they are inferred.
        polarity: Map emotions or levels to negative and positive.
        home: The subdirectory of `COIS_DATA` to use if `root` is not given.

    Returns:
        The dataset, with the split of its directories as its published fold.

    Raises:
        UserError: If there are fewer than two classes, class and split directories are siblings,
            or the names fit no label scale.
    """
    root_directory = find_dataset_directory(root, home)
    listing = ImageListing(root_directory)
    listing.log_skipped_files()
    relative_paths = (path.relative_to(root_directory) for path in listing.image_paths)
    directories = {path.as_posix(): path.parent.parts for path in relative_paths}

    unlabeled_reasons = _find_unlabeled_images(directories, classes)
    for image in unlabeled_reasons:
        del directories[image]
    directories = _strip_wrapper_directories(directories)
    directories, splits = _extract_splits(root_directory, directories)
    if len(_get_outermost_names(directories)) < 2:
        raise UserError(
            f"{root_directory} needs a directory of images for each of at least two classes. If "
            "the labels are in a file, use data=table."
        )

    annotated_images = {}
    exclusion_reasons = {}
    for image, names in directories.items():
        if names:
            image_directory = (root_directory / image).parent
            annotated_images[image] = make_labeled_image(image, names[0], source=image_directory)
        else:
            exclusion_reasons[image] = "is in no class directory"
    exclusion_reasons |= unlabeled_reasons
    dataset = aggregate_labels(
        root_directory,
        annotated_images,
        exclusion_reasons,
        kind=kind,
        classes=classes,
        polarity=polarity,
    )
    return attach_supplied_split(dataset, splits)


def _get_outermost_names(directories: _ImageDirectories) -> set[str]:
    """Return the names of the top-level directories that contain images."""
    return {names[0] for names in directories.values() if names}


def _find_unlabeled_images(
    directories: _ImageDirectories, classes: Sequence[object] | None
) -> dict[str, str]:
    """Return the exclusion reason of each image whose class directory is named like `unlabeled`.

    The class directory is the outermost one that neither names a split nor contains all images. A
    name that is among `classes` never counts as unlabeled.
    """
    name_sets = [set(names) for names in set(directories.values()) if names]
    wrapper_names = set.intersection(*name_sets) if name_sets else set()
    reasons = {}
    for image, names in directories.items():
        candidates = (
            name for name in names if name not in wrapper_names and not parse_split_name(name)
        )
        class_directory = next(candidates, "")
        if is_unlabeled_name(class_directory, classes):
            reasons[image] = f"has no label: it is in {class_directory}"
    return reasons


def _strip_wrapper_directories(directories: _ImageDirectories) -> _ImageDirectories:
    """Drop the outer directories that have no sibling, as an extracted archive often has."""
    while len(_get_outermost_names(directories)) == 1:
        if all(len(names) <= 1 for names in directories.values()):
            break
        directories = {image: names[1:] for image, names in directories.items()}
    return directories


def _extract_splits(
    root_directory: Path, directories: _ImageDirectories
) -> tuple[_ImageDirectories, dict[str, str]]:
    """Separate the directory level that names splits from a `SPLIT/CLASS` or `CLASS/SPLIT` layout.

    Returns:
        `directories` without that level, and "train", "val" or "test" by image. Without split
        directories, `directories` is unchanged and the second dictionary is empty.

    Raises:
        UserError: If split directories have siblings that are not splits.
    """
    if _is_class_above_split(directories):
        directories = {image: tuple(reversed(names[:2])) for image, names in directories.items()}
    outermost_names = _get_outermost_names(directories)
    split_names = set(filter(parse_split_name, outermost_names))
    if not split_names:
        return directories, {}
    if other_names := sorted(outermost_names - split_names):
        raise UserError(
            f"{root_directory} has {format_truncated_list(other_names)} beside "
            f"{format_truncated_list(sorted(split_names))}. "
            "Put every class directory under train, val and test, or none."
        )
    splits = {image: parse_split_name(names[0]) for image, names in directories.items() if names}
    return {image: names[1:] for image, names in directories.items()}, splits


def _is_class_above_split(directories: _ImageDirectories) -> bool:
    """Return whether the layout is `CLASS/SPLIT/`, as in `positive/train/1.jpg`."""
    if any(map(parse_split_name, _get_outermost_names(directories))):
        return False
    second_names = {names[1] if len(names) > 1 else "" for names in directories.values() if names}
    return bool(second_names) and all(map(parse_split_name, second_names))
