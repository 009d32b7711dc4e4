"""Cluster-robust intervals of means and of their differences."""

import numpy as np
import pytest

from cois_lightning.evaluation.clustered import estimate_clustered_mean, make_cells
from cois_lightning.evaluation.ppi import PPISample


def make_clustered_ratings():
    """Return the cluster, group and rating of 4,000 rows, in 20 clusters that span 2 groups."""
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(20), 200)
    groups = np.arange(4000) % 2
    ratings = rng.normal(size=(20, 2))[clusters, groups] + rng.normal(size=20)[clusters]
    return clusters, groups, ratings + rng.normal(size=4000)


def estimate_masked_mean(ratings, clusters, mask):
    """Return the clustered estimate of the mean of `ratings[mask]`, with every row labeled."""
    indices = np.arange(mask.sum())
    sample = PPISample.from_simple_random_sample(
        np.zeros((len(indices), 1)), indices, ratings[mask, None]
    )
    cells = make_cells(clusters[mask], indices)
    return estimate_clustered_mean(sample, 0, cells, ratings.min(), ratings.max())


def compute_statsmodels_intervals(ratings, regressors, clusters):
    """Return the cluster-robust interval of each coefficient of a linear regression."""
    from statsmodels.api import OLS

    model = OLS(ratings, regressors)
    return model.fit(cov_type="cluster", cov_kwds={"groups": clusters}, use_t=True).conf_int()


def test_clustered_mean_matches_statsmodels():
    clusters, _, ratings = make_clustered_ratings()
    (expected,) = compute_statsmodels_intervals(ratings, np.ones(4000), clusters)
    actual = estimate_masked_mean(ratings, clusters, np.ones(4000, bool)).robust
    assert np.ravel(actual[1:]) == pytest.approx(expected, abs=0.01)


def test_difference_across_shared_clusters_matches_statsmodels():
    clusters, groups, ratings = make_clustered_ratings()
    _, expected = compute_statsmodels_intervals(ratings, np.c_[np.ones(4000), groups], clusters)
    first = estimate_masked_mean(ratings, clusters, groups == 0)
    second = estimate_masked_mean(ratings, clusters, groups == 1)
    assert np.ravel(second.subtract(first)[1:]) == pytest.approx(expected, abs=0.03)
