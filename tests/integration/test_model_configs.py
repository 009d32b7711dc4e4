"""Every model and encoder config is trained, tested, saved, loaded and used, at a tiny size."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from cois_lightning import load
from cois_lightning.cli.train_help import format_train_help
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.errors import UserError
from cois_lightning.models.encoders import vgg_alexnet
from cois_lightning.models.encoders.siglip import SIGLIP_ARCHITECTURES
from cois_lightning.runs.saved_model import SavedModel
from tests.helpers.concept_outputs import write_deepsentibank_outputs, write_sentibank_outputs
from tests.helpers.model_inputs import list_demo_test_images
from tests.helpers.training import train_run

IMAGE_COUNT = 14
BASE_OVERRIDES = (
    "data=demo",
    f"data.images={IMAGE_COUNT}",
    "split.val=0.3",
    "trainer.precision=32",
    "logger=none",
    "recipe.epochs=1",
    "recipe.detector.epochs=1",
    "recipe.detector.sampled_boxes=4",
    "loader.workers=0",
    "cache=false",
)
RANDOM_WEIGHTS = ("weights=random", "encoder.size=64")
SIGLIP = ("encoder.weights={siglip}", "encoder.size=64")
LOW_LEVEL = ("encoder.size=32", "encoder.words=5")
CONCEPT_OUTPUTS = ("encoder.outputs={outputs}",)
MODEL_OVERRIDES = {
    "cois": RANDOM_WEIGHTS,
    "regions_only": RANDOM_WEIGHTS,
    "detector": RANDOM_WEIGHTS,
    "transfer": RANDOM_WEIGHTS,
    "probe": RANDOM_WEIGHTS,
    "vgg16": RANDOM_WEIGHTS,
    "vgg16_fc7": RANDOM_WEIGHTS,
    "vgg16_fc8": RANDOM_WEIGHTS,
    "alexnet": RANDOM_WEIGHTS,
    "alexnet_fc7": RANDOM_WEIGHTS,
    "alexnet_fc8": RANDOM_WEIGHTS,
    "described": SIGLIP,
    "zero_shot": SIGLIP,
    "sentibank": CONCEPT_OUTPUTS,
    "deepsentibank": CONCEPT_OUTPUTS,
    "anp_bank": (*SIGLIP, "model.pairs={pairs}"),
    "lowlevel": LOW_LEVEL,
}
ENCODER_OVERRIDES = {
    "vgg16": RANDOM_WEIGHTS,
    "alexnet": RANDOM_WEIGHTS,
    "clip": RANDOM_WEIGHTS,
    "siglip2_base": SIGLIP,
    "siglip2_large": SIGLIP,
    "sentibank": (*CONCEPT_OUTPUTS, "augment=none"),
    "deepsentibank": (*CONCEPT_OUTPUTS, "augment=none"),
    "dinov2": ("weights=random", "encoder.size=28"),
    "timm": (*RANDOM_WEIGHTS, "encoder.name=test_resnet.r160_in1k"),
    "caffenet": ("encoder.size=72", "encoder.crop=67", "encoder.hidden=8"),
    "tiny": ("encoder.size=32", "encoder.channels=8"),
    "lowlevel": (*LOW_LEVEL, "augment=none"),
}
OVERRIDES_BY_CHOICE = {
    **{f"model={name}": overrides for name, overrides in MODEL_OVERRIDES.items()},
    **{
        f"encoder={name}": ("model=transfer", *overrides)
        for name, overrides in ENCODER_OVERRIDES.items()
    },
}
# The other choices are marked slow.
FAST_CHOICES = {"model=cois", "model=lowlevel", "model=zero_shot", "encoder=clip"}


def make_narrow_network(network):
    """Return the layers of a VGG or AlexNet with 8 channels and 16 fully connected units."""
    feature_layers = [
        nn.Conv2d(min(layer.in_channels, 8), 8, layer.kernel_size, layer.stride, layer.padding)
        if isinstance(layer, nn.Conv2d)
        else layer
        for layer in network.features
    ]
    pooled_width = 8 * network.avgpool.output_size[0] ** 2
    narrow = nn.Module()
    narrow.avgpool = network.avgpool
    narrow.features = nn.Sequential(*feature_layers)
    narrow.classifier = nn.Sequential(*(nn.Linear(width, 16) for width in (pooled_width, 16, 16)))
    for layer in narrow.modules():
        if hasattr(layer, "weight"):
            # With the default initialization, all images get the same features.
            nn.init.kaiming_normal_(layer.weight)
    return narrow


@pytest.fixture(scope="module")
def torchvision_networks():
    """VGG-16 and AlexNet on the meta device, by name."""
    with torch.device("meta"):
        return {name: torchvision.models.get_model(name) for name in ("vgg16", "alexnet")}


@pytest.fixture
def small_architectures(torchvision_networks, monkeypatch):
    """Reduce the width or depth of every network, and keep its kinds of layers."""
    monkeypatch.setattr(
        torchvision.models,
        "get_model",
        lambda name: make_narrow_network(torchvision_networks[name]),
    )
    output_widths = dict.fromkeys(vgg_alexnet._OUTPUT_WIDTHS, 16)
    monkeypatch.setattr(vgg_alexnet, "_OUTPUT_WIDTHS", output_widths)
    monkeypatch.setattr(vgg_alexnet.Vgg16, "channels", 8)
    monkeypatch.setattr(vgg_alexnet.AlexNet, "channels", 8)
    monkeypatch.setitem(SIGLIP_ARCHITECTURES, "large", (2, 16, 2, 64))
    create_model = timm.create_model

    def create_small_model(name, **options):
        if "vit" in name:
            options = {"depth": 1, "embed_dim": 24, "init_values": 1} | options
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_small_model)


@pytest.fixture
def run(choice, small_architectures, request, tmp_path):
    """A finished run of the test's `choice` parameter."""
    torch.manual_seed(0)
    templates = OVERRIDES_BY_CHOICE[choice]
    paths = {"pairs": tmp_path / "pairs.txt", "outputs": tmp_path / "outputs"}
    paths["pairs"].write_text("happy sun\nsad storm\n")
    if SIGLIP[0] in templates:
        _, paths["siglip"] = request.getfixturevalue("siglip")
    if CONCEPT_OUTPUTS[0] in templates:
        rng = np.random.default_rng(0)
        scores_by_image = {name: rng.random(3) for name in generate_demo(IMAGE_COUNT).images}
        write_outputs = write_deepsentibank_outputs if "deep" in choice else write_sentibank_outputs
        write_outputs(paths["outputs"], scores_by_image)
    overrides = [template.format(**paths) for template in templates]
    return train_run(tmp_path / "run", choice, *overrides, base=BASE_OVERRIDES)


def assert_spec_uses_stored_names(run, choice):
    """Assert that model.json has no import path, and names the network that `choice` names."""
    metadata_text = run.read_text("model/model.json")
    assert "cois_lightning" not in metadata_text
    for network_name in ("vgg16", "alexnet"):
        if network_name in choice:
            assert f"cois:{network_name}" in metadata_text.lower()


def mark_slow_choices(choices):
    """Return `choices` as pytest parameters, marked slow unless they are in `FAST_CHOICES`."""
    return [
        pytest.param(choice, marks=() if choice in FAST_CHOICES else pytest.mark.slow)
        for choice in choices
    ]


PRECOMPUTED_CHOICES = [choice for choice in OVERRIDES_BY_CHOICE if "sentibank" in choice]
PREDICTOR_CHOICES = [
    choice
    for choice in OVERRIDES_BY_CHOICE
    if choice not in (*PRECOMPUTED_CHOICES, "model=detector")
]


@pytest.mark.parametrize(
    ("group", "tested_names"), [("model", MODEL_OVERRIDES), ("encoder", ENCODER_OVERRIDES)]
)
def test_every_config_of_group_is_covered(group, tested_names):
    assert {path.stem for path in CONFIG_DIRECTORY.glob(f"{group}/*.yaml")} == set(tested_names)


def test_train_help_describes_every_config():
    help_lines = format_train_help([]).partition("\n+experiment=\n")[2].splitlines()
    entries = [line.split() for line in help_lines if line.startswith("  ")]
    assert len(entries) == len(list(CONFIG_DIRECTORY.glob("*/**/*.yaml")))
    assert min(map(len, entries)) > 2


@pytest.mark.parametrize("choice", mark_slow_choices(PREDICTOR_CHOICES))
def test_saved_model_reproduces_test_predictions(choice, run):
    assert_spec_uses_stored_names(run, choice)
    paths = list_demo_test_images(run, IMAGE_COUNT)
    actual = load(run.directory, "cpu").predict_proba(paths)[:, 1]
    assert actual == pytest.approx(run.positive_probabilities, abs=1e-4)
    assert np.ptp(actual) > 0


@pytest.mark.parametrize("choice", mark_slow_choices(["model=detector"]))
def test_saved_detector_keeps_its_classes(choice, run):
    assert_spec_uses_stored_names(run, choice)
    assert SavedModel(run.directory).build_model().classes == ["house", "storm", "sun", "tree"]


# test_concept_models.py covers these configs with trained detectors, which can score new images.
@pytest.mark.parametrize("choice", mark_slow_choices(PRECOMPUTED_CHOICES))
def test_model_on_precomputed_scores_cannot_be_loaded_for_prediction(choice, run):
    assert_spec_uses_stored_names(run, choice)
    with pytest.raises(UserError, match="can't score new images"):
        load(run.directory)
