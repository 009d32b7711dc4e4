"""The list of suspected label errors, on planted noise and on hand-worked cases."""

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from cois_lightning.evaluation.predictions import Predictions, RatingPredictions
from cois_lightning.evaluation.suspected_labels import write_suspected_labels
from tests.helpers.predict import read_csv_rows


def list_suspected_rows(directory, predictions):
    """Write the list of `predictions` to `directory`, and return its rows."""
    write_suspected_labels(directory, predictions)
    return read_csv_rows(directory / "suspected_labels.csv")


def test_planted_label_errors_are_ranked_first(tmp_path):
    features, labels = make_blobs(600, 3, centers=3 * np.eye(3), random_state=0)
    planted_count = 60
    labels[:planted_count] = (labels[:planted_count] + 1) % 3
    probabilities = cross_val_predict(
        LogisticRegression(), features, labels, method="predict_proba"
    )
    images = np.arange(600).astype(str)
    predictions = Predictions(("a", "b", "c"), images, np.ones(600), labels, probabilities)

    rows = list_suspected_rows(tmp_path, predictions)
    is_planted = np.array([int(row["image"]) < planted_count for row in rows])
    assert is_planted.sum() >= 0.9 * planted_count
    assert is_planted[: planted_count // 2].mean() >= 0.95


def test_image_in_several_folds_is_ranked_by_mean_probability(tmp_path):
    images = np.array(["a", "b", "c", "a", "c"])
    positive = np.array([0.9, 0.8, 0.6, 0.5, 0.2])
    probabilities = np.stack([1 - positive, positive], axis=1)
    predictions = Predictions(("no", "yes"), images, np.ones(5), np.zeros(5, int), probabilities)
    actual = [list(row.values()) for row in list_suspected_rows(tmp_path, predictions)]
    assert actual == [
        ["1", "b", "no", "yes", "0.2", "0.2", "0.8"],
        ["2", "a", "no", "yes", "0.3", "0.3", "0.7"],
    ]


def test_only_outlying_ratings_are_listed(tmp_path):
    labels = np.full(7, 5.0)
    residuals = np.array([0.1, -0.1, 2, 0.2, -0.1, -3, 0.1])
    predictions = RatingPredictions(np.array([*"abcdefg"]), np.ones(7), labels, labels + residuals)
    rows = list_suspected_rows(tmp_path, predictions)
    assert [(row["image"], row["absolute_error"]) for row in rows] == [("f", "3.0"), ("c", "2.0")]
