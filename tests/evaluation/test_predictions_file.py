"""Writing and reading predictions.csv."""

import numpy as np
import pytest

from cois_lightning.evaluation.predictions import Predictions
from experiments.validity.runs import GROUPED_DESIGNS
from tests.helpers.reports import make_predictions


def test_predictions_round_trip(tmp_path):
    expected = make_predictions(1, classes=("Very bad", "-1", "=good"))
    expected.write(tmp_path / "predictions.csv")
    actual = Predictions.read(tmp_path / "predictions.csv")
    assert actual.classes == expected.classes
    for column in ("images", "folds", "labels", "probabilities"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))


@pytest.mark.parametrize("design_name", ["20 groups of 25", "20 Zipf-sized groups, ratings"])
def test_groups_round_trip(design_name, tmp_path):
    (run,), _ = GROUPED_DESIGNS[design_name].draw_runs(np.random.default_rng(0), 0)
    expected = run.assign_groups({"0": "@news, a", "1": "1700000000000000001"})
    expected.write(tmp_path / "predictions.csv")
    actual = type(expected).read(tmp_path / "predictions.csv")
    assert actual.groups.tolist() == expected.groups.tolist()
