"""The exact sign-flip test of paired differences, and an interval that agrees with it."""

import numpy as np
from scipy.special import ndtr, stdtr, stdtrit
from scipy.stats import binom

_TAIL_PROBABILITY = 0.025
_MAX_OPERATIONS = 500_000_000  # of the exact convolution
_BINOMIAL_COST = 10  # of one binomial probability, in operations
_MIN_BOUND_MAGNITUDE = 1e-12


def compute_tail_probabilities(differences: np.ndarray) -> tuple[float, float]:
    """Compute the one-sided p-values of the exact sign-flip test.

    Under the null hypothesis each difference is as likely to have the opposite sign. If all are 0
    or ±1, this is McNemar's exact test. Where the exact distribution would be too expensive, a
    normal approximation with a continuity correction replaces it.

    Args:
        differences: The integer difference in each independent unit, `(units,)`.

    Returns:
        The p-value for a positive sum, and the p-value for a negative sum.
    """
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, 1.0
    differences = differences // np.gcd.reduce(abs(differences))
    positive_sum = int(differences[differences > 0].sum())
    negative_sum = -int(differences[differences < 0].sum())
    below, at_or_below = _compute_lower_tail(abs(differences), min(positive_sum, negative_sum))
    if positive_sum >= negative_sum:
        return at_or_below, 1 - below
    return 1 - below, at_or_below


def compute_lower_bound(
    estimate: float, standard_error: float, degrees_of_freedom: float, p_value: float
) -> float:
    """Return a 97.5% lower confidence bound that is positive if and only if `p_value` < 0.025.

    The bound is a quantile of Student's t distribution around `estimate`, rescaled on each side
    of 0 so that its probability below 0 is `p_value`. If the two already agree, it is the usual
    t bound.

    Args:
        estimate: The observed difference.
        standard_error: Its standard error, which must be positive.
        degrees_of_freedom: Those of `standard_error`.
        p_value: The one-sided p-value for a positive difference; at least 0.5 if `estimate` <= 0.

    Returns:
        The lower bound, which is never exactly 0.
    """
    below_zero = stdtr(degrees_of_freedom, -estimate / standard_error)
    if p_value < _TAIL_PROBABILITY:
        level = np.interp(_TAIL_PROBABILITY, [p_value, 0.5], [below_zero, 0.5])
    else:
        level = max(below_zero * _TAIL_PROBABILITY / p_value, np.finfo(float).tiny)
    bound = float(estimate + standard_error * stdtrit(degrees_of_freedom, level))
    # Rounding error must not move the bound across 0.
    if p_value < _TAIL_PROBABILITY:
        return max(bound, _MIN_BOUND_MAGNITUDE)
    return min(bound, -_MIN_BOUND_MAGNITUDE)


def _compute_lower_tail(magnitudes: np.ndarray, threshold: int) -> tuple[float, float]:
    """Return P(S < threshold) and P(S <= threshold) for the sum S of a random subset.

    The subset includes each of the positive integer `magnitudes` with probability 1/2. The result
    is exact, or a normal approximation if that would exceed `_MAX_OPERATIONS`.
    """
    values, counts = np.unique(magnitudes, return_counts=True)
    mode = values[counts.argmax()]
    remaining = magnitudes[magnitudes != mode]
    if (len(remaining) + _BINOMIAL_COST) * threshold > _MAX_OPERATIONS:
        deviation = np.sqrt(np.square(magnitudes, dtype=float).sum()) / 2
        limits = threshold + np.array([-0.5, 0.5]) - magnitudes.sum() / 2
        below, at_or_below = ndtr(limits / deviation)
        return float(below), float(at_or_below)
    # The most frequent magnitude contributes a binomial, with which the others are convolved.
    probabilities = np.zeros(threshold + 1)
    probabilities[::mode] = binom.pmf(np.arange(threshold // mode + 1), counts.max(), 0.5)
    for magnitude in remaining.tolist():
        probabilities[magnitude:] += probabilities[:-magnitude]
        probabilities /= 2
    return float(probabilities[:-1].sum()), float(probabilities.sum())
