"""Loading and downloading PerceptSent."""

import hashlib
import shutil
from dataclasses import replace

import pytest
import torch

from cois_lightning.cli import main
from cois_lightning.data.datasets import download
from cois_lightning.data.datasets.perceptsent import load_perceptsent
from cois_lightning.errors import UserError
from tests.helpers.perceptsent import BOXES_DIRECTORY, write_perceptsent

VOTES = {
    "a": (0, 0, 0, 1, 2),
    "b": (4, 4, 4, 4, 4),
    "c": (2, 2, 2, 2, 4),
    "d": (3, 3, 4, 4, 1),
}


@pytest.fixture
def root(tmp_path):
    """A local copy of the dataset with `VOTES`."""
    directory = tmp_path / "archive" / "repository"
    write_perceptsent(directory, VOTES)
    return directory


def test_default_keeps_images_with_majority_and_their_votes(root):
    dataset = load_perceptsent(str(root))
    assert dataset.images == ["images/a.jpg", "images/b.jpg", "images/c.jpg"]
    targets = dataset.targets
    assert targets.classes[:3] == ("negative", "slightly negative", "neutral")
    assert targets.ordered
    assert targets.labels.tolist() == [0, 4, 2]
    assert torch.allclose(targets.votes[0], torch.tensor([0.6, 0.2, 0.2, 0, 0]))
    assert targets.annotations[2].tolist() == [2, 2, 2, 2, 4]
    assert dataset.subsets["4_agree"] == {"images/b.jpg", "images/c.jpg"}


def test_agree_1_keeps_tied_image_with_level_nearest_mean(root):
    assert load_perceptsent(str(root), agree=1).targets.labels.tolist() == [0, 4, 2, 3]


def test_polarity_counts_agreement_on_sign_and_drops_neutral_images(root):
    dataset = load_perceptsent(str(root), polarity=True)
    assert dataset.images == ["images/a.jpg", "images/b.jpg", "images/d.jpg"]
    assert dataset.targets.classes == ("negative", "positive")
    assert dataset.targets.votes[:, 1].tolist() == pytest.approx([0, 1, 0.8])


def test_sample_selects_lowest_sha256(root):
    images = load_perceptsent(str(root)).images
    images.sort(key=lambda image: hashlib.sha256((root / image).read_bytes()).hexdigest())
    assert load_perceptsent(str(root), sample=2).images == sorted(images[:2])


@pytest.mark.parametrize(("name", "value"), [("agree", 0), ("agree", 6), ("sample", 0)])
def test_invalid_option_is_named(root, name, value):
    with pytest.raises(UserError, match=f"data.{name} is {value}"):
        load_perceptsent(str(root), **{name: value})


def test_unknown_sentiment_is_named(root):
    path = root / "Dataset" / "dataset.json"
    path.write_text(path.read_text().replace("Neutral", "Mixed"))
    with pytest.raises(UserError, match="Mixed"):
        load_perceptsent(str(root))


def test_missing_image_is_named(root):
    (root / "images" / "b.jpg").unlink()
    with pytest.raises(UserError, match=r"images/b\.jpg"):
        load_perceptsent(str(root))


def test_fetch_downloads_images_and_labels(root, server, tmp_path, monkeypatch):
    monkeypatch.setenv("COIS_DATA", str(tmp_path / "data"))
    served_directory, url = server
    (root / "images").rename(root / "PerceptSent" / "data" / "images")
    shutil.make_archive(served_directory / "data", "zip", root.parent)
    for name in ("PERCEPTSENT", "PERCEPTSENT_LABELS"):
        mirror = getattr(download, name)
        digest = mirror.hash_directory(root / mirror.subdirectory)
        monkeypatch.setattr(download, name, replace(mirror, url=f"{url}/data.zip", digest=digest))
    assert main(["data", "fetch", "perceptsent"]) == 0
    (served_directory / "data.zip").unlink()
    dataset = load_perceptsent()
    assert len(dataset.images) == 3
    assert dataset.boxes == tmp_path / "data" / "perceptsent_labels" / BOXES_DIRECTORY
    assert len(list(dataset.boxes.iterdir())) == 3
