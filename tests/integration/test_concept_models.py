"""SentiBank and DeepSentiBank runs, from trained concept detectors or official output files."""

import hashlib
import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageOps

from cois_lightning import load
from cois_lightning.data.datasets.anp_images import load_anp_images
from cois_lightning.errors import UserError
from cois_lightning.runs.saved_model import SavedModel
from tests.helpers.concept_images import (
    CONCEPT_TINTS,
    IMAGES_PER_CLASS,
    write_class_directories,
    write_concept_directories,
)
from tests.helpers.concept_outputs import write_deepsentibank_outputs, write_sentibank_outputs
from tests.helpers.training import CPU_OVERRIDES, train_run

CONCEPTS_BY_SENTIMENT = {
    "negative": ["dark_sea", "dead_leaves"],
    "neutral": ["fresh_grass"],
    "glad": ["warm_sun"],
}
DETECTOR_OVERRIDES = {
    "sentibank": ("encoder.size=48", "encoder.words=20"),
    "deepsentibank": (
        "encoder.size=72",
        "encoder.crop=67",
        "encoder.hidden=128",
        "recipe.epochs=5",
        "recipe.optimizer=adamw",
        "recipe.lr=0.0003",
        "recipe.head_lr=0.003",
    ),
}


def make_sentiment_overrides(root, method, split="split.test=0.3"):
    """Return the overrides that train `model=method` on the class directories in `root`."""
    return (*CPU_OVERRIDES, f"model={method}", "data=concepts", f"data.root={root}", split)


def train_detectors(output_directory, method, root, *overrides):
    """Train the concept detectors of `method` on the concept directories in `root`."""
    return train_run(
        output_directory,
        *DETECTOR_OVERRIDES[method],
        f"data.root={root}",
        "recipe.batch_size=8",
        "split.test=0.2",
        "split.val=0.2",
        *overrides,
        base=(f"+experiment={method}_concepts", *CPU_OVERRIDES),
    )


@pytest.fixture(scope="module")
def concept_root(tmp_path_factory):
    """Images in one directory for each concept."""
    return write_concept_directories(tmp_path_factory.mktemp("concepts"))


@pytest.fixture(scope="module")
def sentiment_root(tmp_path_factory):
    """Other images of the same concepts, in one directory for each sentiment."""
    root = tmp_path_factory.mktemp("sentiments")
    return write_class_directories(root, CONCEPTS_BY_SENTIMENT, seed=2)


@pytest.fixture(scope="module")
def detector_factory(tmp_path_factory, concept_root):
    """A function that returns the run of a method's concept detectors, trained on first use."""
    return cache(
        lambda method: train_detectors(tmp_path_factory.mktemp(method), method, concept_root)
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", DETECTOR_OVERRIDES)
def test_model_on_trained_detectors_is_self_contained(
    method, detector_factory, sentiment_root, tmp_path
):
    detector_run = detector_factory(method)
    assert detector_run.metrics["auc"] > 0.9
    detector_directory = shutil.copytree(detector_run.directory, tmp_path / "detectors")
    base = make_sentiment_overrides(sentiment_root, method)
    run = train_run(tmp_path / "run", f"encoder.concepts={detector_directory}", base=base)
    assert run.metrics["accuracy"] > 0.85
    assert run.metrics["trained_layers"] == []
    assert not run.metrics["random_weights"]

    detector_hashes = SavedModel(detector_directory).load_training_hashes().keys()
    shutil.rmtree(detector_directory)
    assert detector_hashes < SavedModel(run.directory).load_training_hashes().keys()
    rows = run.read_table("predictions.csv")
    predictor = load(run.directory, "cpu")
    actual = predictor.predict_proba([Image.open(sentiment_root / row["image"]) for row in rows])
    expected = [[float(row[f"p_{name}"]) for name in predictor.classes] for row in rows]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_detectors_trained_on_near_duplicate_of_test_image_are_rejected(
    detector_factory, concept_root, sentiment_root, tmp_path, train_expecting_error
):
    detector_run = detector_factory("sentibank")
    split_rows = detector_run.read_table("split.csv")
    training_path = concept_root / next(
        row["image"] for row in split_rows if row["part"] == "train"
    )
    root = shutil.copytree(sentiment_root, tmp_path / "sentiments")
    ImageOps.mirror(Image.open(training_path)).resize((90, 90)).save(root / "glad/repost.jpg")

    base = make_sentiment_overrides(root, "sentibank", split="split=kfold")
    message = train_expecting_error(f"encoder.concepts={detector_run.directory}", base=base)
    assert "glad/repost.jpg. Remove those images" in message
    assert hashlib.sha256(training_path.read_bytes()).hexdigest()[:12] in message


@pytest.mark.slow
def test_replaced_detectors_change_run_identity(
    detector_factory, concept_root, sentiment_root, tmp_path, train_expecting_error
):
    detector_directory = tmp_path / "detectors"
    shutil.copytree(detector_factory("sentibank").directory, detector_directory)
    overrides = (
        *make_sentiment_overrides(sentiment_root, "sentibank"),
        f"encoder.concepts={detector_directory}",
    )
    output_directory = tmp_path / "rejected"  # the one that `train_expecting_error` uses
    train_run(output_directory, base=overrides)
    train_run(output_directory, base=overrides)

    shutil.rmtree(detector_directory)
    train_detectors(detector_directory, "sentibank", concept_root, "recipe.epochs=1")
    assert str(output_directory) in train_expecting_error(base=overrides)


@pytest.mark.slow
def test_detectors_of_another_method_are_rejected(
    detector_factory, sentiment_root, train_expecting_error
):
    detector_directory = detector_factory("sentibank").directory
    base = make_sentiment_overrides(sentiment_root, "deepsentibank")
    message = train_expecting_error(f"encoder.concepts={detector_directory}", base=base)
    assert "+experiment=deepsentibank_concepts" in message


@pytest.mark.parametrize("method", DETECTOR_OVERRIDES)
def test_error_for_missing_score_source_lists_remedies(
    method, sentiment_root, train_expecting_error
):
    message = train_expecting_error(base=make_sentiment_overrides(sentiment_root, method))
    assert f"+experiment={method}_concepts" in message
    assert "encoder.concepts=" in message
    assert "encoder.outputs=" in message


@pytest.mark.parametrize("method", DETECTOR_OVERRIDES)
def test_two_score_sources_are_rejected(method, sentiment_root, train_expecting_error):
    base = make_sentiment_overrides(sentiment_root, method)
    assert "not both" in train_expecting_error("encoder.concepts=a", "encoder.outputs=b", base=base)


@pytest.mark.parametrize(
    ("method", "write_outputs", "concept_count"),
    [
        ("sentibank", write_sentibank_outputs, 1200),
        pytest.param("deepsentibank", write_deepsentibank_outputs, 2089, marks=pytest.mark.slow),
    ],
)
def test_model_on_official_outputs_is_bound_to_those_files(
    method, write_outputs, concept_count, sentiment_root, tmp_path, train_expecting_error
):
    dataset = load_anp_images(sentiment_root)
    image_count = len(dataset.images)
    rng = np.random.default_rng(0)
    # The scores encode the label, and are written in another order than the dataset's.
    noise = 0.05 * rng.random((image_count, concept_count))
    scores = noise + 0.9 * np.eye(concept_count)[dataset.targets.labels]
    scores_by_image = {
        dataset.images[index]: scores[index] for index in rng.permutation(image_count)
    }
    scores_directory = tmp_path / "outputs"
    write_outputs(scores_directory, scores_by_image)
    overrides = (
        *make_sentiment_overrides(sentiment_root, method),
        f"encoder.outputs={scores_directory}",
    )
    # `train_expecting_error` uses the same output directory.
    run = train_run(tmp_path / "rejected", base=overrides)
    assert run.metrics["accuracy"] == 1
    with pytest.raises(UserError, match="can't score new images"):
        load(run.directory)

    write_outputs(scores_directory, scores_by_image | {dataset.images[0]: scores[1]})
    assert str(run.directory) in train_expecting_error(base=overrides)


@pytest.mark.slow
def test_unreadable_concept_image_is_excluded(concept_root, tmp_path):
    root = shutil.copytree(concept_root, tmp_path / "concepts")
    (root / "dark_sea/gone.jpg").write_text("<html>This photo is no longer available")
    run = train_detectors(tmp_path / "run", "sentibank", root, "recipe.epochs=1")
    assert len(run.read_table("split.csv")) == len(CONCEPT_TINTS) * IMAGES_PER_CLASS
