"""`cois summarize` widens its intervals for the sampled images that raters skipped."""

import json
from pathlib import Path

import numpy as np
import pytest

from cois_lightning.evaluation.estimator import GroupEstimator, SkippedImages
from cois_lightning.evaluation.ppi import PPISample
from tests.helpers.summaries import CLASSES, LABELS_ARGS, POST_COUNT, parse_column, write_csv


def get_sample_with_skips(posts, size=300):
    """Return a random sample, and a mask that skips every second negative image in it."""
    sample = posts.permutation[:size]
    is_negative = posts.labels[sample] == 0
    return sample, is_negative & (is_negative.cumsum() % 2 == 1)


def write_review_state(steps, classes=CLASSES):
    """Write the state file of `cois review`; `steps` has each rater's actions by row index."""
    named_steps = {
        rater: {f"photos/{index}.jpg": step for index, step in rater_steps.items()}
        for rater, rater_steps in steps.items()
    }
    state = {"classes": list(classes), "steps": named_steps}
    Path(".labels.csv.review").write_text(json.dumps(state))


def write_labels_with_blanks(posts, indices, is_blank, marker=""):
    """Write labels.csv for `indices`, with `marker` as the label where `is_blank` is true."""
    labels = np.where(is_blank, marker, CLASSES[posts.labels[indices]])
    names = [f"photos/{index}.jpg" for index in indices]
    write_csv("labels.csv", [("image", "label"), *zip(names, labels, strict=True)])


def summarize_with_review_skips(posts, *options):
    """Summarize the sample of `get_sample_with_skips`, with its skips in a review state file."""
    sample, is_skipped = get_sample_with_skips(posts)
    write_review_state({"a": dict.fromkeys(sample[is_skipped], "skipped")})
    rows = posts.summarize(*posts.write_labels(sample[~is_skipped]), *options)
    Path(".labels.csv.review").unlink()
    return rows


def test_skips_keep_point_estimates_and_are_reported(posts, capsys):
    sample, is_skipped = get_sample_with_skips(posts)
    expected = posts.summarize(*posts.write_labels(sample[~is_skipped]), "--random-sample")
    actual = summarize_with_review_skips(posts)
    assert parse_column(actual, "share") == pytest.approx(parse_column(expected, "share"))
    assert actual[0]["labelled"] == expected[0]["labelled"]
    assert f"Raters skipped {is_skipped.sum()} of the 300 sampled images" in capsys.readouterr().err
    assert f"of 300 distinct images, raters skipped {is_skipped.sum()}." in posts.html
    assert "A random sample of" not in posts.html


@pytest.mark.slow
@pytest.mark.parametrize("imputed", [(0, 0), (1, 1), (2, 2), (0, 2), (2, 0)])
def test_intervals_contain_intervals_of_any_imputation(posts, imputed):
    posts.set_column("party", np.arange(POST_COUNT) % 2)
    sample, is_skipped = get_sample_with_skips(posts)
    file_names = ("summary.csv", "means.csv", "differences.csv")
    summarize_with_review_skips(posts, "--by", "party")
    widened_tables = [posts.output.read_table(name) for name in file_names]
    skipped = sample[is_skipped]
    posts.labels[skipped] = np.array(imputed)[skipped % 2]
    posts.summarize(*posts.write_labels(sample), "--by", "party")
    # The PPI lambda is tuned on both groups, so opposite labels move the bounds slightly.
    tolerance = 1e-6 if imputed[0] == imputed[1] else 0.01
    for widened_rows, name in zip(widened_tables, file_names, strict=True):
        imputed_rows = posts.output.read_table(name)
        max_lows = parse_column(imputed_rows, "low") + tolerance
        min_highs = parse_column(imputed_rows, "high") - tolerance
        assert (parse_column(widened_rows, "low") <= max_lows).all()
        assert (parse_column(widened_rows, "high") >= min_highs).all()


def test_image_labeled_by_another_rater_is_not_skipped(posts):
    expected = posts.summarize(*posts.write_labels(posts.permutation[:100]))
    index = posts.permutation[0]
    write_review_state({"a": {index: "skipped"}, "b": {index: "added"}})
    assert posts.summarize(*LABELS_ARGS) == expected


def test_skips_do_not_fail_the_randomness_check(posts):
    sample = posts.permutation[:400]
    is_skipped = posts.columns["score"][sample] < -0.3
    assert posts.summarize(*posts.write_labels(sample[~is_skipped]))[0]["share"] == ""
    write_review_state({"a": dict.fromkeys(sample[is_skipped], "skipped")})
    assert posts.summarize(*LABELS_ARGS)[0]["share"] != ""


def test_biased_sample_with_skips_is_rejected(posts):
    most_negative = posts.columns["score"].argsort()[:60]
    write_review_state({"a": dict.fromkeys(most_negative[::6], "skipped")})
    assert posts.summarize(*posts.write_labels(most_negative[1::2]))[0]["share"] == ""


@pytest.mark.parametrize("marker", ["", "NA", "?", "99", "unclear"])
def test_blank_and_missing_labels_within_a_sample_are_skips(posts, marker):
    expected = summarize_with_review_skips(posts)
    write_labels_with_blanks(posts, *get_sample_with_skips(posts), marker)
    assert posts.summarize(*LABELS_ARGS, "--missing", "99,unclear") == expected


def test_skips_sorted_to_end_of_file_are_detected(posts):
    expected = summarize_with_review_skips(posts)
    sample, is_skipped = get_sample_with_skips(posts)
    order = is_skipped.argsort(kind="stable")
    write_labels_with_blanks(posts, sample[order], is_skipped[order])
    assert posts.summarize(*LABELS_ARGS) == expected


@pytest.mark.slow
@pytest.mark.parametrize("listed_count", [340, POST_COUNT])
def test_trailing_unlabeled_rows_are_not_skips(posts, listed_count):
    expected = summarize_with_review_skips(posts)
    is_blank = np.r_[get_sample_with_skips(posts)[1], np.ones(listed_count - 300, bool)]
    write_labels_with_blanks(posts, posts.permutation[:listed_count], is_blank)
    assert posts.summarize(*LABELS_ARGS) == expected
    assert f"{listed_count - 300} images in the labels file have no label" in posts.html


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marker", "label_count"), [("", 100), ("", 600), ("NA", 100), ("99", 100)]
)
def test_blank_labels_in_full_table_are_not_skips(posts, marker, label_count):
    expected = posts.summarize(*posts.write_labels(posts.permutation[:label_count]))
    is_blank = posts.permutation.argsort() >= label_count
    write_labels_with_blanks(posts, np.arange(POST_COUNT), is_blank, marker)
    assert posts.summarize(*LABELS_ARGS, "--missing", "99") == expected


def test_missing_value_code_in_mostly_blank_table_is_skip(posts):
    expected = summarize_with_review_skips(posts)
    sample, is_skipped = get_sample_with_skips(posts)
    labels = np.full(POST_COUNT, "", object)
    labels[sample] = np.where(is_skipped, "unclear", CLASSES[posts.labels[sample]])
    write_csv("labels.csv", [("image", "label"), *zip(posts.columns["image"], labels, strict=True)])
    assert posts.summarize(*LABELS_ARGS, "--missing", "unclear") == expected


def test_rows_pending_in_review_are_not_skips(posts):
    sample = posts.permutation[:200]
    expected = posts.summarize(*posts.write_labels(sample[::2]))
    write_labels_with_blanks(posts, sample, np.arange(200) % 2 == 1)
    write_review_state({"a": dict.fromkeys(sample[::2], "filled")})
    assert posts.summarize(*LABELS_ARGS) == expected


def test_interval_allows_for_scale_level_without_labels(posts):
    posts.write_labels(posts.permutation[:150], class_names=("3", "4", "5"))
    write_review_state({"a": dict.fromkeys(posts.permutation[150:200], "skipped")}, "12345")
    posts.summarize(*LABELS_ARGS)
    lowest_mean = (posts.labels[posts.permutation[:150]].sum() + 3 * 150 + 50) / 200
    assert float(posts.output.read_table("means.csv")[0]["low"]) < lowest_mean


def test_interval_allows_for_skipped_images_outside_only_labeled_class():
    sample = PPISample.from_simple_random_sample(
        np.ones((1000, 1)), np.arange(80), np.ones((80, 1))
    )
    estimator = GroupEstimator(sample, skipped=SkippedImages(np.arange(80, 100), np.ones(20)))
    estimate = estimator.estimate_group(np.arange(1000), np.ones(1000)).get_estimate()
    assert estimate.value == pytest.approx([1])
    assert estimate.low < 0.8


def test_corrupt_review_state_is_rejected(posts, capsys):
    Path(".labels.csv.review").write_text('{"steps": {"a": {"pho')
    message = posts.summarize_expecting_error(capsys, *posts.write_labels(posts.permutation[:50]))
    assert "which images were skipped" in message
