"""Confidence intervals of runs whose folds have only a few images of each class."""

import numpy as np
import pytest

from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from experiments.validity.small_datasets import Design, simulate_runs


def test_balanced_accuracy_interval_covers_that_of_the_equal_accuracy():
    # With equal classes and equal folds, the two metrics are the same number.
    run = Design((5, 5, 5), margin=1).draw_run(np.random.default_rng(0))
    intervals = compute_confidence_intervals(run)
    low, high = intervals["balanced_accuracy"]
    assert low <= intervals["accuracy"][0]
    assert high >= intervals["accuracy"][1]


@pytest.mark.slow
def test_intervals_cover_a_random_classifier_on_30_images():
    rows = simulate_runs(Design((10, 10, 10), margin=0), draw_count=50)
    coverages = {row["measure"]: row["coverage"] for row in rows}
    assert coverages["balanced_accuracy"] >= 0.92
    assert coverages["auc"] >= 0.92
