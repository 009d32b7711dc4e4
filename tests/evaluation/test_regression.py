"""PPI++ regression, checked against ppi-python, statsmodels and brute-force refits."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import LogisticRegression

from cois_lightning.evaluation.regression.estimator import fit_corrected_regression
from cois_lightning.evaluation.regression.glm import Design, Family, fit_glm
from experiments.regression_coverage import Case, draw_sample, make_synthetic_pool

LABEL_COUNT = 200
ROW_COUNT = 2000


@pytest.fixture(scope="module")
def pool():
    """Simulated labels and class probabilities."""
    return make_synthetic_pool()


def make_sample(pool, family, role, is_clustered=False, seed=0):
    """Simulate a table whose first `LABEL_COUNT` rows are labeled."""
    case = Case(family, role, is_clustered)
    return draw_sample(pool, case, LABEL_COUNT, np.random.default_rng(seed))


def solve_linear_ppi(sample, ppi_lambda, is_retained):
    """Solve the normal equations of PPI++ on the rows where `is_retained` is true."""
    is_labeled = np.arange(ROW_COUNT) < LABEL_COUNT
    gram = moment = 0
    for design, mask, factor in (
        (sample.observed, is_retained, 1),
        (sample.imputed, is_retained, ppi_lambda),
        (sample.imputed, is_retained & is_labeled, -ppi_lambda),
    ):
        weights = design.weights * mask[design.rows]
        weighted = design.predictors.T * factor * weights / weights.sum()
        gram = gram + weighted @ design.predictors
        moment = moment + weighted @ design.outcomes
    return np.linalg.solve(gram, moment)


def compute_critical_values(predictors, units):
    """Return each coefficient's t quantile, from partial leverages by Frisch-Waugh-Lovell."""
    quantiles = []
    for index in range(predictors.shape[1]):
        residuals = sm.OLS(predictors[:, index], np.delete(predictors, index, axis=1)).fit().resid
        leverages = np.bincount(units, residuals**2)
        quantiles.append(stats.t.ppf(0.975, leverages.sum() ** 2 / (leverages**2).sum() - 1))
    return np.array(quantiles)


@pytest.mark.parametrize("family", Family)
def test_without_predictions_estimates_equal_those_of_statsmodels(pool, family):
    sample = make_sample(pool, family, "predictor")
    model = sm.OLS if family is Family.LINEAR else sm.Logit
    expected = model(sample.observed.outcomes, sample.observed.predictors).fit(disp=0).params
    assert_allclose(fit_corrected_regression(sample, family, 0).corrected.value, expected)
    assert_allclose(fit_corrected_regression(sample, family).labels_only.value, expected)
    assert_allclose(fit_glm(sample.observed, family), expected)


def test_without_predictions_the_variance_is_hc3_of_statsmodels(pool):
    sample = make_sample(pool, Family.LINEAR, "predictor")
    observed = sample.observed
    expected = sm.OLS(observed.outcomes, observed.predictors).fit(cov_type="HC3").bse
    estimate = fit_corrected_regression(sample, Family.LINEAR).labels_only
    critical_values = compute_critical_values(observed.predictors, observed.rows)
    assert_allclose((estimate.high - estimate.value) / critical_values, expected, rtol=1e-3)


def test_estimates_and_widths_agree_with_ppi_python(pool, monkeypatch):
    from ppi_py import ppi

    # Compiling these functions takes longer than running them in Python.
    for name in ("_ols_get_stats", "_logistic_get_stats", "safe_expit"):
        monkeypatch.setattr(ppi, name, getattr(ppi, name).py_func)
    # ppi-python 0.2.3 finds its starting point with `penalty=None`, which scikit-learn has removed.
    monkeypatch.setattr(
        ppi, "LogisticRegression", lambda **_: LogisticRegression(C=np.inf, fit_intercept=False)
    )
    sample = make_sample(pool, Family.LOGISTIC, "outcome")
    # In ppi-python's linear estimate, the labeled and unlabeled rows have separate Gram matrices,
    # so the two estimates are identical only if those are equal.
    predictors = np.tile(sample.observed.predictors, (ROW_COUNT // LABEL_COUNT, 1))
    sample = replace(
        sample, imputed=replace(sample.imputed, predictors=np.tile(predictors, (2, 1)))
    )
    labeled_predictions, predictions = np.split(sample.imputed.weights[:ROW_COUNT], [LABEL_COUNT])
    labeled_predictors, unlabeled_predictors = np.split(predictors, [LABEL_COUNT])
    args = (
        *(labeled_predictors, sample.observed.outcomes, labeled_predictions),
        *(unlabeled_predictors, predictions),
    )
    published_lambda = 0.8 * (1 - LABEL_COUNT / ROW_COUNT)
    for family, compute_interval in (
        (Family.LINEAR, ppi.ppi_ols_ci),
        (Family.LOGISTIC, ppi.ppi_logistic_ci),
    ):
        low, high = compute_interval(*args, alpha=0.05, lam=published_lambda)
        actual = fit_corrected_regression(sample, family, 0.8).corrected
        assert_allclose(actual.value, (low + high) / 2, atol=1e-6)
        width_ratios = (actual.high - actual.low) / (high - low)
        assert (width_ratios > 1).all()  # the small-sample correction
        assert (width_ratios < 1.1).all()


def test_clustered_variance_equals_that_of_refitting_without_each_cluster(pool):
    sample = make_sample(pool, Family.LINEAR, "predictor", is_clustered=True)
    clusters = sample.row_clusters
    expected_values = solve_linear_ppi(sample, 0.7, np.ones(ROW_COUNT, bool))
    replicates = [solve_linear_ppi(sample, 0.7, clusters != cluster) for cluster in range(20)]
    errors = np.sqrt(19 / 20 * ((replicates - expected_values) ** 2).sum(axis=0))
    margins = errors * compute_critical_values(sample.observed.predictors, clusters[:LABEL_COUNT])

    actual = fit_corrected_regression(sample, Family.LINEAR, 0.7).corrected
    unclustered = fit_corrected_regression(replace(sample, row_clusters=None), Family.LINEAR, 0.7)
    assert_allclose(actual.value, expected_values)
    assert_allclose(
        actual.high, np.maximum(expected_values + margins, unclustered.corrected.high), rtol=1e-6
    )
    assert actual.high[1] > unclustered.corrected.high[1]


@pytest.mark.parametrize(("family", "role"), list(product(Family, ("predictor", "outcome"))))
def test_predictions_narrow_every_interval(pool, family, role):
    fit = fit_corrected_regression(make_sample(pool, family, role), family)
    labels_only_widths = fit.labels_only.high - fit.labels_only.low
    assert (fit.corrected.high - fit.corrected.low < labels_only_widths).all()


def test_inverted_predictions_get_no_weight(pool):
    sample = make_sample(pool, Family.LOGISTIC, "outcome")
    inverted = replace(sample.imputed, weights=1 - sample.imputed.weights)
    fit = fit_corrected_regression(replace(sample, imputed=inverted), Family.LOGISTIC)
    assert_allclose(fit.corrected, fit.labels_only)


@pytest.mark.parametrize("has_other_clusters", [False, True])
def test_reposts_of_every_image_add_no_precision(pool, has_other_clusters):
    sample = make_sample(pool, Family.LINEAR, "predictor")

    def add_reposts(design):
        return design.concatenate(replace(design, rows=design.rows + ROW_COUNT))

    reposted = replace(
        sample,
        imputed=add_reposts(sample.imputed),
        observed=add_reposts(sample.observed),
        row_images=np.tile(sample.row_images, 2),
        inclusion_probabilities=np.ones(2 * ROW_COUNT),
        row_clusters=np.arange(2 * ROW_COUNT) if has_other_clusters else None,
    )
    expected = fit_corrected_regression(sample, Family.LINEAR).corrected
    actual = fit_corrected_regression(reposted, Family.LINEAR).corrected
    assert_allclose(actual, expected, rtol=1e-6)


def test_rows_are_weighted_by_their_inverse_inclusion_probability(pool):
    sample = make_sample(pool, Family.LINEAR, "predictor")
    probabilities = np.random.default_rng(1).uniform(0.1, 1, ROW_COUNT)
    observed = sample.observed
    expected = sm.WLS(
        observed.outcomes, observed.predictors, 1 / probabilities[observed.rows]
    ).fit()
    sample = replace(sample, inclusion_probabilities=probabilities)
    actual = fit_corrected_regression(sample, Family.LINEAR).labels_only.value
    assert_allclose(actual, expected.params)


def test_skipped_images_extend_the_interval_by_the_most_extreme_labelings(pool):
    sample = make_sample(pool, Family.LINEAR, "outcome")
    rows = np.arange(LABEL_COUNT, LABEL_COUNT + 5)
    skipped = tuple(
        Design(sample.imputed.predictors[rows], np.full(5, label), np.ones(5), rows)
        for label in (0.0, 1.0)
    )
    refits = []
    for labels in product((0.0, 1.0), repeat=5):
        design = sample.observed.concatenate(replace(skipped[0], outcomes=np.array(labels)))
        refits.append(np.linalg.lstsq(design.predictors, design.outcomes)[0])

    complete = fit_corrected_regression(sample, Family.LINEAR, 0).corrected
    actual = fit_corrected_regression(replace(sample, skipped=skipped), Family.LINEAR, 0).corrected
    margins = complete.high - complete.value
    extremes = np.vstack([*refits, complete.value])
    assert_allclose(actual.value, complete.value)
    assert_allclose(actual.low, extremes.min(axis=0) - margins)
    assert_allclose(actual.high, extremes.max(axis=0) + margins)
