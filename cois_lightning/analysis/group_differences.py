"""Pairwise differences between the groups that have enough labels."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

from cois_lightning.analysis.estimation import GroupResult
from cois_lightning.evaluation.estimator import BoundedEstimate
from cois_lightning.evaluation.ppi import Estimate


class GroupDifference(NamedTuple):
    """One group's estimates minus another's, with Newcombe intervals.

    Attributes:
        group: The name of the first group.
        reference_group: The name of the group that is subtracted.
        prevalence: The differences in class prevalence, `(classes,)`, if the labels have classes.
        mean: The difference in mean rating, `(1,)`, if the labels are ordered.
    """

    group: str
    reference_group: str
    prevalence: Estimate | None
    mean: Estimate | None


def compute_group_differences(
    groups: Sequence[GroupResult], max_pair_count: int
) -> list[GroupDifference]:
    """Compare the groups that have estimates, without a correction for multiple comparisons.

    Args:
        groups: The results of the groups, without that of the full table.
        max_pair_count: With more pairs than this, each group is compared only with the largest.

    Returns:
        The differences. If all pairs are compared, each is a later group minus an earlier one.
    """
    estimated = [group for group in groups if group.has_estimates]
    if comb(len(estimated), 2) <= max_pair_count:
        pairs = [(later, earlier) for earlier, later in combinations(estimated, 2)]
    else:
        largest = max(estimated, key=lambda group: group.row_count)
        pairs = [(group, largest) for group in estimated if group is not largest]
    return [
        GroupDifference(
            group.name,
            reference.name,
            _subtract_estimates(group.bounded_prevalence, reference.bounded_prevalence),
            _subtract_estimates(group.bounded_mean, reference.bounded_mean),
        )
        for group, reference in pairs
    ]


def _subtract_estimates(
    first: BoundedEstimate | None, second: BoundedEstimate | None
) -> Estimate | None:
    """Return `first - second`, or None if either is missing."""
    return first.subtract(second) if first and second else None
