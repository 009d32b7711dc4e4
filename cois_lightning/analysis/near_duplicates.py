"""Decode scored files, and compare them with a model's training images. This imports torch."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import torch

from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.data.image_io import read_image, render_view
from cois_lightning.data.overlap_search import find_training_duplicates
from cois_lightning.errors import UserError
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.runtime.prefetch import prefetch_map
from cois_lightning.runtime.progress import make_progress_bar
from cois_lightning.storage.digests import compute_file_sha256

_BATCH_SIZE = 2048  # thumbnails in memory, at 77 kB each


def find_near_duplicates(
    model_directory: Path, training_paths: Mapping[str, Path], files: Sequence[Path]
) -> set[Path]:
    """Find the files that are duplicates or near-duplicates of a model's training images.

    Args:
        model_directory: The saved model, which has the hashes of its training images.
        training_paths: The training images that are on this machine, by their SHA-256.
        files: The files to check. Those that can't be decoded as images are ignored.

    Returns:
        The matching `files`.
    """
    training_hashes = SavedModel(model_directory).load_training_hashes()
    decoded = prefetch_map(_read_query, files)
    progress = make_progress_bar(
        "Checking for overlap", len(files), "image", delay=2, iterable=decoded
    )
    duplicates = set()
    for batch in batched(filter(None, progress), _BATCH_SIZE, strict=False):
        paths, sha256s, thumbnails = zip(*batch, strict=True)
        pairs = find_training_duplicates(
            training_hashes, training_paths, sha256s, partial(_stack_thumbnails, thumbnails)
        )
        duplicates |= {paths[index] for index, _ in pairs}
    return duplicates


def _read_query(file: Path) -> tuple[Path, str, torch.Tensor] | None:
    """Return a file's path, SHA-256 and thumbnail, or None if it isn't a readable image."""
    try:
        return file, compute_file_sha256(file), render_view(read_image(file), THUMBNAIL)
    except UserError, OSError:  # such as for a video, which no model trains on
        return None


def _stack_thumbnails(thumbnails: Sequence[torch.Tensor], indices: Sequence[int]) -> torch.Tensor:
    """Stack the `thumbnails` at `indices` into one batch."""
    return torch.stack([thumbnails[index] for index in indices])
