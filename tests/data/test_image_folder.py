"""Listing image files, and loading a dataset that has one directory per class."""

import shutil

import numpy as np
import pytest

from cois_lightning.data.datasets.image_folder import load_image_folder
from cois_lightning.data.file_discovery import ImageListing
from cois_lightning.data.splits import Split
from cois_lightning.errors import UserError
from tests.helpers.dataset_files import get_labels_by_image, split_images, touch_files, write_images


def write_image_per_directory(root, directories):
    """Write a distinct image.png to each of `directories` below `root`."""
    write_images(root, {f"{name}/image.png": seed for seed, name in enumerate(directories)})


@pytest.fixture
def names_by_split(tmp_path):
    """The image names of each split of a dataset in tmp_path/SPLIT/CLASS."""
    names = {}
    for split_name, directory in (("train", "Train"), ("val", "valid"), ("test", "test")):
        names[split_name] = [
            f"{directory}/{label}/{index}.jpg" for label in ("neg", "pos") for index in range(10)
        ]
        touch_files(tmp_path, *names[split_name])
    return names


def test_listing_skips_hidden_files_non_images_and_symlink_cycles(tmp_path):
    skipped_names = (".a.jpg", ".git/b.jpg", "__MACOSX/x/c.jpg", "x/Thumbs.db", "x/notes.txt")
    touch_files(tmp_path, "z.HEIC", "x/y/a.jpg", "download", *skipped_names)
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    actual = [path.relative_to(tmp_path).as_posix() for path in ImageListing(tmp_path).image_paths]
    assert actual == ["download", "x/y/a.jpg", "z.HEIC"]


def test_polarity_maps_emotion_directories_to_two_classes(tmp_path):
    names = ("set/Awe/1.jpg", "set/fear/more/1.jpg", "set/surprise/1.jpg", "set/loose.jpg")
    root = touch_files(tmp_path, *names, "__MACOSX/set/fear/._1.jpg")
    emotions = get_labels_by_image(load_image_folder(root)).values()
    assert list(emotions) == ["awe", "fear", "surprise"]
    dataset = load_image_folder(root, polarity=True)
    assert get_labels_by_image(dataset) == {names[0]: "positive", names[1]: "negative"}
    assert set(dataset.excluded) == set(names[2:])


@pytest.mark.parametrize(
    "directory_template", ["{split}ing_set/{label}", "{label}/{split}", "seg_{split}/{label}"]
)
def test_split_directories_are_detected_above_or_below_classes(tmp_path, directory_template):
    names = {}
    for split_name in ("train", "test"):
        directories = [directory_template.format(split=split_name, label=label) for label in "ab"]
        names[split_name] = [
            f"{directory}/{index}.jpg" for directory in directories for index in range(10)
        ]
    dataset = load_image_folder(touch_files(tmp_path, *names["train"], *names["test"]))
    assert dataset.targets.classes == ("a", "b")
    assert split_images(dataset)["test"] == names["test"]


@pytest.mark.parametrize("method", ["holdout", "official"])
def test_split_directories_define_split(tmp_path, names_by_split, method):
    assert split_images(load_image_folder(str(tmp_path)), method) == names_by_split


def test_excluded_image_is_removed_from_supplied_split(tmp_path, names_by_split):
    excluded_name, *expected = names_by_split["val"]
    dataset = load_image_folder(str(tmp_path)).exclude_images({excluded_name: "is broken"})
    assert split_images(dataset)["val"] == expected


@pytest.mark.usefixtures("names_by_split")
def test_kfold_overrides_split_directories(tmp_path):
    assert len(Split("kfold")(load_image_folder(str(tmp_path)), np.arange(60))) == 5


def test_val_directory_is_test_split_without_test_directory(tmp_path, names_by_split):
    shutil.rmtree(tmp_path / "test")
    assert split_images(load_image_folder(str(tmp_path)))["test"] == names_by_split["val"]


@pytest.mark.usefixtures("names_by_split")
def test_class_directory_beside_split_directories_is_rejected(tmp_path):
    shutil.rmtree(tmp_path / "test")
    touch_files(tmp_path, "pos/1.jpg")
    with pytest.raises(UserError, match="pos beside Train, valid"):
        load_image_folder(str(tmp_path))


@pytest.mark.parametrize(
    "directory_name",
    [
        *("no_label", "no label", "NoLabels", "unlabeled", "Unlabelled_images", "_unsorted"),
        *("to label", "to-be-labeled", "not_yet_labelled", "uncategorized", "TODO", "unsorted 2"),
    ],
)
def test_unlabeled_directory_is_excluded(tmp_path, directory_name):
    write_image_per_directory(tmp_path, ["negative", "positive", directory_name])
    dataset = load_image_folder(str(tmp_path))
    assert dataset.targets.classes == ("negative", "positive")
    assert dataset.targets.ordered
    assert list(dataset.excluded) == [f"{directory_name}/image.png"]


@pytest.mark.parametrize(
    ("directories", "excluded_count"),
    [
        (["labeled/negative", "labeled/positive", "unlabeled/batch_1"], 1),
        (["train/negative", "train/positive", "test/positive", "unlabeled"], 1),
        (["set/train/negative", "set/train/positive", "set/test/positive", "set/test/unsorted"], 1),
        (["negative", "positive/unsorted"], 0),
        (["unsorted/negative", "unsorted/positive"], 0),
    ],
)
def test_unlabeled_directory_is_excluded_only_at_class_depth(tmp_path, directories, excluded_count):
    write_image_per_directory(tmp_path, directories)
    dataset = load_image_folder(str(tmp_path))
    assert dataset.targets.classes == ("negative", "positive")
    assert len(dataset.excluded) == excluded_count


@pytest.mark.parametrize(
    "directory_name", ["unpleasant", "other", "no protest", "labels", "tornado"]
)
def test_other_directory_names_remain_classes(tmp_path, directory_name):
    write_image_per_directory(tmp_path, ["cat", directory_name])
    assert directory_name in load_image_folder(str(tmp_path)).targets.classes


def test_directory_listed_in_classes_is_not_excluded(tmp_path):
    write_image_per_directory(tmp_path, ["sorted", "unsorted"])
    dataset = load_image_folder(str(tmp_path), classes=["unsorted", "sorted"])
    assert dataset.targets.classes == ("unsorted", "sorted")
