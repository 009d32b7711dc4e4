"""`cois summarize` corrects its estimates only with labels that are a random sample."""

import numpy as np
import pytest

from tests.helpers.summaries import POST_COUNT, parse_column


def make_biased_samples(posts):
    """Return the row indices of non-random samples, by selection rule."""
    score_order = posts.columns["score"].argsort()
    confidence_order = posts.probabilities.max(axis=1).argsort()
    predicted = posts.probabilities.argmax(axis=1)
    shuffled = posts.permutation

    def sample_per_class(class_indices, count):
        is_class = class_indices[shuffled] == np.arange(3)[:, None]
        return np.hstack([shuffled[mask][:count] for mask in is_class])

    return {
        "most negative": score_order[:30],
        "both extremes": np.r_[score_order[:30], score_order[-30:]],
        "least confident": confidence_order[:40],
        "first rows": np.arange(40),
        "one account": shuffled[posts.columns["account"][shuffled] == "bo"][:30],
        "balanced by label": sample_per_class(posts.labels, 40),
        "balanced by prediction": sample_per_class(predicted, 200),
    }


def test_biased_samples_are_not_used_for_correction(posts):
    for selection_rule, sample in make_biased_samples(posts).items():
        rows = posts.summarize(*posts.write_labels(sample))
        assert {(row["labelled"], row["share"]) for row in rows} == {("0", "")}, selection_rule
        assert "look like a random sample" in posts.page.html


def test_random_sample_option_overrides_bias_detection(posts):
    assert posts.summarize(*posts.write_labels(range(40)), "--random-sample")[0]["share"]
    assert "because --random-sample says so" in posts.page.html


@pytest.mark.slow
def test_random_samples_are_accepted(posts):
    rng = np.random.default_rng(0)
    for size in (10, 30, 100, 400) * 4:
        sample = rng.choice(POST_COUNT, size, replace=False)
        assert posts.summarize(*posts.write_labels(sample))[0]["labelled"] == str(size)


def test_nearly_complete_labels_are_accepted(posts):
    rows = posts.summarize(*posts.write_labels(range(POST_COUNT - 20)))
    assert rows[0]["labelled"] == str(POST_COUNT - 20)


def test_complete_labels_give_exact_prevalences(posts):
    rows = posts.summarize(*posts.write_labels(range(POST_COUNT)))
    assert rows[0]["labelled"] == str(POST_COUNT)
    expected = np.bincount(posts.labels) / POST_COUNT
    assert parse_column(rows, "share") == pytest.approx(expected, abs=1e-6)


def test_fewer_than_ten_labels_give_no_estimate(posts):
    assert posts.summarize(*posts.write_labels(posts.permutation[:9]))[0]["share"] == ""
    assert "Too few labels: 9" in posts.page.html
