"""The loaders of the Twitter datasets of You et al. and Borth et al."""

from dataclasses import replace

import numpy as np
import pytest

from cois_lightning.data.datasets import download, twitter
from cois_lightning.data.splits import Split
from tests.helpers.dataset_files import touch_files, write_file, write_you_dataset


def test_you_votes_are_derived_from_nested_agreement_lists(tmp_path):
    write_you_dataset(tmp_path)
    dataset = twitter.load_you(str(tmp_path))
    assert dataset.targets.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert (5 * dataset.targets.votes[:, 1]).round().tolist() == [0, 1, 2, 3, 4, 5]
    assert twitter.load_you(str(tmp_path), agree=5).images == ["images/a.jpg", "images/f.jpg"]


def test_you_graded_label_is_positive_vote_count(tmp_path):
    write_you_dataset(tmp_path)
    targets = twitter.load_you_graded(str(tmp_path)).targets
    assert targets.ordered
    assert [targets.classes[label] for label in targets.labels] == list("012345")


def test_you_original_archive_gives_same_votes_and_folds(tmp_path, monkeypatch):
    rows = "".join(f"{stem}.jpg,5,{5 - votes},{votes}\r\n" for votes, stem in enumerate("abcdef"))
    write_file(tmp_path / "archive/amt_result.csv", f"Name,Total,Negative,Positive\r\n{rows}")
    write_file(tmp_path / "campos_folds/three_agrees/test1/train.txt", "a.jpg 0")
    write_file(tmp_path / "campos_folds/three_agrees/test1/test.txt", "f.jpg 1")
    digest = download.CAMPOS_FOLDS.hash_directory(tmp_path / "campos_folds")
    monkeypatch.setattr(download, "CAMPOS_FOLDS", replace(download.CAMPOS_FOLDS, digest=digest))
    monkeypatch.setenv("COIS_DATA", str(tmp_path))
    dataset = twitter.load_you_graded(str(tmp_path / "archive"))
    assert dataset.targets.labels.tolist() == [0, 1, 2, 3, 4, 5]
    expected_folds = [(["Agg_AMT_Candidates/a.jpg"], ["Agg_AMT_Candidates/f.jpg"])]
    assert dataset.published_folds() == expected_folds


def test_borth_skips_rows_without_image(tmp_path):
    write_file(
        tmp_path / "groundTruthLabel.txt",
        "Image\tSentiment\r\n1.jpg\tpositive\r\n2.jpg\tpositive\r\n3.jpg\tnegative\r\n",
    )
    touch_files(tmp_path, "partition1/1.jpg", "partition1/1_tag.txt", "partition2/3.jpg")
    dataset = twitter.load_borth(str(tmp_path))
    assert dataset.targets.labels.tolist() == [1, 0]
    assert dataset.published_folds()[1] == (["partition1/1.jpg"], ["partition2/3.jpg"])


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(
    ("agree", "class_counts", "test_image_count"), [(3, [500, 769], 1265), (5, [301, 581], 880)]
)
def test_real_you1269_has_expected_classes_and_folds(agree, class_counts, test_image_count):
    dataset = twitter.load_you(agree=agree)
    assert dataset.targets.labels.bincount().tolist() == class_counts
    folds = Split("official")(dataset, np.arange(sum(class_counts)))
    assert sum(len(fold.test) for fold in folds) == test_image_count


@pytest.mark.usefixtures("real_data")
def test_real_you1269_has_expected_vote_counts():
    positive_votes = (5 * twitter.load_you(agree=3).targets.votes[:, 1]).round().long()
    assert positive_votes.bincount().tolist() == [301, 126, 73, 80, 108, 581]


@pytest.mark.usefixtures("real_data")
def test_real_borth603_has_expected_classes_and_folds():
    dataset = twitter.load_borth()
    assert dataset.targets.labels.bincount().tolist() == [133, 470]
    test_sizes = [len(test_names) for _, test_names in dataset.published_folds()]
    assert test_sizes == [121, 121, 121, 121, 119]
