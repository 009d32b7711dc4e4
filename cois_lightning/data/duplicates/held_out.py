"""Exclude duplicates that cross the boundaries of a split which the user supplied."""

import numpy as np


def find_held_out_duplicates(
    indices: np.ndarray, held_out: np.ndarray, duplicate_groups: np.ndarray
) -> dict[int, int]:
    """Find the images that duplicate a held-out image.

    Args:
        indices: The dataset indices to check.
        held_out: The dataset indices of the validation or test images.
        duplicate_groups: `(images,)` group ids for the entire dataset, equal for duplicates.

    Returns:
        For each of `indices` that has duplicates in `held_out`, the first of those duplicates.
    """
    groups, first_positions = np.unique(duplicate_groups[held_out], return_index=True)
    duplicates = indices[np.isin(duplicate_groups[indices], groups)]
    group_positions = np.searchsorted(groups, duplicate_groups[duplicates])
    originals = held_out[first_positions[group_positions]]
    return dict(zip(duplicates.tolist(), originals.tolist(), strict=True))
