"""Find the images that duplicate a saved model's training images."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cois_lightning.cache.code_digest import compute_code_digest
from cois_lightning.cache.maintenance import mark_used
from cois_lightning.cache.store import ENTRY_DIGEST_LENGTH, FeatureStore
from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.data.duplicates.perceptual_hash import iter_hash_matches
from cois_lightning.data.duplicates.reference_search import (
    compute_descriptor,
    find_reference_duplicates,
)
from cois_lightning.data.image_io import decode_views
from cois_lightning.errors import UserError
from cois_lightning.features import ImageFile
from cois_lightning.runtime.hardware import Hardware
from cois_lightning.runtime.prefetch import prefetch_map
from cois_lightning.runtime.progress import make_progress_bar
from cois_lightning.storage.atomic import write_cache_entry
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.json_files import read_json

log = logging.getLogger(__name__)

_BATCH_SIZE = 256


def find_training_duplicates(
    training_hashes: Mapping[str, Tensor],
    training_paths: Mapping[str, Path],
    query_sha256s: Sequence[str],
    read_queries: Callable[[Sequence[int]], Tensor],
) -> set[tuple[int, str]]:
    """Match query images by SHA-256, by perceptual hash, and by the full duplicate search.

    Args:
        training_hashes: The perceptual hash of each training image, by its SHA-256 digest.
        training_paths: The training images that are on disk, by their SHA-256 digests. The full
            search covers only these.
        query_sha256s: The SHA-256 digest of each query image.
        read_queries: Maps query indices to their `(count, 3, 160, 160)` thumbnails.

    Returns:
        Pairs of a query index and the SHA-256 digest of a training image that it duplicates.
    """
    pairs = set()
    pending = []
    for index, sha256 in enumerate(query_sha256s):
        if sha256 in training_hashes:
            pairs.add((index, sha256))
        else:
            pending.append(index)
    if not (pending and training_hashes):
        return pairs
    training_sha256s = list(training_hashes)
    reference_hashes = torch.stack(list(training_hashes.values()))
    for indices in batched(pending, _BATCH_SIZE, strict=False):
        for position, hash_index in iter_hash_matches(read_queries(indices), reference_hashes):
            pairs.add((indices[position], training_sha256s[hash_index]))
    if training_paths:
        search_results = _ReferenceIndex(training_paths).search(
            [query_sha256s[index] for index in pending],
            lambda positions: read_queries([pending[position] for position in positions]),
        )
        pairs |= {(pending[position], sha256) for position, sha256 in search_results}
    return pairs


class _ReferenceIndex:
    """The training images on disk, with cached descriptors and search results.

    Args:
        paths: The images, by their SHA-256 digests.
    """

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._sha256s = sorted(paths)
        # Neither the cache nor the decoder reads the width and the height.
        self._files = [ImageFile(paths[sha256], sha256, 0, 0) for sha256 in self._sha256s]
        store = FeatureStore(Hardware.choose("cpu"), decode_views)
        self._thumbnails = store.get_directory(THUMBNAIL)
        self._cache_directory = store.root / "copies"
        search_digest = compute_code_digest(find_reference_duplicates)
        self._key = compute_digest(self._sha256s, store.decoder_digest, search_digest)
        self._is_complete = True  # whether every thumbnail so far could be read

    def search(
        self, query_sha256s: Sequence[str], read_queries: Callable[[Sequence[int]], Tensor]
    ) -> list[tuple[int, str]]:
        """Return pairs of a query index and the SHA-256 digest of a reference it duplicates."""
        entry_digest = compute_digest(self._key, query_sha256s)
        path = self._cache_directory / f"{entry_digest[:ENTRY_DIGEST_LENGTH]}.json"
        mark_used(path)
        try:
            pairs = read_json(path)
        except OSError, ValueError:
            descriptors = self._load_descriptors()
            pairs = find_reference_duplicates(
                len(query_sha256s), read_queries, descriptors, self._read_thumbnail
            )
            self._write_entry(path, json.dumps(sorted(pairs)).encode())
        return [(query_index, self._sha256s[index]) for query_index, index in pairs]

    def _read_thumbnail(self, index: int) -> Tensor:
        """Return a reference's cached or decoded thumbnail, or a black one if it is unreadable."""
        thumbnail = self._thumbnails.get(self._files[index])
        if thumbnail is not None:
            return thumbnail
        try:
            return decode_views(self._files[index], [THUMBNAIL])[0]
        except UserError as error:
            log.warning("Only the hash of a training image is compared. %s", error)
            self._is_complete = False
            return torch.zeros(3, THUMBNAIL.size, THUMBNAIL.size, dtype=torch.uint8)

    def _load_descriptors(self) -> Tensor:
        """Return the `(references, 504)` descriptors, computing them once per set of images."""
        path = self._cache_directory / f"{self._key[:ENTRY_DIGEST_LENGTH]}.safetensors"
        mark_used(path)
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["descriptors"]
        batches = list(batched(range(len(self._files)), _BATCH_SIZE, strict=False))
        results = prefetch_map(self._compute_descriptors, batches)
        title = "Indexing training images"
        bar = make_progress_bar(title, len(batches), "batch", delay=5, iterable=results)
        descriptors = torch.cat(list(bar))
        self._write_entry(path, save({"descriptors": descriptors}))
        return descriptors

    def _compute_descriptors(self, indices: Sequence[int]) -> Tensor:
        """Return the `(count, 504)` descriptors of the references at `indices`."""
        return torch.stack([compute_descriptor(self._read_thumbnail(index)) for index in indices])

    def _write_entry(self, path: Path, content: bytes) -> None:
        """Write `content` to the cache, unless an unreadable reference made it incomplete."""
        if self._is_complete:
            with suppress(OSError), write_cache_entry(path) as temp_path:  # the cache is optional
                temp_path.write_bytes(content)
