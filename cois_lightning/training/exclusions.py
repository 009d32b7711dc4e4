"""Describe the images that a run excludes: duplicates of held-out images, and unlisted ones."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from cois_lightning.data.splits import Fold
from cois_lightning.errors import format_count, format_truncated_list

log = logging.getLogger(__name__)


def describe_excluded_duplicates(folds: Sequence[Fold], images: Sequence[str]) -> dict[str, str]:
    """Explain which held-out image each excluded image duplicates.

    Args:
        folds: The run's folds.
        images: The names of the dataset's images, by index.

    Returns:
        The reason for each image that any fold excludes, by image name.
    """
    reasons: dict[int, list[str]] = defaultdict(list)
    for fold in folds:
        test_indices = set(fold.test.tolist())
        suffix = f" in fold {fold.number}" if len(folds) > 1 else ""
        for index, original in fold.excluded.items():
            split_name = "test" if original in test_indices else "validation"
            reasons[index].append(f"duplicates the {split_name} image {images[original]}{suffix}")
    return {images[index]: "; ".join(reasons[index]) for index in sorted(reasons)}


def log_excluded_duplicates(folds: Sequence[Fold], images: Sequence[str]) -> None:
    """Warn about the duplicates of held-out images that the folds exclude, if there are any.

    Args:
        folds: The run's folds.
        images: The names of the dataset's images, by index.
    """
    if reasons := describe_excluded_duplicates(folds, images):
        log.warning(
            "Excluded %s of held-out images: %s. left_out.csv lists them all.",
            format_count(
                len(reasons), "duplicate or near-duplicate", "duplicates or near-duplicates"
            ),
            format_truncated_list(reasons),
        )


def log_unlisted_images(folds: Sequence[Fold], images: Sequence[str]) -> None:
    """Warn about the images that are in no split of any fold, because `split.file` omits them.

    Args:
        folds: The run's folds.
        images: The names of the dataset's images, by index.
    """
    listed_indices: set[int] = set()
    for fold in folds:
        listed_indices.update(fold.excluded)
        for split_indices in fold.splits.values():
            listed_indices.update(split_indices.tolist())
    unlisted = [image for index, image in enumerate(images) if index not in listed_indices]
    if unlisted:
        log.warning(
            "%s in no split, and not used: %s.",
            format_count(len(unlisted), "image is", "images are"),
            format_truncated_list(unlisted),
        )
