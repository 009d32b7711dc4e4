"""Runs of the models that are built on SigLIP, with a small random one."""

import math

import numpy as np
import pytest
from scipy.special import logit

from cois_lightning import load
from cois_lightning.data.image_io import read_image
from cois_lightning.inference.explain.attribution import explain_image
from cois_lightning.models.heads import kernel_ridge
from cois_lightning.models.weights import Weights
from tests.helpers.images import make_photo
from tests.helpers.model_inputs import (
    DEMO_DATA_OVERRIDES,
    list_demo_test_images,
    make_siglip_overrides,
)
from tests.helpers.training import train_run

HOLDOUT_OVERRIDES = ("split=holdout", "data.images=100")
CASCADE_OVERRIDES = ("+experiment=fast", "model.network.size=48")


@pytest.fixture
def base(siglip):
    """The overrides that select the demo dataset and the small SigLIP's weights."""
    return (*DEMO_DATA_OVERRIDES, *make_siglip_overrides(siglip))


@pytest.mark.slow
def test_cascade_runs_full_resolution_pass_only_below_margin(base, tmp_path, monkeypatch):
    def train_cascade(name, margin):
        overrides = (*CASCADE_OVERRIDES, *HOLDOUT_OVERRIDES, f"model.network.margin={margin}")
        return train_run(tmp_path / name, *overrides, base=base)

    full_run = train_run(tmp_path / "full", "+experiment=best", *HOLDOUT_OVERRIDES, base=base)
    full_resolution = full_run.positive_probabilities
    low_resolution = train_cascade("low_resolution", margin=1e-9).positive_probabilities
    margin = float(np.median(np.abs(logit(low_resolution))))
    run = train_cascade("cascade", margin)
    cascade = run.positive_probabilities

    is_escalated = np.isclose(cascade, full_resolution, atol=1e-6)
    is_early_exit = ~is_escalated
    assert is_escalated.any()
    assert is_early_exit.any()
    assert (np.abs(logit(cascade[is_early_exit])) >= margin).all()
    assert is_escalated.tolist() == (np.abs(logit(low_resolution)) < margin).tolist()
    assert cascade[is_early_exit] == pytest.approx(low_resolution[is_early_exit], abs=1e-6)
    assert np.corrcoef(cascade[is_early_exit], full_resolution[is_early_exit])[0, 1] > 0.5

    paths = list_demo_test_images(run, 100)
    full_predictor = load(run.directory, full_look=True)
    cascade_predictor = load(run.directory)
    assert full_predictor.predict_proba(paths)[:, 1] == pytest.approx(full_resolution, abs=1e-4)
    assert full_predictor.digest != cascade_predictor.digest

    batch_sizes = []
    predict_batch = cascade_predictor.model.predict_batch

    def record_batch_size(batch, **options):
        batch_sizes.append(len(batch["image"]))
        return predict_batch(batch, **options)

    monkeypatch.setattr(cascade_predictor.model, "predict_batch", record_batch_size)
    assert cascade_predictor.predict_proba(paths)[:, 1] == pytest.approx(cascade, abs=1e-4)
    assert sum(batch_sizes) == is_escalated.sum()

    early_exit_index = int(np.flatnonzero(is_early_exit)[0])
    explanation = explain_image(cascade_predictor, read_image(paths[early_exit_index]))
    actual = explanation.prediction.probabilities["positive"]
    assert actual == pytest.approx(cascade[early_exit_index], abs=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.network.size=50", "multiple of 16 under 64"),
        ("model.network.margin=0", "above 0"),
        ("encoder.train_from=block2", "frozen SigLIP2"),
    ],
)
def test_invalid_cascade_is_rejected(base, train_expecting_error, override, message):
    assert message in train_expecting_error(*CASCADE_OVERRIDES, override, base=base)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(("+experiment=best",), id="best", marks=pytest.mark.slow),
        pytest.param(CASCADE_OVERRIDES, id="fast"),
    ],
)
def test_saved_kernel_head_reproduces_test_predictions(base, tmp_path, monkeypatch, overrides):
    # Keep the kernel correction regardless of the dataset's size and of its gain.
    monkeypatch.setattr(kernel_ridge, "_MIN_IMAGE_COUNT", 0)
    monkeypatch.setattr(kernel_ridge, "_MIN_GAIN_STANDARD_ERRORS", -1)
    run = train_run(tmp_path, *overrides, *HOLDOUT_OVERRIDES, base=base)
    predictor = load(run.directory)
    actual = predictor.predict_proba(list_demo_test_images(run, 100))[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-4)
    assert predictor.model.head.kernel.weight.any()


@pytest.mark.slow
def test_cois_fine_tunes_top_transformer_block(base, tmp_path):
    overrides = (
        "encoder=siglip2_base",
        "recipe=quick",
        "recipe.train_from=block2",
        "recipe.detector.epochs=1",
        "recipe.epochs=2",
    )
    run = train_run(tmp_path / "run", *overrides, base=base)
    assert run.metrics["trained_layers"] == ["block2", "pool"]
    images = [read_image(path) for path in list_demo_test_images(run, 20)]
    actual = load(run.directory).predict_proba(images)[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-4)


def test_anp_bank_loads_without_its_pair_list_and_weights_file(base, siglip, tmp_path):
    _, weights_path = siglip
    pairs_path = tmp_path / "pairs.txt"
    pairs_path.write_text("\ufeffHappy Sun\r\n\r\nsad_storm;\nsad sun\n", "utf-8")
    run = train_run(tmp_path / "run", "model=anp_bank", f"model.pairs={pairs_path}", base=base)
    pairs_path.unlink()
    Weights(weights_path).path.unlink()

    predictor = load(run.directory)
    assert predictor.model.encoder.concepts == ["happy_sun", "sad_storm", "sad_sun"]
    images = [read_image(path) for path in list_demo_test_images(run, 20)]
    actual = predictor.predict_proba(images)[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-4)


def test_concept_attributions_sum_to_log_odds(base, tmp_path):
    pairs_path = tmp_path / "pairs.txt"
    pairs_path.write_text("happy sun\nsad storm\n")
    run = train_run(tmp_path / "run", "model=anp_bank", f"model.pairs={pairs_path}", base=base)
    predictor = load(run.directory)
    explanation = explain_image(predictor, make_photo(0, 64, 64))
    assert {name for name, _ in explanation.concepts} == {"happy_sun", "sad_storm"}

    negative_bias, positive_bias = predictor.model.head.bias.tolist()
    probabilities = explanation.prediction.probabilities
    log_odds = math.log(probabilities["positive"] / probabilities["negative"])
    actual = sum(attribution for _, attribution in explanation.concepts)
    assert actual == pytest.approx(log_odds - positive_bias + negative_bias, abs=1e-3)


@pytest.mark.slow
def test_swapping_class_prompts_swaps_zero_shot_probabilities(base, tmp_path):
    def predict_with_prompts(negative, positive):
        prompts = f"+head.descriptions={{negative:'{negative}',POSITIVE:['{positive}']}}"
        run = train_run(tmp_path / negative, "model=zero_shot", prompts, base=base)
        return run.positive_probabilities

    original = predict_with_prompts("sad storm", "happy sun")
    assert np.ptp(original) > 0.1
    swapped = predict_with_prompts("happy sun", "sad storm")
    assert swapped == pytest.approx(1 - original, abs=1e-4)


def test_prompt_for_unknown_class_is_rejected(base, train_expecting_error):
    message = train_expecting_error("model=zero_shot", "+head.descriptions.positiv=sun", base=base)
    assert "Did you mean 'positive'" in message
