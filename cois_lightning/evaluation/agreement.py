"""Krippendorff's alpha among raters, and between a model and the raters."""

import numpy as np

from cois_lightning.errors import make_unknown_choice_error

_LEVELS_OF_MEASUREMENT = ("nominal", "ordinal", "interval")


def compute_krippendorff_alpha(annotations: np.ndarray, level: str) -> float | None:
    """Compute Krippendorff's alpha: 1 for full agreement, and 0 for agreement by chance.

    Args:
        annotations: Class indices or ratings, `(images, raters)`, with NaN where one is missing.
        level: The level of measurement: "nominal", "ordinal" or "interval".

    Returns:
        Alpha, or None if the images with several annotations have fewer than two distinct values.

    Raises:
        UserError: If `level` is unknown.
    """
    if level not in _LEVELS_OF_MEASUREMENT:
        raise make_unknown_choice_error("level of measurement", level, _LEVELS_OF_MEASUREMENT)
    annotations = np.array(annotations, float)
    annotations = annotations[np.isfinite(annotations).sum(axis=1) > 1]
    is_present = np.isfinite(annotations)
    values, value_indices, value_counts = np.unique(
        annotations[is_present], return_inverse=True, return_counts=True
    )
    if len(values) < 2:
        return None
    rater_counts = is_present.sum(axis=1)
    total_count = is_present.sum()
    # Each distance is a sum over all ordered pairs of annotations: of one image, or of the dataset.
    if level == "nominal":
        equal_pair_counts = sum((annotations == value).sum(axis=1) ** 2 for value in values)
        image_distances = rater_counts**2 - equal_pair_counts
        total_distance = total_count**2 - (value_counts**2).sum()
    else:
        if level == "ordinal":  # the ordinal distance is the interval distance between mid-ranks
            mid_ranks = value_counts.cumsum() - value_counts / 2
            annotations[is_present] = mid_ranks[value_indices]
        image_distances = 2 * rater_counts**2 * np.nanvar(annotations, axis=1)
        total_distance = 2 * total_count**2 * annotations[is_present].var()
    observed_distance = (image_distances / (rater_counts - 1)).sum()
    return float(1 - (total_count - 1) * observed_distance / total_distance)


def compute_rater_and_model_alphas(
    annotations: np.ndarray, predicted: np.ndarray, level: str
) -> dict[str, float | None]:
    """Compute Krippendorff's alpha among the raters, and between the model and single raters.

    The prediction is paired with each annotation. A majority label is less noisy than any rater, so
    agreement with it would overstate the model's.

    Args:
        annotations: Class indices or ratings, `(images, raters)`, with NaN where one is missing.
        predicted: The model's class indices or ratings, `(images,)`.
        level: The level of measurement: "nominal", "ordinal" or "interval".

    Returns:
        The alphas under the keys "raters" and "model". One that is undefined is None.
    """
    annotations = np.asarray(annotations, float)
    predicted_column = np.asarray(predicted)[:, None]
    pairs = np.stack(np.broadcast_arrays(predicted_column, annotations), axis=-1)
    return {
        "raters": compute_krippendorff_alpha(annotations, level),
        "model": compute_krippendorff_alpha(pairs.reshape(-1, 2), level),
    }
