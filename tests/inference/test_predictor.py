"""The input types that `Predictor` accepts."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from cois_lightning import load
from tests.helpers.images import make_photo


@pytest.fixture
def predictor(small_run):
    """The model of `small_run`, on the CPU."""
    return load(small_run.directory, "cpu")


@pytest.fixture
def pixels(mixed_paths):
    """The image `mixed_paths[1]`, as bytes of shape (height, width, 3)."""
    return np.array(Image.open(mixed_paths[1]))


def test_arrays_tensors_and_bytes_give_the_score_of_the_file(predictor, mixed_paths, pixels):
    content = Path(mixed_paths[1]).read_bytes()
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    (expected,) = predictor.predict(mixed_paths[1])

    for image in (pixels, pixels / 255, tensor, tensor / 255, content, io.BytesIO(content)):
        (actual,) = predictor.predict(image)
        assert actual.score == pytest.approx(expected.score)


def test_batch_array_gives_one_prediction_per_image(predictor, pixels):
    assert len(predictor.predict(np.stack([pixels] * 2))) == 2


def test_invalid_inputs_give_errors_in_their_positions(predictor, mixed_paths, pixels):
    invalid_paths = ["", " ", None, float("nan"), "-", "gone.jpg"]
    invalid_images = [b"text", pixels * np.nan, np.zeros(3)]
    (expected,) = predictor.predict(mixed_paths[1])

    *failures, actual = predictor.predict([*invalid_paths, *invalid_images, mixed_paths[1]])

    assert [bool(failure.error) for failure in failures] == [True] * 9
    assert actual == expected


def test_empty_path_does_not_expand_to_the_working_directory(predictor, mixed_paths):
    assert len(predictor.predict("")) == 1


def test_frame_iterator_gives_one_prediction_per_frame(predictor, tmp_path):
    frames = [make_photo(seed, 60, 40) for seed in range(12)]
    frames[0].save(tmp_path / "a.tif", save_all=True, append_images=frames[1:])

    actual = predictor.predict_proba(ImageSequence.Iterator(Image.open(tmp_path / "a.tif")))

    assert actual == pytest.approx(predictor.predict_proba(frames))
    assert len(np.unique(actual)) == 24


def test_one_call_accepts_paths_directories_and_images_of_any_shape(mixed_paths, small_run):
    unusual_images = [Image.new("L", (1, 1)), make_photo(0, 5000, 20).convert("CMYK")]
    inputs = [mixed_paths[1], Image.open(mixed_paths[1]), *unusual_images, "photos/trip"]

    from_path, from_image, *other_predictions = load(small_run.directory).predict(inputs)

    assert from_path.probabilities == pytest.approx(from_image.probabilities, abs=1e-6)
    assert len(other_predictions) == 4
    for prediction in other_predictions:
        assert -1 <= prediction.score <= 1
