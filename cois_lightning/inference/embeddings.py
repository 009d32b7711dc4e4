"""The embedding of one input, and the mean of several. This module does not import torch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class ImageEmbedding(NamedTuple):
    """The embedding of one image or video.

    Attributes:
        image: The path as it was passed, or None for an input that has no path.
        vector: A unit vector, `(width,)`. It is NaN if `error` is set.
        error: Why the input could not be read, or None.
    """

    image: str | None
    vector: np.ndarray
    error: str | None


def average_embeddings(
    indexed_vectors: Iterable[tuple[int, np.ndarray]], group_count: int, width: int
) -> np.ndarray:
    """Compute the mean direction of each group of vectors, such as a post's images.

    Args:
        indexed_vectors: Pairs of a group index and a unit vector, `(width,)`, in any order.
        group_count: The number of groups.
        width: The number of dimensions.

    Returns:
        Unit vectors in float32, `(group_count, width)`. A group's row is NaN if it has no vector,
            or one that is NaN. It is zero if its vectors add up to zero.
    """
    sums = np.zeros((group_count, width), np.float32)
    has_vector = np.zeros(group_count, bool)
    for group_index, vector in indexed_vectors:
        sums[group_index] += vector
        has_vector[group_index] = True
    # Unlike `np.linalg.norm`, this allocates no second matrix.
    norms = np.sqrt(np.einsum("ij,ij->i", sums, sums))
    sums /= np.maximum(norms, np.finfo(np.float32).tiny)[:, None]
    sums[~has_vector] = np.nan
    return sums
