"""The cluster-robust intervals of `cois summarize --cluster`."""

import numpy as np
import pytest

from tests.helpers.summaries import LABELS_ARGS, POST_COUNT, parse_column


def compute_widths(rows):
    """Return the width of each row's interval."""
    return parse_column(rows, "high") - parse_column(rows, "low")


def add_polarized_users(posts):
    """Add the column `user`, with 20 users whose posts have similar labels."""
    noisy_labels = posts.labels + np.random.default_rng(0).normal(0, 0.7, POST_COUNT)
    ranks = noisy_labels.argsort().argsort()
    posts.set_column("user", [f"user{rank // 60}" for rank in ranks])


def test_clusters_widen_intervals_and_keep_estimates(posts):
    add_polarized_users(posts)
    independent = posts.summarize(*posts.write_labels(posts.permutation[:300]))
    independent_means = posts.output.read_table("means.csv")
    independent_diagnostics = posts.page.tables["checks"]
    clustered = posts.summarize(*LABELS_ARGS, "--cluster", "User")
    assert parse_column(clustered, "share") == pytest.approx(parse_column(independent, "share"))
    assert compute_widths(clustered)[2] > 2 * compute_widths(independent)[2]
    clustered_means = posts.output.read_table("means.csv")
    assert compute_widths(clustered_means) > 2 * compute_widths(independent_means)
    assert posts.page.tables["checks"] != independent_diagnostics
    assert "cluster-robust by user (20 clusters)" in posts.html


def test_blank_cells_are_not_one_cluster(posts):
    posts.set_column("user", ["", " "] * (POST_COUNT // 2))
    independent = posts.summarize(*posts.write_labels(posts.permutation[:200]))
    clustered = posts.summarize(*LABELS_ARGS, "--cluster", "user")
    assert compute_widths(clustered) == pytest.approx(compute_widths(independent), rel=0.02)
    assert "1,200 rows have no user" in posts.html


def test_repost_in_several_clusters_is_one_observation(posts):
    independent = posts.summarize(*posts.write_labels(posts.permutation[:200]))
    rows = posts.get_rows() * 4
    posts.write_table([(f"post{index}", *row[1:]) for index, row in enumerate(rows)])
    clustered = posts.summarize(*LABELS_ARGS, "--cluster", "post_id")
    assert compute_widths(clustered) == pytest.approx(compute_widths(independent), rel=0.02)


def test_grouping_by_cluster_column_keeps_group_intervals(posts):
    independent = posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "account")
    clustered = posts.summarize(*LABELS_ARGS, "--by", "account", "--cluster", "account")
    assert clustered[3:] == independent[3:]
    assert "The number of clusters with labels is 3" in posts.html


def test_group_with_one_cluster_has_uninformative_interval(posts):
    posts.set_column("party", np.where(posts.columns["account"] == "ann", "left", "right"))
    options = "--by", "party", "--cluster", "account"
    rows = posts.summarize(*posts.write_labels(posts.permutation[:200]), *options)
    assert compute_widths(rows[3:6]).min() > 0.8
    assert (parse_column(posts.output.read_table("differences.csv"), "low") < -0.3).all()
    assert "All labels of left come from one account" in posts.html


def test_unknown_cluster_column_is_rejected(posts, capsys):
    message = posts.summarize_expecting_error(capsys, "--cluster", "acount")
    assert "Did you mean 'account'" in message
