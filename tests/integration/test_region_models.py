"""Runs with the random and weakly supervised detectors."""

import numpy as np
import pytest
from scipy.special import logit

from cois_lightning import load
from tests.helpers.model_inputs import list_demo_test_images
from tests.helpers.training import train_run

RANDOM_REGIONS_OVERRIDES = ("model=regions_only", "detector=random")
TEST_IMAGE_COUNT = 8
REGIONS_PER_IMAGE = 5


def test_saved_weak_detector_with_attention_reproduces_test_predictions(tmp_path):
    overrides = ("detector=weak", "fusion=attention", "recipe.train_from=none", "augment=none")
    run = train_run(tmp_path, *overrides)
    assert {row["class"] for row in run.read_table("regions.csv")} == {"evidence"}
    actual = load(tmp_path, "cpu").predict_proba(list_demo_test_images(run, 40))[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-5)


def test_region_contributions_sum_to_log_odds(tmp_path):
    run = train_run(tmp_path, *RANDOM_REGIONS_OVERRIDES)
    negative_bias, positive_bias = load(tmp_path).model.head[1].bias.tolist()
    contributions = np.array([float(row["contribution"]) for row in run.read_table("regions.csv")])
    image_totals = contributions.reshape(TEST_IMAGE_COUNT, REGIONS_PER_IMAGE).sum(axis=1)
    expected = logit(run.positive_probabilities)
    assert image_totals + positive_bias - negative_bias == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_random_boxes_are_reproducible_and_differ_between_images(tmp_path):
    first_run = train_run(tmp_path / "first", *RANDOM_REGIONS_OVERRIDES, "cache=false")
    second_run = train_run(tmp_path / "second", *RANDOM_REGIONS_OVERRIDES, "cache=false")
    assert first_run.read_text("regions.csv") == second_run.read_text("regions.csv")
    corners = {(row["x1"], row["y1"]) for row in first_run.read_table("regions.csv")}
    assert len(corners) == TEST_IMAGE_COUNT * REGIONS_PER_IMAGE
