"""Cluster sizes and coverage counts that the simulations share."""

import numpy as np

Row = dict[str, object]


def make_equal_sizes(cluster_count: int, size: int) -> np.ndarray:
    """Make clusters of equal size.

    Args:
        cluster_count: The number of clusters.
        size: The size of each.

    Returns:
        The sizes, `(cluster_count,)`.
    """
    return np.full(cluster_count, size)


def make_zipf_sizes(cluster_count: int, total: int) -> np.ndarray:
    """Make clusters whose sizes are proportional to 1 / rank.

    Args:
        cluster_count: The number of clusters. Of 20, the largest has 28% of `total`.
        total: The sum of the sizes, before rounding.

    Returns:
        The sizes, `(cluster_count,)`, each at least 1.
    """
    weights = 1 / np.arange(1, cluster_count + 1)
    return np.rint(total * weights / weights.sum()).astype(int).clip(1)


def measure_coverage(bounds: np.ndarray, true_value: np.ndarray | float) -> Row:
    """Measure how often confidence intervals contain the true value.

    Args:
        bounds: The lower and upper bounds, `(draws, 2)`.
        true_value: A scalar, or one value per draw.

    Returns:
        The columns `draws`, `coverage` and the mean `width`.
    """
    low, high = np.transpose(bounds)
    is_covered = (low <= true_value) & (true_value <= high)
    return {
        "draws": len(bounds),
        "coverage": round(float(np.mean(is_covered)), 4),
        "width": round(float(np.mean(high - low)), 4),
    }
