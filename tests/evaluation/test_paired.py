"""Paired comparisons of two methods: the p-value, the interval and their consistency."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, permutation_test
from sklearn.metrics import roc_auc_score

from cois_lightning.errors import UserError
from cois_lightning.evaluation import sign_flip
from cois_lightning.evaluation.paired import compare_over_seeds, paired
from cois_lightning.evaluation.predictions import POLARITIES, Predictions, RatingPredictions
from tests.helpers.reports import get_correct_mask, make_predictions


def make_run(is_correct, folds=None, groups=None):
    """Return binary predictions that are correct where `is_correct` is true."""
    image_count = len(is_correct)
    labels = np.arange(image_count) % 2
    probabilities = 0.1 + 0.8 * np.eye(2)[np.where(is_correct, labels, 1 - labels)]
    folds = np.ones(image_count, int) if folds is None else folds
    images = np.arange(image_count).astype(str)
    return Predictions(POLARITIES, images, folds, labels, probabilities, groups=groups)


def compare_counts(win_count, loss_count, image_count=100, folds=None):
    """Compare two runs; only the first is correct on the wins, only the second on the losses."""
    indices = np.arange(image_count)
    first = make_run(indices < image_count - loss_count, folds)
    return paired(first, make_run(indices >= win_count, folds))


def assert_consistent(result):
    """Assert that the accuracy interval is valid, and excludes 0 if and only if p < 0.05."""
    low, high = result["accuracy"]["interval"]
    assert (low > 0 or high < 0) == (result["p_value"] < 0.05)
    assert -1 <= low < high <= 1
    assert low <= result["accuracy"]["difference"] <= high


def test_comparison_matches_mcnemar_test_and_percentile_bootstrap():
    first = make_predictions(1.5, image_count=120)
    second = make_predictions(0.7, seed=1, image_count=120)
    result = paired(first, second.select_rows(np.arange(120)[::-1]))

    differences = get_correct_mask(first).astype(int) - get_correct_mask(second)
    mcnemar_test = binomtest(sum(differences > 0), sum(differences != 0))
    assert result["p_value"] == pytest.approx(mcnemar_test.pvalue)
    assert result["accuracy"]["difference"] == pytest.approx(differences.mean())
    bootstrap_means = np.random.default_rng(0).choice(differences, (20_000, 120)).mean(axis=1)
    expected_interval = np.percentile(bootstrap_means, [2.5, 97.5])
    assert result["accuracy"]["interval"] == pytest.approx(expected_interval, abs=0.012)
    aucs = [roc_auc_score(run.labels, run.probabilities[:, 1]) for run in (first, second)]
    assert result["auc"]["difference"] == pytest.approx(aucs[0] - aucs[1])


def test_run_compared_with_itself_has_zero_difference():
    run = make_predictions(1.5, image_count=120)
    assert paired(run, run)["accuracy"]["difference"] == 0


def test_repeated_seeds_do_not_increase_sample_size():
    first = make_predictions(1.2)
    second = make_predictions(0.7, seed=1)
    expected = paired(first, second)
    actual = compare_over_seeds([first] * 5, [second] * 3)
    assert actual["p_value"] == pytest.approx(expected["p_value"])
    assert actual["accuracy"]["interval"] == pytest.approx(expected["accuracy"]["interval"])


def test_p_value_over_seeds_matches_permutation_test():
    seed_runs = [make_predictions(2, seed, image_count=12) for seed in (1, 2, 3)]
    baseline = make_predictions(0, image_count=12)
    differences = sum(map(get_correct_mask, seed_runs)) - 3 * get_correct_mask(baseline)
    expected = permutation_test((differences,), np.sum, permutation_type="samples").pvalue
    assert compare_over_seeds(seed_runs, [baseline])["p_value"] == pytest.approx(expected)


@pytest.mark.parametrize("column", ["images", "folds", "labels"])
def test_different_test_sets_are_rejected(column):
    first = make_predictions(1)
    second = replace(first, **{column: getattr(first, column)[::-1]})
    with pytest.raises(UserError, match="can't be paired"):
        paired(first, second)


def test_three_discordant_images_are_not_significant():
    result = compare_counts(0, 3)
    assert result["p_value"] == pytest.approx(0.25)
    assert result["accuracy"]["interval"] == pytest.approx([-0.0796, 0.0197], abs=1e-4)
    for metric in ("balanced_accuracy", "macro_f1", "auc"):
        assert result[metric]["interval"][1] > 0


def test_zero_discordant_images_give_approximately_exact_binomial_bound():
    bound = binomtest(0, 100).proportion_ci().high
    assert compare_counts(0, 0)["accuracy"]["interval"] == pytest.approx([-bound, bound], rel=0.1)


@pytest.mark.parametrize("groups", [None, (np.arange(60) // 3).astype(str)])
def test_identical_methods_have_nonzero_interval_width(groups):
    classes = make_run(np.ones(60, bool), groups=groups)
    labels, predicted = np.random.default_rng(0).normal(size=(2, 60))
    ratings = RatingPredictions(classes.images, classes.folds, labels, predicted, groups=groups)
    for run in (classes, ratings):
        result = paired(run, run)
        del result["p_value"]
        for estimate in result.values():
            assert estimate["difference"] == 0
            assert estimate["interval"][0] < -0.01
            assert estimate["interval"][1] > 0.01


@pytest.mark.parametrize("loss_count", [0, 1, 4, 10])
def test_interval_is_consistent_with_mcnemar_test(loss_count):
    for win_count in range(1, 25):
        result = compare_counts(win_count, loss_count)
        assert_consistent(result)
        expected = binomtest(win_count, win_count + loss_count).pvalue
        assert result["p_value"] == pytest.approx(expected)


def test_folds_of_nearly_equal_size_keep_mcnemar_p_value():
    result = compare_counts(20, 9, image_count=503, folds=np.arange(503) % 5)
    assert result["p_value"] == pytest.approx(binomtest(20, 29).pvalue)


def test_unequal_folds_are_tested_with_the_weights_of_the_estimate():
    result = compare_counts(10, 30, image_count=400, folds=(np.arange(400) >= 20).astype(int))
    assert result["accuracy"]["difference"] == pytest.approx((10 / 20 - 30 / 380) / 2)
    assert result["accuracy"]["interval"][0] > 0
    assert_consistent(result)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_interval_is_consistent_with_p_value_for_random_seeds_folds_and_groups(seed):
    rng = np.random.default_rng(seed)
    image_count = rng.integers(4, 120)
    groups = rng.integers(rng.integers(1, 40), size=image_count).astype(str) if seed % 2 else None
    accuracies = rng.choice([0, 0.6, 0.75, 0.9, 1], 2)
    methods = ([], [])
    for _ in range(rng.integers(1, 4)):
        folds = rng.choice(3, image_count, p=rng.dirichlet(np.ones(3)))
        for runs, accuracy in zip(methods, accuracies, strict=True):
            for _ in range(rng.integers(1, 4)):
                runs.append(make_run(rng.random(image_count) < accuracy, folds, groups))
    result = compare_over_seeds(*methods)
    assert_consistent(result)
    low, high = compare_over_seeds(*methods[::-1])["accuracy"]["interval"]
    assert [-high, -low] == pytest.approx(result["accuracy"]["interval"], abs=1e-9)


def test_sign_flip_test_permutes_groups():
    rng = np.random.default_rng(0)
    groups = rng.integers(12, size=200)
    first, second = rng.random((2, 200)) < [[0.8], [0.65]]
    differences = np.bincount(groups, first.astype(int) - second)
    expected = permutation_test((differences,), np.sum, permutation_type="samples").pvalue
    grouped = make_run(first, groups=groups.astype(str))
    assert paired(grouped, make_run(second))["p_value"] == pytest.approx(expected)


def test_different_groupings_of_two_runs_are_merged():
    rng = np.random.default_rng(0)
    first, second = map(make_run, rng.random((2, 80)) < 0.7)
    indices = np.arange(80)
    pairs = replace(first, groups=(indices // 2).astype(str))
    alternating = replace(second, groups=(indices // 4 * 2 + indices % 2).astype(str))
    quadruples = replace(first, groups=(indices // 4).astype(str))
    assert paired(pairs, alternating) == paired(quadruples, second)


def test_normal_approximation_matches_exact_test(monkeypatch):
    differences = np.random.default_rng(0).integers(-8, 10, 600)
    expected = sign_flip.compute_tail_probabilities(differences)
    monkeypatch.setattr(sign_flip, "_MAX_OPERATIONS", 0)
    assert sign_flip.compute_tail_probabilities(differences) == pytest.approx(expected, abs=2e-4)
