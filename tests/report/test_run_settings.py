"""A run's flattened settings contain only those that affect its model."""

import re

import pytest
import yaml

from cois_lightning.config.flatten import flatten_config


@pytest.fixture
def config(small_run):
    """The stored config of a run with a detector and a classifier."""
    return yaml.safe_load(small_run.read_text(".hydra/config.yaml"))


def test_components_are_named_and_listed_once(config):
    settings = flatten_config(config, ["detector", "classifier"])
    assert settings["model"] == "cois"
    assert settings["encoder"] == "Tiny"
    assert settings["regions.count"] == 5
    assert [key for key in settings if key.endswith("channels")] == ["encoder.channels"]


def test_region_settings_are_omitted_without_regions(config):
    del config["model"]["network"]["regions"]
    settings = flatten_config(config, ["classifier"])
    assert not [key for key in settings if re.search("pooling|detector|^out", key)]


def test_training_settings_are_omitted_without_gradient_descent(config):
    del config["model"]["network"]["regions"]
    settings = flatten_config(config, [])
    assert not [key for key in settings if key.startswith(("recipe", "loss", "augment"))]
    assert None not in settings.values()
