"""Runs on shuffled labels and on soft labels."""

import numpy as np
import pytest
from scipy.stats import entropy

from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.training import TINY_ENCODER_OVERRIDES, train_run

SOFT_LABEL_ENTROPY = entropy([3, 1])


def read_labels(run):
    """Return the labels in a run's predictions.csv, ordered by image."""
    rows = sorted(run.read_table("predictions.csv"), key=lambda row: row["image"])
    return [row["label"] for row in rows]


@pytest.mark.slow
def test_shuffled_labels_are_seeded_permutation_and_are_reported(tmp_path, capsys):
    overrides = ("model=probe", "split=kfold", "split.folds=2")
    original_run = train_run(tmp_path / "original", *overrides)
    shuffled_run = train_run(tmp_path / "shuffled", *overrides, "shuffle_labels=true")
    assert "The labels were shuffled" in capsys.readouterr().out
    reseeded_run = train_run(tmp_path / "reseeded", *overrides, "shuffle_labels=true", "seed=1")
    runs = (original_run, shuffled_run, reseeded_run)
    assert [run.metrics["shuffled_labels"] for run in runs] == [False, True, True]

    original, shuffled, reseeded = map(read_labels, runs)
    assert sorted(shuffled) == sorted(original)
    assert 10 < np.not_equal(shuffled, original).sum() < 30
    assert shuffled != reseeded


def train_to_convergence(directory, votes):
    """Train with `loss.votes=votes` on labels by a 3:1 majority, and return the last loss."""
    labels_by_image = {}
    for file_name, orange_fraction in write_tinted_images(directory).items():
        majority_label = int(orange_fraction > 0.5)
        labels_by_image[file_name] = [majority_label] * 3 + [1 - majority_label]
    run = train_run(
        directory / "run",
        "model=transfer",
        *write_rater_table(directory / "labels.csv", labels_by_image),
        "recipe.epochs=40",
        "recipe.head_lr=0.01",
        "recipe.dropout=0",
        f"loss.votes={votes}",
        base=TINY_ENCODER_OVERRIDES,
    )
    return float(run.read_table("history.csv")[-1]["train/loss"])


def test_soft_label_loss_converges_to_label_entropy(tmp_path):
    assert SOFT_LABEL_ENTROPY <= train_to_convergence(tmp_path, votes=True) < np.log(2)


@pytest.mark.slow
def test_hard_label_loss_falls_below_soft_label_entropy(tmp_path):
    assert train_to_convergence(tmp_path, votes=False) < SOFT_LABEL_ENTROPY - 0.1
