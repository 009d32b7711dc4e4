"""The built-in model's predictions, checked without its encoder's 1.5 GB of weights.

`tests/fixtures/builtin_model/` holds the encoder's fp32 embeddings of generated images, and the
outputs for them. After an intended change of the model, `COIS_RECORD=1 pytest` on this file
rewrites both; that needs the weights, which `cois fetch` downloads.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score

from cois_lightning import load
from cois_lightning.config import specs
from cois_lightning.data.datasets import twitter
from cois_lightning.features import Pixels
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.encoders.siglip import Siglip
from cois_lightning.models.layers.vit import AttentionPool
from cois_lightning.models.weights import MissingWeightsError, Weights
from cois_lightning.runs.model_metadata import BUILTIN_MODEL_DIRECTORY
from cois_lightning.runs.saved_model import SavedModel
from experiments.builtin.blank_images import generate_blank_images
from tests.helpers.images import make_photo
from tests.helpers.paths import FIXTURES_DIRECTORY

RECORDING_DIRECTORY = FIXTURES_DIRECTORY / "builtin_model"
EMBEDDINGS_PATH = RECORDING_DIRECTORY / "embeddings.safetensors"
OUTPUTS_PATH = RECORDING_DIRECTORY / "outputs.json"


def draw_face(color, is_smiling):
    """Return a drawing of a face with a smile or a frown."""
    image = Image.new("RGB", (224, 224), "white")
    canvas = ImageDraw.Draw(image)
    canvas.ellipse((12, 12, 212, 212), color)
    canvas.ellipse((66, 66, 90, 100), "black")
    canvas.ellipse((134, 66, 158, 100), "black")
    if is_smiling:
        canvas.arc((56, 90, 168, 180), 20, 160, "black", 9)
    else:
        canvas.arc((56, 135, 168, 225), 210, 330, "black", 9)
    return image


def draw_caption(text, background):
    """Return white `text` on a plain `background`."""
    image = Image.new("RGB", (224, 224), background)
    font = ImageFont.load_default(40)
    ImageDraw.Draw(image).text((112, 112), text, "white", font, anchor="mm")
    return image


def generate_images():
    """Return the images of the recording, in the order of its rows."""
    return [
        draw_face("gold", is_smiling=True),
        draw_face("steelblue", is_smiling=False),
        draw_caption("HOORAY", "deeppink"),
        draw_caption("DANGER", "darkred"),
        Image.new("RGB", (224, 224), "gray"),
        *(make_photo(seed) for seed in range(3)),
    ]


class RecordedEncoder(Encoder):
    """Return the recorded embedding whose row index is the image's pixel value."""

    width = 768

    def source(self, augmented=False):
        return Pixels(1)

    def forward(self, pixels):
        row_indices = pixels[:, 0, 0, 0].long()
        return load_file(EMBEDDINGS_PATH)["embeddings"][row_indices]


def assert_outputs_match(predictions, tolerance):
    """Assert that `predictions` have the recorded outputs, within an absolute `tolerance`."""
    expected_rows = json.loads(OUTPUTS_PATH.read_text())
    for prediction, expected in zip(predictions, expected_rows, strict=True):
        actual = dict(prediction.columns)
        if expected[f"p_{expected['emotion']}"] < 0.13:  # on a blank image, all eight are 0.125
            del actual["emotion"], expected["emotion"]
        assert actual == pytest.approx(expected, abs=tolerance)


def load_builtin_or_skip(**options):
    """Return the built-in model's predictor, or skip the test if its encoder is not cached."""
    try:
        return load(**options)
    except MissingWeightsError:
        pytest.skip("the encoder's weights are not cached; `cois fetch` downloads them")


@pytest.mark.slow
def test_published_encoder_gives_the_recorded_outputs():
    predictor = load_builtin_or_skip(accelerator="cpu", precision="fp32", cache=False)
    embeddings = []
    for module in predictor.model.modules():
        if isinstance(module, AttentionPool):
            module.register_forward_hook(lambda module, inputs, output: embeddings.append(output))
    predictions = [predictor.predict(image)[0] for image in generate_images()]
    if os.environ.get("COIS_RECORD"):
        save_file({"embeddings": torch.cat(embeddings)}, EMBEDDINGS_PATH)
        rows = [prediction.columns for prediction in predictions]
        OUTPUTS_PATH.write_text(json.dumps(rows, indent=1) + "\n")
    assert_outputs_match(predictions, tolerance=0.02)  # Pillow's drawing varies between builds


def test_recorded_embeddings_give_the_recorded_outputs(tmp_path):
    model_directory = shutil.copytree(BUILTIN_MODEL_DIRECTORY, tmp_path / "model")
    metadata = json.loads((model_directory / "model.json").read_text())
    metadata["spec"]["encoder"] = {"_target_": f"{__name__}.RecordedEncoder"}
    metadata["published_weights"] = {}
    (model_directory / "model.json").write_text(json.dumps(metadata))
    predictor = load(model_directory, "cpu", "fp32", trust=True, cache=False)

    row_count = len(generate_images())
    images = [Image.new("RGB", (32, 32), (row_index,) * 3) for row_index in range(row_count)]

    assert_outputs_match(predictor.predict(images), tolerance=1e-4)


def test_bundled_files_are_under_two_megabytes():
    assert sum(path.stat().st_size for path in BUILTIN_MODEL_DIRECTORY.iterdir()) < 2_000_000


def test_bundled_files_include_the_training_hashes():
    assert len(SavedModel(BUILTIN_MODEL_DIRECTORY).load_training_hashes()) > 23_000


def test_head_is_neutral_for_the_blank_embedding():
    head_spec = SavedModel(BUILTIN_MODEL_DIRECTORY).spec["head"]
    head = specs.instantiate(head_spec)(width=768, classes=3)
    state = load_file(BUILTIN_MODEL_DIRECTORY / "weights.safetensors")
    head_state = {
        key.removeprefix("head."): value for key, value in state.items() if key.startswith("head.")
    }
    head.load_state_dict(head_state)
    blank_embedding = torch.nn.functional.normalize(head.weight[-1:])

    assert head(blank_embedding).softmax(1)[0, 1] > 0.9
    assert abs(head.compute_axes(blank_embedding).valence) < 0.01


@pytest.mark.slow
def test_model_runs_on_an_encoder_with_the_published_shapes(monkeypatch):
    def make_random_state(encoder):
        return {
            key: torch.empty(tensor.shape).uniform_(-0.05, 0.05)
            for key, tensor in encoder.state_dict().items()
        }

    (published_digest,) = SavedModel(BUILTIN_MODEL_DIRECTORY).metadata["published_weights"].values()
    monkeypatch.setattr(Weights, "path", Path())
    monkeypatch.setattr(Weights, "digest", published_digest)
    monkeypatch.setattr(Siglip, "load_published_state", make_random_state)
    predictor = load(accelerator="cpu")

    (prediction,) = predictor.predict(make_photo(0))

    assert list(prediction.probabilities) == ["negative", "neutral", "positive"]
    assert -1 < prediction.score < 1
    assert predictor.model.head.weight.any()
    assert len(predictor.saved_model.load_training_hashes()) > 1200


@pytest.mark.slow
def test_published_encoder_separates_negative_positive_and_blank_images(real_data):
    predictor = load_builtin_or_skip()
    dataset = twitter.load_borth()
    indices = torch.cat([(dataset.targets.labels == label).nonzero()[:20, 0] for label in (0, 1)])
    image_paths = [dataset.root / dataset.images[index] for index in indices]
    scores = [prediction.score for prediction in predictor.predict(image_paths)]
    assert roc_auc_score([0] * 20 + [1] * 20, scores) > 0.7

    blank_images = (image for _, image in generate_blank_images(2, seed=1))
    for prediction in predictor.predict(blank_images):
        assert prediction.prediction == "neutral"
        assert abs(prediction.score) < 0.05
