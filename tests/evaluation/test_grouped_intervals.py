"""Confidence intervals and paired tests for test images that come in groups."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import t as student_t

from cois_lightning.evaluation.confidence_intervals import (
    compute_confidence_intervals,
    compute_wilson_interval,
)
from cois_lightning.evaluation.jackknife import Jackknife
from cois_lightning.evaluation.paired import paired
from experiments.validity.runs import GROUPED_DESIGNS, simulate_comparisons, simulate_single_runs
from tests.helpers.reports import get_correct_mask

EQUAL_GROUPS = GROUPED_DESIGNS["20 groups of 25"]
UNEQUAL_GROUPS = GROUPED_DESIGNS["20 Zipf-sized groups"]


def draw_run(design, seed=0):
    """Return the predictions of one method on a simulated test set."""
    return design.draw_runs(np.random.default_rng(seed), 0)[0][0]


def fit_clustered_mean(values, groups):
    """Return statsmodels' fit of a constant, with cluster-robust standard errors."""
    from statsmodels.api import OLS

    cluster_ids = np.unique(groups, return_inverse=True)[1]
    model = OLS(values.astype(float), np.ones(len(values)))
    return model.fit(cov_type="cluster", cov_kwds={"groups": cluster_ids}, use_t=True)


def test_jackknife_variance_of_accuracy_matches_statsmodels():
    run = draw_run(EQUAL_GROUPS)
    jackknife = Jackknife([run])
    variance = jackknife.compute_variance(jackknife.compute_replicates(run)["accuracy"])
    expected = fit_clustered_mean(get_correct_mask(run), run.groups)
    assert variance == pytest.approx(expected.bse[0] ** 2)
    interval = compute_confidence_intervals(run)["accuracy"]
    assert interval == pytest.approx(expected.conf_int()[0], abs=0.012)


def test_jackknife_replicate_omits_one_group():
    run = draw_run(UNEQUAL_GROUPS)
    replicates = Jackknife([run]).compute_replicates(run)
    scores = [run.select_rows(run.groups != group).compute_metrics() for group in set(run.groups)]
    for metric, values in replicates.items():
        assert sorted(values) == pytest.approx(sorted(score[metric] for score in scores))


def test_one_group_per_fold_keeps_accuracy_interval():
    run = draw_run(EQUAL_GROUPS)
    one_fold_per_group = replace(run, folds=run.groups.astype(int))
    expected = compute_confidence_intervals(run)["accuracy"]
    assert compute_confidence_intervals(one_fold_per_group)["accuracy"] == pytest.approx(expected)


def test_paired_interval_is_close_to_clustered_t_interval():
    (first,), (second,) = EQUAL_GROUPS.draw_runs(np.random.default_rng(0), 0.3)
    differences = get_correct_mask(first).astype(float) - get_correct_mask(second)
    standard_error = fit_clustered_mean(differences, first.groups).bse[0]
    expected = student_t.interval(0.95, 19, differences.mean(), standard_error)
    assert paired(first, second)["accuracy"]["interval"] == pytest.approx(expected, abs=0.012)


@pytest.mark.slow
@pytest.mark.parametrize("design", [EQUAL_GROUPS, UNEQUAL_GROUPS])
def test_intervals_keep_coverage_with_twenty_groups(design, monkeypatch):
    monkeypatch.setattr("cois_lightning.evaluation.confidence_intervals.RESAMPLE_COUNT", 40)
    for row in simulate_single_runs(design, 200):
        assert row["coverage"] >= 0.93


@pytest.mark.slow
def test_paired_test_keeps_significance_level_with_twenty_groups():
    accuracy, *_ = simulate_comparisons(EQUAL_GROUPS, 0, 200)
    assert accuracy["rejected"] <= 0.07
    assert accuracy["disagreements"] == 0


@pytest.mark.parametrize("group_names", [np.full(500, ""), np.arange(500).astype(str)])
def test_groups_of_one_image_change_no_interval(group_names):
    run = draw_run(EQUAL_GROUPS)
    expected = compute_confidence_intervals(replace(run, groups=None))
    assert compute_confidence_intervals(replace(run, groups=group_names)) == expected


def test_perfect_accuracy_has_group_count_as_effective_size():
    run = draw_run(EQUAL_GROUPS)
    perfect = replace(run, probabilities=np.eye(2)[run.labels])
    expected = compute_wilson_interval(1, 20)
    assert compute_confidence_intervals(perfect)["accuracy"] == pytest.approx(expected)


def test_single_group_has_effective_size_one():
    (first,), (second,) = EQUAL_GROUPS.draw_runs(np.random.default_rng(0), 2)
    first = replace(first, groups=np.full(500, "only"))
    intervals = compute_confidence_intervals(first)
    expected = compute_wilson_interval(first.compute_metrics()["accuracy"], 1)
    assert intervals["accuracy"] == pytest.approx(expected)
    assert intervals["auc"] is None
    assert paired(first, second)["p_value"] == 1
