"""Design effects: effective sample sizes of observations that are correlated within clusters."""

import numpy as np
from scipy.special import ndtri, stdtrit

UPPER_QUANTILE = 0.975
"""The quantile at the upper bound of a two-sided 95% interval."""

NORMAL_CRITICAL_VALUE = float(ndtri(UPPER_QUANTILE))
"""That quantile of the standard normal distribution."""


def compute_effective_count(weights: np.ndarray) -> float:
    """Compute Kish's effective sample size.

    Args:
        weights: The weights of the observations, `(observations,)`.

    Returns:
        The number of equally weighted observations whose mean has the same variance.
    """
    return float(weights.sum() ** 2 / (weights @ weights))


def compute_critical_value(cluster_count: float) -> float:
    """Compute the critical value of a two-sided 95% Student's t interval.

    Args:
        cluster_count: The effective number of clusters.

    Returns:
        The factor by which a standard error is multiplied.
    """
    return float(stdtrit(compute_degrees_of_freedom(cluster_count), UPPER_QUANTILE))


def compute_degrees_of_freedom(cluster_count: float) -> float:
    """Compute the degrees of freedom of a cluster-robust variance.

    Args:
        cluster_count: The effective number of clusters.

    Returns:
        One less than `cluster_count`, and at least 1.
    """
    return max(cluster_count - 1, 1)


def compute_effective_size(
    proportion: float, variance: float, image_count: float, cluster_count: float
) -> float:
    """Compute the effective sample size of a proportion, given its cluster-robust variance.

    One pseudo-observation with the largest possible design effect is added. A proportion of 0 or 1
    has no observed variance, and therefore gets the size `cluster_count`.

    Args:
        proportion: The estimate, from 0 to 1.
        variance: Its cluster-robust variance.
        image_count: The effective number of images.
        cluster_count: The effective number of clusters.

    Returns:
        The number of independent images whose normal interval equals the clustered t interval.
    """
    image_variance = proportion * (1 - proportion) + 1 / image_count
    size = image_variance / (variance + 1 / (image_count * cluster_count))
    return size * (NORMAL_CRITICAL_VALUE / compute_critical_value(cluster_count)) ** 2


def compute_rate_effective_size(
    successes: np.ndarray, trials: np.ndarray, cluster_ids: np.ndarray
) -> float:
    """Compute the effective sample size of a rate, by a jackknife over clusters.

    The rate is `successes.sum() / trials.sum()`, as for precision or recall.

    Args:
        successes: Each image's contribution to the numerator, `(images,)`.
        trials: Each image's contribution to the denominator, `(images,)`.
        cluster_ids: Each image's cluster, `(images,)`.

    Returns:
        The effective sample size, which is at least the effective number of clusters.
    """
    has_trial = trials > 0
    cluster_indices = np.unique(cluster_ids[has_trial], return_inverse=True)[1]
    cluster_successes = np.bincount(cluster_indices, successes[has_trial])
    cluster_trials = np.bincount(cluster_indices, trials[has_trial])
    if len(cluster_trials) == 1:
        return 1.0
    replicates = (successes.sum() - cluster_successes) / (trials.sum() - cluster_trials)
    variance = (len(replicates) - 1) * replicates.var()
    cluster_count = compute_effective_count(cluster_trials)
    rate = successes.sum() / trials.sum()
    size = compute_effective_size(rate, variance, trials.sum(), cluster_count)
    return max(size, cluster_count)
