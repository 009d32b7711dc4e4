"""`cois summarize` does not correct a model with the labels of its training images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.data.duplicates.perceptual_hash import compute_perceptual_hashes
from cois_lightning.data.image_io import read_image, render_view
from cois_lightning.runs.saved_model import save_model
from cois_lightning.storage.digests import compute_file_sha256
from tests.helpers.images import make_photo
from tests.helpers.summaries import LABELS_ARGS, POST_COUNT, parse_column


def write_photos(indices, *size):
    """Write the image files of the rows `indices`."""
    Path("photos").mkdir()
    for index in indices:
        make_photo(index, *size).save(f"photos/{index}.jpg")


def save_scoring_model(exact_indices, resized_indices=(), compact=False):
    """Save the model of scored.csv, trained on some images and on enlarged duplicates of others."""
    paths = [Path(f"photos/{index}.jpg") for index in exact_indices]
    for index in resized_indices:
        resized_path = Path(f"larger{index}.png")
        make_photo(index).resize((500, 375)).save(resized_path)
        paths.append(resized_path)
    thumbnails = torch.stack([render_view(read_image(path), THUMBNAIL) for path in paths])
    perceptual_hashes = compute_perceptual_hashes(thumbnails)
    training_hashes = dict(zip(map(compute_file_sha256, paths), perceptual_hashes, strict=True))
    model_directory = Path("run/model").resolve()
    save_model(model_directory, torch.nn.Identity(), {}, training_hashes, {}, compact)
    sidecar = {"model": "digest", "cwd": str(Path.cwd()), "load": {"run": [str(model_directory)]}}
    Path(".scored.csv.cois").write_text(json.dumps(sidecar))


def assert_estimates_use_labels_only(posts, sample):
    """Summarize, and assert that the prevalences are those among the labels of `sample`."""
    expected = np.bincount(posts.labels[sample]) / len(sample)
    assert parse_column(posts.summarize(*LABELS_ARGS), "share") == pytest.approx(expected)


def test_labels_of_training_images_and_near_duplicates_are_excluded(posts):
    sample = posts.permutation[:40]
    write_photos(sample)
    expected = posts.summarize(*posts.write_labels(sample[5:]))
    save_scoring_model(sample[:3], sample[3:5], compact=True)
    assert posts.summarize(*posts.write_labels(sample)) == expected
    assert "trained on 5 of the 40" in posts.page.html

    # Without the model, the overlap is unknown until --model gives its new path.
    Path("run").rename("moved")
    assert_estimates_use_labels_only(posts, sample)
    assert posts.summarize(*LABELS_ARGS, "--model", "moved") == expected


@pytest.mark.parametrize("has_image_files", [True, False])
def test_model_trained_on_all_labeled_images_is_not_used(posts, has_image_files):
    sample = posts.permutation[:40]
    write_photos(sample)
    posts.write_labels(sample)
    save_scoring_model(sample)
    if not has_image_files:
        shutil.rmtree("photos")
    assert_estimates_use_labels_only(posts, sample)
    assert "from the labels alone" in posts.page.html
    assert 'confusion"' not in posts.page.html


@pytest.mark.slow
def test_random_sample_stays_usable_if_training_images_are_contiguous_rows(posts):
    sample = posts.permutation[:600]
    write_photos(sample, 48, 36)
    save_scoring_model(sample[sample < POST_COUNT // 5])
    rows = posts.summarize(*posts.write_labels(sample))
    expected = np.bincount(posts.labels[sample]) / 600
    assert parse_column(rows, "share") == pytest.approx(expected, abs=1e-5)
    assert "is not representative of the table" in posts.page.html
