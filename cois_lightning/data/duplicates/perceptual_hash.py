"""Perceptual hashes, by which a saved model recognizes near-duplicates of its training images.

A hash is the signs of 128 fixed random projections of an image's detail, which are too few to
reconstruct the image. Those 16 bytes are followed by one that is 1 if the hash was converted from
model format 1, which stored a 12x12 spectrum of the entire image.

Hashes are stored with models, so their computation must stay bit-identical.
"""

from collections.abc import Iterator
from functools import cache
from hashlib import shake_128

import cv2
import numpy as np
import torch
from torch import Tensor

from cois_lightning.data.duplicates.content_crop import (
    FULL_BOX,
    ContentRegion,
    compute_spectrum,
    crop_and_resize,
    find_content_region,
    to_grayscale,
)

_BIT_COUNT = 128
_PHOTO_FREQUENCY_COUNT = 20
_FORMAT1_FREQUENCY_COUNT = 12
_STROKE_MAP_SIZE = 80
_STROKE_GRADIENT_SCALE = 8
_HASH_BACKGROUND_TOLERANCE = 4  # gray levels
# A duplicate's border may be detected differently from its original's, so a query tries several.
_QUERY_BACKGROUND_TOLERANCES = (2, 4, 6, 9, 14)
_MIN_SIGN_AGREEMENT = 0.86
_MIN_BORDERLESS_AREA_FRACTION = 0.8


def compute_perceptual_hashes(thumbnails: Tensor) -> Tensor:
    """Compute the perceptual hash of each image's content region.

    Args:
        thumbnails: `(images, 3, 160, 160)` uint8 thumbnails.

    Returns:
        `(images, 17)` uint8 hashes.
    """
    details = []
    for thumbnail in thumbnails:
        grayscale = to_grayscale(thumbnail)
        region = find_content_region(grayscale, _HASH_BACKGROUND_TOLERANCE)
        details.append(_extract_detail(grayscale, region))
    return _pack_hashes(details, is_format1=False)


def hash_format1_spectra(spectra: Tensor) -> Tensor:
    """Convert the spectra that a model of format 1 stores into perceptual hashes.

    Args:
        spectra: The 144 coefficients of each image, `(images, 144)` or `(images, 12, 12)`.

    Returns:
        `(images, 17)` uint8 hashes, whose last byte is 1.
    """
    return _pack_hashes(list(spectra.float().numpy()), is_format1=True)


def iter_hash_matches(thumbnails: Tensor, reference_hashes: Tensor) -> Iterator[tuple[int, int]]:
    """Match images, and their mirror images, against stored perceptual hashes.

    Args:
        thumbnails: `(images, 3, 160, 160)` uint8 thumbnails of the query images.
        reference_hashes: `(references, 17)` uint8 hashes.

    Yields:
        Pairs of an index into `thumbnails` and an index into `reference_hashes`.
    """
    hash_bytes = reference_hashes.numpy()
    reference_signs = _unpack_signs(hash_bytes[:, :-1])
    is_format1 = hash_bytes[:, -1] > 0
    current_indices = np.flatnonzero(~is_format1)
    format1_indices = np.flatnonzero(is_format1)
    current_signs = reference_signs[current_indices]
    format1_signs = reference_signs[format1_indices]
    for query_index, thumbnail in enumerate(thumbnails):
        grayscale = to_grayscale(thumbnail)
        orientations = (grayscale, cv2.flip(grayscale, 1))
        details = [detail for image in orientations for detail in _extract_query_details(image)]
        for reference_index in current_indices[_match_signs(details, current_signs)]:
            yield query_index, int(reference_index)
        # The spectrum of an entire image is uninformative if most of the image is a border.
        if len(format1_indices) == 0 or _has_large_border(grayscale):
            continue
        spectra = [
            compute_spectrum(image, FULL_BOX, _FORMAT1_FREQUENCY_COUNT) for image in orientations
        ]
        for reference_index in format1_indices[_match_signs(spectra, format1_signs)]:
            yield query_index, int(reference_index)


def _match_signs(details: list[np.ndarray], reference_signs: np.ndarray) -> np.ndarray:
    """Return the `(references,)` mask of the hashes that match any of one query's `details`.

    `details` are the arrays that would be hashed, and `reference_signs` the `(references, 128)`
    hash bits as -1 and 1. A match is an agreement above 0.86, on a scale from -1 to 1 that weights
    each of the query's projections by its magnitude.
    """
    projections = np.stack([_project_detail(detail) for detail in details])
    agreements = reference_signs @ projections.T / (abs(projections).sum(axis=1) + 1e-6)
    return agreements.max(axis=1) > _MIN_SIGN_AGREEMENT


def _has_large_border(grayscale: np.ndarray) -> bool:
    """Return whether a thumbnail is line art, or its content covers less than 80% of it."""
    region = find_content_region(grayscale)
    left, top, right, bottom = region.box
    content_area = (right - left) * (bottom - top)
    return region.is_line_art or content_area < _MIN_BORDERLESS_AREA_FRACTION * grayscale.size


def _extract_query_details(grayscale: np.ndarray) -> list[np.ndarray]:
    """Return the result of `_extract_detail` for each plausible content region of a thumbnail.

    A duplicate's border may be detected differently from its original's, so this tries several
    background tolerances, and also the entire thumbnail.
    """
    regions = {
        find_content_region(grayscale, tolerance) for tolerance in _QUERY_BACKGROUND_TOLERANCES
    }
    regions |= {ContentRegion(FULL_BOX), ContentRegion(FULL_BOX, is_line_art=True)}
    return [_extract_detail(grayscale, region) for region in regions]


def _extract_detail(grayscale: np.ndarray, region: ContentRegion) -> np.ndarray:
    """Return the values to hash: a `(20, 20)` spectrum, or an `(80, 80)` map of line art."""
    if region.is_line_art:
        # Cards and screenshots of text share their layout, and differ only in their strokes.
        blurred = cv2.GaussianBlur(grayscale.astype(np.float32), (0, 0), 1)
        stroke_map = np.tanh(cv2.Sobel(blurred, -1, 1, 1) / _STROKE_GRADIENT_SCALE)
        return crop_and_resize(stroke_map, FULL_BOX, _STROKE_MAP_SIZE)
    coefficients = compute_spectrum(
        grayscale, region.box, _PHOTO_FREQUENCY_COUNT, center_weighted=True
    )
    limit = 2 * np.median(abs(coefficients))  # so that no strong edge decides the hash
    return coefficients.clip(-limit, limit)


def _pack_hashes(details: list[np.ndarray], is_format1: bool) -> Tensor:
    """Hash each array of `details` to 17 uint8 values, `(images, 17)`.

    The first 16 bytes are the packed signs of its random projections. The last is `is_format1`,
    which marks a hash that was converted from model format 1.
    """
    rows = [[*np.packbits(_project_detail(detail) > 0), is_format1] for detail in details]
    return torch.tensor(np.array(rows, np.uint8))


def _project_detail(detail: np.ndarray) -> np.ndarray:
    """Project the flattened array `detail` onto 128 fixed random sign vectors, `(128,)`."""
    return detail.ravel() @ _get_projection_matrix()[: detail.size]


@cache
def _get_projection_matrix() -> np.ndarray:
    """Return `(6400, 128)` random signs that are the same under every version of every library."""
    random_bytes = shake_128(b"cois").digest(_STROKE_MAP_SIZE**2 * _BIT_COUNT // 8)
    return _unpack_signs(np.frombuffer(random_bytes, np.uint8).reshape(-1, _BIT_COUNT // 8))


def _unpack_signs(packed_bits: np.ndarray) -> np.ndarray:
    """Convert `(rows, 16)` bytes to `(rows, 128)` float32 values of -1 and 1."""
    return 2 * np.unpackbits(packed_bits, axis=1).astype(np.float32) - 1
