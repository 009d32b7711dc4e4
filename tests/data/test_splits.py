"""Holdout, k-fold, published and user-supplied splits, and split files."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.splits import Split, read_split, write_split
from cois_lightning.errors import UserError
from cois_lightning.targets import Targets


def make_dataset(labels):
    """Return a dataset with one image name, and no file, for each class index in `labels`."""
    targets = Targets(tuple("abcde"[: max(labels) + 1]), torch.tensor(labels))
    names = [f"photos/é{index}.jpg" for index in range(len(labels))]
    return ImageDataset(Path(), names, targets)


def make_presplit_dataset(train_count, val_count, test_count, user_supplied=True):
    """Return a two-class dataset whose supplied split is train, val and test in index order."""
    image_count = train_count + val_count + test_count
    dataset = make_dataset([index % 2 for index in range(image_count)])
    names = dataset.images
    test_start = train_count + val_count
    return replace(
        dataset,
        published_folds=lambda: [(names[:test_start], names[test_start:])],
        published_val=frozenset(names[train_count:test_start]),
        user_supplied=user_supplied,
    )


def convert_to_lists(folds):
    """Return each fold's number and its splits' index lists, which compare with `==`."""
    return [
        (fold.number, *(indices.tolist() for indices in fold.splits.values())) for fold in folds
    ]


def assert_groups_do_not_span_splits(fold, groups):
    """Assert that each value of `groups` occurs in exactly one split of `fold`."""
    group_counts = [len(set(groups[indices])) for indices in fold.splits.values()]
    assert sum(group_counts) == len(set(groups))


def test_holdout_is_stratified_80_20():
    dataset = make_dataset([1] * 769 + [0] * 500)
    (fold,) = Split()(dataset, np.arange(1269))
    assert len(fold.train) + len(fold.val) == 1015
    assert len(fold.test) == 254
    assert dataset.targets.labels[fold.test].bincount().tolist() == [100, 154]


def test_holdout_is_determined_by_seed():
    dataset = make_dataset([1] * 769 + [0] * 500)
    groups = np.arange(1269)
    folds = convert_to_lists(Split()(dataset, groups))
    assert convert_to_lists(Split()(dataset, groups)) == folds
    assert convert_to_lists(Split(seed=1)(dataset, groups)) != folds


@pytest.mark.parametrize("seed", range(10))
def test_kfold_is_stratified_partition_that_preserves_groups(seed):
    groups = np.random.default_rng(seed).integers(250, size=300)
    dataset = make_dataset((groups % 3).tolist())
    labels = dataset.targets.labels
    folds = Split("kfold", seed)(dataset, groups)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(300))
    for fold in folds:
        assert sorted(np.concatenate(list(fold.splits.values()))) == list(range(300))
        assert_groups_do_not_span_splits(fold, groups)
        assert abs(labels[fold.test].bincount() - labels.bincount() / 5).max() <= 5


@pytest.mark.parametrize("user_count", [6, 12, 100])
@pytest.mark.parametrize("method", ["holdout", "kfold"])
def test_user_groups_and_duplicate_groups_do_not_span_splits(method, user_count):
    rng = np.random.default_rng(user_count)
    user_ids = rng.integers(user_count, size=600)
    dataset = make_dataset(rng.integers(3, size=600).tolist())
    dataset = replace(dataset, groups=dict(zip(dataset.images, map(str, user_ids), strict=True)))
    duplicate_groups = np.arange(600)
    # Another user has a duplicate of image 0.
    duplicate_groups[np.argmax(user_ids != user_ids[0])] = 0
    for fold in Split(method)(dataset, duplicate_groups):
        assert_groups_do_not_span_splits(fold, user_ids)
        assert_groups_do_not_span_splits(fold, duplicate_groups)
        if user_count == 100:
            assert abs(dataset.targets.labels[fold.test].bincount() - 40).max() <= 8


def test_official_split_is_preserved_and_leaked_images_are_counted():
    dataset = make_presplit_dataset(30, 0, 10, user_supplied=False)
    groups = np.array([*range(39), 0])
    (fold,) = Split("official")(dataset, groups)
    assert fold.test.tolist() == list(range(30, 40))
    assert fold.count_leaked_images(groups) == 1
    assert sorted([*fold.train, *fold.val]) == list(range(30))


def test_kfold_rejects_too_small_dataset():
    with pytest.raises(UserError, match="too small"):
        Split("kfold")(make_dataset([0, 1, 1]), np.arange(3))


def test_official_split_requires_published_folds():
    with pytest.raises(UserError, match="no official split"):
        Split("official")(make_dataset([0, 1]), np.arange(2))


def test_test_fraction_above_one_is_rejected():
    with pytest.raises(UserError, match="between 0 and 1"):
        Split(test=20)


@pytest.mark.parametrize("seed", range(10))
def test_duplicate_exclusion_matches_brute_force_search(seed):
    groups = np.random.default_rng(seed).integers(150, size=100)
    (fold,) = Split()(make_presplit_dataset(60, 20, 20), groups)
    expected_val = [index for index in range(60, 80) if groups[index] not in groups[80:]]
    expected_train = [index for index in range(60) if groups[index] not in groups[60:]]
    assert fold.train.tolist() == expected_train
    assert fold.val.tolist() == expected_val
    assert fold.test.tolist() == list(range(80, 100))
    assert set(fold.excluded) == set(range(80)) - {*expected_train, *expected_val}


def test_duplicate_does_not_exclude_rest_of_its_user_group():
    dataset = make_presplit_dataset(20, 10, 10)
    accounts = {name: f"account {index // 10}" for index, name in enumerate(dataset.images)}
    (fold,) = Split()(replace(dataset, groups=accounts), np.array([*range(39), 0]))
    assert fold.excluded == {0: 39}


def test_val_is_sampled_from_train_if_supplied_val_only_duplicates_test():
    (fold,) = Split()(make_presplit_dataset(30, 10, 10), np.r_[0:40, 30:40])
    assert len(fold.val) > 0
    assert sorted([*fold.train, *fold.val]) == list(range(30))


def test_train_split_of_only_duplicates_is_rejected():
    with pytest.raises(UserError, match="after excluding the 20 that duplicate"):
        Split()(make_presplit_dataset(20, 0, 20), np.r_[0:20, 0:20])


def test_split_file_retains_duplicates_only_if_its_run_used_official_split(tmp_path):
    dataset = make_presplit_dataset(30, 0, 10, user_supplied=False)
    groups = np.array([*range(39), 0])
    write_split(tmp_path / "split.csv", Split("official")(dataset, groups), dataset.images)
    (fold_without_run,) = Split(file=str(tmp_path))(dataset, groups)
    assert fold_without_run.excluded == {0: 39}
    (tmp_path / "metrics.json").write_text('{"split": "official"}')
    (fold_with_run,) = Split(file=str(tmp_path))(dataset, groups)
    assert fold_with_run.count_leaked_images(groups) == 1


@pytest.mark.parametrize(
    "reformat_text",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t").replace("\n", "\r"),
        lambda text: "My split,,\n\n" + text.replace("\n", "\n,,\n"),
        lambda text: text.upper().replace(",", " , ").replace("/", "\\"),
        lambda text: (
            text.replace("photos/", "C:/me/photos/").replace(".jpg", "").replace("é", "e\u0301")
        ),
    ],
    ids=["unchanged", "semicolons", "tabs", "title_row", "uppercase", "absolute_paths"],
)
def test_split_file_round_trips_after_reformatting(tmp_path, reformat_text):
    dataset = make_dataset([0, 1] * 30)
    folds = Split("kfold")(dataset, np.arange(60))
    path = tmp_path / "split.csv"
    write_split(path, folds, dataset.images)
    path.write_bytes(reformat_text(path.read_text(encoding="utf-8")).encode())
    assert convert_to_lists(read_split(path, dataset.images)) == convert_to_lists(folds)


@pytest.mark.parametrize(
    ("rows", "error_pattern"),
    [
        ("a.jpg,1,train\na.jpg,1,test", "line 3: 'a.jpg' is in two splits"),
        ("z.jpg,1,train", "line 2: 'z.jpg' is not an image"),
        ("a.jpg,one,train", "an integer"),
        ("a.jpg,1,dev", "train, val or test"),
        ("b.jpg,1,train", "could be any of x/b.jpg, y/b.jpg"),
        ("a,1.jpg,1,train", "more cells than the header"),
    ],
)
def test_invalid_split_file_is_rejected(tmp_path, rows, error_pattern):
    (tmp_path / "split.csv").write_text(f"image,fold,part\n{rows}")
    with pytest.raises(UserError, match=error_pattern):
        read_split(tmp_path, ["a.jpg", "x/b.jpg", "y/b.jpg"])


def test_formula_like_image_names_are_escaped_and_round_trip(tmp_path):
    prefixes = ("=", "+", "-", "@", "'=")
    names = [f"{prefix}1+{index}.jpg" for prefix in prefixes for index in range(6)]
    folds = Split()(ImageDataset(Path(), names), np.arange(30))
    write_split(tmp_path / "split.csv", folds, names)
    _, *lines = (tmp_path / "split.csv").read_text().splitlines()
    assert all(line.startswith("'") for line in lines)
    assert convert_to_lists(read_split(tmp_path, names)) == convert_to_lists(folds)
