"""Find the labeled posts that a model trained on, on which its accuracy is inflated."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cois_lightning.analysis.model_provenance import (
    describe_missing_model,
    describe_model_mismatch,
    find_exact_overlap,
    get_recorded_model,
)
from cois_lightning.errors import format_count
from cois_lightning.runs.image_paths import locate_training_images
from cois_lightning.runs.model_metadata import BUILTIN_MODEL_DIRECTORY

log = logging.getLogger(__name__)

MAX_OVERLAP_FRACTION = 0.25
"""If more of the labeled images are training images, the rest aren't a representative sample."""


class TrainingOverlap(NamedTuple):
    """The result of `find_training_overlap`.

    Attributes:
        mask: Whether each post has, or may have, a training image or a duplicate, `(posts,)`.
        caveat: What couldn't be checked and the remedy, or "".
    """

    mask: np.ndarray
    caveat: str = ""


def find_training_overlap(
    model_directory: Path | None,
    posts: Sequence[Sequence[Path]],
    sidecar: Mapping[str, Any] | None = None,
) -> TrainingOverlap:
    """Find the posts that overlap a model's training images.

    What cannot be checked counts as overlapping for a user's model, and not for the built-in one.
    Near-duplicates aren't searched for if the overlap already exceeds `MAX_OVERLAP_FRACTION`.

    Args:
        model_directory: The saved model, if it is known.
        posts: The files of each post. A post overlaps if any of its files does.
        sidecar: The scores file's metadata, which verifies that this model made the scores.

    Returns:
        The mask of overlapping posts, and a caveat.
    """
    if not model_directory:
        caveat = (
            "The model that made the scores is unknown, and is assumed not to have trained on the "
            "labelled images. If you trained it, name it with --model."
        )
        return TrainingOverlap(np.zeros(len(posts), bool), caveat)
    if not model_directory.exists():
        caveat = describe_missing_model(model_directory)
        return TrainingOverlap(np.ones(len(posts), bool), caveat)
    if mismatch := describe_model_mismatch(model_directory, sidecar or {}):
        was_builtin = get_recorded_model(sidecar or {}) == BUILTIN_MODEL_DIRECTORY
        caveat = f"{mismatch} Name the original model with --model, or score the images again."
        return TrainingOverlap(np.full(len(posts), not was_builtin), caveat)

    is_builtin = model_directory == BUILTIN_MODEL_DIRECTORY
    absent_files = [[file for file in files if not os.path.isfile(file)] for files in posts]  # noqa: PTH113
    is_absent = np.array(list(map(bool, absent_files)), bool)
    caveats = []
    if is_absent.any():
        example = absent_files[int(is_absent.argmax())][0]
        caveats.append(
            f"{format_count(int(is_absent.sum()), 'labelled image')}, such as {example.name}, "
            "could not be found, so the overlap with the model's training images is unknown. Run "
            "this command in the directory that the image paths are relative to."
        )
    is_overlapping = find_exact_overlap(model_directory, posts)
    if not is_builtin:
        is_overlapping |= is_absent
    if is_overlapping.mean() <= MAX_OVERLAP_FRACTION:
        is_overlapping, limitation = add_near_duplicates(model_directory, posts, is_overlapping)
        if limitation and is_builtin:  # few users have its datasets
            log.info("The built-in model: %s", limitation)
        elif limitation:
            caveats.append(limitation)
    return TrainingOverlap(is_overlapping, " ".join(caveats))


def add_near_duplicates(
    model_directory: Path, posts: Sequence[Sequence[Path]], is_overlapping: np.ndarray
) -> tuple[np.ndarray, str]:
    """Search the posts without a known overlap for near-duplicates of training images.

    It imports torch only if there is a file to compare.

    Args:
        model_directory: The saved model.
        posts: The files of each post.
        is_overlapping: Whether each post is already known to overlap, `(posts,)`.

    Returns:
        The updated mask, and a caveat on the training images that aren't on disk and so were
        compared by hash alone, or "" if there is none.
    """
    pending_indices = np.flatnonzero(~is_overlapping).tolist()
    pending_files = dict.fromkeys(file for index in pending_indices for file in posts[index])
    files = list(filter(os.path.isfile, pending_files))
    if not files:
        return is_overlapping, ""
    training_paths = locate_training_images(model_directory)
    if not (training_paths.by_sha256 or training_paths.missing_count):
        return is_overlapping, training_paths.describe_missing()
    from cois_lightning.analysis.near_duplicates import find_near_duplicates

    duplicates = find_near_duplicates(model_directory, training_paths.by_sha256, files)
    has_duplicate = np.array([not duplicates.isdisjoint(post) for post in posts], bool)
    return is_overlapping | has_duplicate, training_paths.describe_missing()
