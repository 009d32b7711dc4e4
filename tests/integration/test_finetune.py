"""`+experiment=finetune`, with a small random SigLIP."""

import numpy as np
import pytest

from cois_lightning import load
from tests.helpers.model_inputs import (
    DEMO_DATA_OVERRIDES,
    list_demo_test_images,
    make_siglip_overrides,
)
from tests.helpers.training import train_run

pytestmark = pytest.mark.slow


@pytest.fixture
def base(siglip):
    """The overrides of a short fine-tuning run on 40 demo images."""
    options = ("+experiment=finetune", "data.images=40", "recipe.epochs=2", "recipe.lora_rank=2")
    return (*DEMO_DATA_OVERRIDES, *make_siglip_overrides(siglip), *options)


def test_loaded_model_has_merged_adapters_and_the_predictions_of_its_run(base, tmp_path):
    run = train_run(tmp_path / "run", "recipe.lr=0.02", base=base)
    predictor = load(run.directory)
    actual = predictor.predict_proba(list_demo_test_images(run, 40))[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-4)
    assert not any("lora" in key for key in predictor.saved_model.build_model().state_dict())
    assert run.metrics["trained_layers"] == ["block1", "block2"]


def test_head_starts_as_a_fitted_probe(base, tmp_path):
    frozen = ("recipe.lr=0", "recipe.head_lr=0", "recipe.epochs=1", "calibrate=false")
    run = train_run(tmp_path / "run", *frozen, base=base)
    # Without training, a head of zeros would predict 0.5 for every image.
    assert np.ptp(run.positive_probabilities) > 0.01
