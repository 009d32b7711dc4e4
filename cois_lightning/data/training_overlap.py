"""Record a model's training images, and detect their overlap with another dataset."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from cois_lightning.data.cached_dataset import CachedDataset
from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.data.overlap_search import find_training_duplicates
from cois_lightning.errors import UserError, format_truncated_list

TrainingHashes = dict[str, Tensor]
"""The perceptual hash of each image that a model was trained on, by its SHA-256 digest."""

_LISTED_DIGEST_LENGTH = 12
_MAX_LISTED_DIGESTS = 30


def collect_training_hashes(dataset: CachedDataset, indices: np.ndarray) -> TrainingHashes:
    """Collect the hashes of training images, to be saved with a model.

    Args:
        dataset: The dataset, with cached thumbnails.
        indices: The dataset indices of the images that the model was trained on.

    Returns:
        The `(17,)` perceptual hash of each image, by its SHA-256 digest.
    """
    return dict(zip(dataset.get_sha256s(indices), dataset.perceptual_hashes[indices], strict=True))


def find_training_overlap_mask(
    training_hashes: TrainingHashes, dataset: CachedDataset, training_paths: Mapping[str, Path]
) -> np.ndarray:
    """Find the images of a dataset that a model was trained on.

    Args:
        training_hashes: The hashes of the model's training images.
        dataset: The dataset to check, with cached thumbnails.
        training_paths: The training images that are still on disk, by their SHA-256 digests.

    Returns:
        An `(images,)` mask, true if an image or any of its duplicates in `dataset` matches a
        training image.
    """
    group_ids = dataset.duplicate_groups
    matches = _match_training_images(training_hashes, dataset, training_paths)
    matched_indices = [index for index, _ in matches]
    return np.isin(group_ids, group_ids[matched_indices])


def check_no_test_overlap(
    training_hashes: TrainingHashes,
    training_paths: Mapping[str, Path],
    dataset: CachedDataset,
    test_indices: np.ndarray,
    option: str,
    remedy: str,
) -> None:
    """Check that an upstream run was not trained on this run's test images.

    Args:
        training_hashes: The hashes of the upstream run's training images.
        training_paths: Those training images that are still on disk, by their SHA-256 digests.
        dataset: This run's dataset, with cached thumbnails.
        test_indices: The dataset indices of this run's test images.
        option: The setting that names the upstream run, for the error message.
        remedy: A sentence that tells the user how to avoid the overlap.

    Raises:
        UserError: If a test image, or another image of its split group, matches a training image.
    """
    matches = _match_training_images(training_hashes, dataset, training_paths)
    group_ids = dataset.split_groups
    matched_groups = group_ids[[index for index, _ in matches]]
    leaked_indices = np.unique(test_indices[np.isin(group_ids[test_indices], matched_groups)])
    if len(leaked_indices) == 0:
        return
    leaked_names = [dataset.data.images[index] for index in leaked_indices]
    leaked_groups = group_ids[leaked_indices]
    # A saved model stores no file names, so only a digest can identify its training image.
    digest_prefixes = {
        sha256[:_LISTED_DIGEST_LENGTH]
        for index, sha256 in matches
        if group_ids[index] in leaked_groups
    }
    raise UserError(
        f"{option} was trained on this run's test images, or on duplicates of them: "
        f"{format_truncated_list(leaked_names)}. {remedy}\n"
        "The SHA-256 digests of its training images begin with "
        f"{format_truncated_list(sorted(digest_prefixes), _MAX_LISTED_DIGESTS)}."
    )


def _match_training_images(
    training_hashes: TrainingHashes, dataset: CachedDataset, training_paths: Mapping[str, Path]
) -> set[tuple[int, str]]:
    """Return pairs of a dataset index and the SHA-256 digest of a training image it duplicates."""
    read_thumbnails = partial(dataset.read_column, THUMBNAIL)
    return find_training_duplicates(
        training_hashes, training_paths, dataset.get_sha256s(), read_thumbnails
    )
