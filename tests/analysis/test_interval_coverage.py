"""The coverage of summary intervals, in simulations with reposts, skips and clusters."""

import pytest

from experiments.validity.summaries import DESIGNS, simulate_summaries


@pytest.mark.slow
@pytest.mark.parametrize(
    "design_name",
    [
        "Reposts, 200 of 400 images labelled",
        "Half of the negative images skipped",
        "20 clusters with opposite effects in two groups",
        "20 Zipf-sized clusters, reposts across them",
    ],
)
def test_intervals_cover_population_values(design_name):
    for row in simulate_summaries(DESIGNS[design_name], 150):
        assert row["coverage"] >= 0.93
