"""Krippendorff's alpha among raters, and between raters and a model."""

from itertools import permutations

import numpy as np
import pytest

from cois_lightning.evaluation.agreement import (
    compute_krippendorff_alpha,
    compute_rater_and_model_alphas,
)

NAN = np.nan
# Krippendorff's worked example of four observers and twelve units, with missing data.
EXAMPLE = np.array(
    [
        [1, 2, 3, 3, 2, 1, 4, 1, 2, NAN, NAN, NAN],
        [1, 2, 3, 3, 2, 2, 4, 1, 2, 5, NAN, 3],
        [NAN, 3, 3, 3, 2, 3, 4, 2, 2, 5, 1, NAN],
        [1, 2, 3, 3, 2, 4, 4, 1, 2, 5, 1, NAN],
    ]
).T


def compute_mean_squared_difference(pairs):
    """Return the disagreement of `pairs` on an interval scale."""
    return np.mean([(first - second) ** 2 for first, second in pairs])


@pytest.mark.parametrize(
    ("level", "expected"), [("nominal", 0.743), ("ordinal", 0.815), ("interval", 0.849)]
)
def test_alpha_matches_published_example(level, expected):
    assert compute_krippendorff_alpha(EXAMPLE, level) == pytest.approx(expected, abs=5e-4)


def test_model_alpha_matches_definition_over_prediction_annotation_pairs():
    predictions = np.random.default_rng(0).normal(np.nanmean(EXAMPLE, axis=1))
    pairs = [
        (prediction, annotation)
        for prediction, annotations in zip(predictions, EXAMPLE, strict=True)
        for annotation in annotations[~np.isnan(annotations)]
    ]
    observed_disagreement = compute_mean_squared_difference(pairs)
    expected_disagreement = compute_mean_squared_difference(permutations(np.ravel(pairs), 2))
    actual = compute_rater_and_model_alphas(EXAMPLE, predictions, "interval")["model"]
    assert actual == pytest.approx(1 - observed_disagreement / expected_disagreement)


def test_model_with_rater_noise_has_rater_alpha():
    rng = np.random.default_rng(0)
    annotations = (rng.normal(size=(4000, 1)) + rng.normal(size=(4000, 4))).round()
    alphas = compute_rater_and_model_alphas(annotations[:, 1:], annotations[:, 0], "ordinal")
    assert alphas["model"] == pytest.approx(alphas["raters"], abs=0.02)


def test_alpha_is_undefined_without_pairs():
    assert compute_krippendorff_alpha(np.array([[1, NAN], [NAN, 2]]), "nominal") is None


def test_alpha_is_undefined_without_variance():
    assert compute_krippendorff_alpha(np.ones((3, 2)), "interval") is None
