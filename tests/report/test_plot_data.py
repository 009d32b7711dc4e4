"""The points of a report's ROC and calibration curves."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from cois_lightning.report.plot_data import compute_calibration_curve, compute_roc_curve
from tests.helpers.reports import get_correct_mask, make_predictions


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_area_under_roc_curve_equals_mean_auc(classes):
    run = make_predictions(1, classes=tuple(classes))
    run = replace(run, probabilities=run.probabilities.round(1))  # creates ties
    aucs = [
        roc_auc_score(fold.labels == label, fold.probabilities[:, label])
        for fold in run.split_by_fold().values()
        for label in range(len(classes))
    ]
    false_positive_rates, true_positive_rates = np.array(compute_roc_curve([run])).T
    area = np.trapezoid(true_positive_rates, false_positive_rates)
    assert area == pytest.approx(np.mean(aucs), abs=0.004)


def test_calibration_curve_matches_scikit_learn():
    run = make_predictions(1, image_count=1000)
    accuracies, confidences = calibration_curve(
        get_correct_mask(run), run.probabilities.max(axis=1), n_bins=10, strategy="uniform"
    )
    expected = np.c_[confidences, accuracies]
    np.testing.assert_allclose(compute_calibration_curve([run]), expected, rtol=1e-5)
