"""Fixtures for the tests of prediction and explanation."""

import shutil
from pathlib import Path

import pytest

from cois_lightning.cli import main
from cois_lightning.inference import loading
from cois_lightning.models.weights import Weights
from tests.helpers.images import make_photo
from tests.helpers.predict import enter_photo_project


@pytest.fixture
def cois_predict(small_run):
    """A function that runs `cois predict`, by default with `small_run`, and returns its status."""

    def run_command(*args, model=small_run.directory):
        return main(["predict", *args, "--model", str(model)])

    return run_command


@pytest.fixture
def photo_paths(tmp_path, monkeypatch):
    """The paths of 12 distinct images in `photos/`, in a project with an empty cache."""
    return enter_photo_project(tmp_path, monkeypatch)


@pytest.fixture
def mixed_paths(tmp_path, monkeypatch):
    """The paths of the five images in a `photos/` that also has hidden and system files.

    The image at index 2 is truncated, and the one at index 4 is a duplicate of the first.
    """
    monkeypatch.chdir(tmp_path)
    Path("photos/trip/__MACOSX").mkdir(parents=True)
    generated_names = ["a.JPG", "b, é.png", "trip/c.webp", "trip/__MACOSX/c.jpg", ".d.jpg"]
    for seed, name in enumerate(generated_names):
        make_photo(seed, 60, 40).save(Path("photos", name))
    shutil.copy("photos/a.JPG", "photos/trip/copy.jpg")
    Path("photos/broken.jpg").write_bytes(Path("photos/a.JPG").read_bytes()[:700])
    Path("photos/Thumbs.db").write_text("")
    visible_names = ("a.JPG", "b, é.png", "broken.jpg", "trip/c.webp", "trip/copy.jpg")
    return [str(Path("photos", name)) for name in visible_names]


@pytest.fixture
def category_model(multitask_model, siglip, monkeypatch):
    """`multitask_model`, whose small SigLIP also scores the zero-shot categories."""
    _, weights_path = siglip

    def select_small_encoder(saved_models, models):
        encoder = models[0].encoder
        encoder.weights = Weights(weights_path)
        return encoder

    monkeypatch.setattr(loading, "_select_category_encoder", select_small_encoder)
    return multitask_model
