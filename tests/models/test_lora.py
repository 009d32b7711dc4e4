"""LoRA adapters: training, merging, and the size of a saved model."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cois_lightning.config import specs
from cois_lightning.errors import UserError
from cois_lightning.models.encoders.siglip import Siglip
from cois_lightning.models.encoders.tiny import Tiny
from cois_lightning.models.layers.lora import get_unwrapped_state, merge_adapters
from cois_lightning.models.weights import Weights
from cois_lightning.runs.saved_model import SavedModel, save_model
from cois_lightning.tasks.parameter_groups import make_parameter_groups
from tests.helpers.model_inputs import make_pixel_batch

ARCHITECTURE = "vit_base_patch16_siglip_64"


@pytest.fixture
def encoder(siglip):
    """A small SigLIP in which every layer is trainable."""
    return Siglip(ARCHITECTURE, siglip[1], train_from="all")


def randomize_adapters(module):
    """Give the trainable parameters random values, as training would."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)


def test_new_adapters_leave_the_output_unchanged(encoder):
    pixels = make_pixel_batch(64)
    expected = encoder(pixels)
    encoder.add_lora(2)
    torch.testing.assert_close(encoder(pixels), expected)


def test_only_the_adapters_of_trainable_blocks_get_gradients(siglip):
    encoder = Siglip(ARCHITECTURE, siglip[1], train_from="block2")
    encoder.add_lora(2)
    encoder(make_pixel_batch(64)).sum().backward()
    trainable = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    # Rank times (inputs + outputs), for qkv, proj, fc1 and fc2 at width 16.
    assert sum(map(torch.numel, trainable)) == 2 * (64 + 32 + 80 + 80)
    assert all(parameter.grad is not None for parameter in trainable)
    assert encoder.trained_layers == ["block2"]


def test_merged_weights_give_the_output_of_the_adapters(encoder):
    pixels = make_pixel_batch(64)
    merged_encoder = deepcopy(encoder)
    untuned_output = encoder(pixels)
    encoder.add_lora(2)
    randomize_adapters(encoder)
    merged_encoder.load_state_dict(merge_adapters(get_unwrapped_state(encoder), {}))
    assert not torch.allclose(encoder(pixels), untuned_output, atol=0.01)
    torch.testing.assert_close(merged_encoder(pixels), encoder(pixels), atol=1e-4, rtol=1e-4)


def test_saved_model_holds_only_the_adapters_of_published_weights(siglip, tmp_path, monkeypatch):
    # The local weights file stands in for one on the hub.
    monkeypatch.setattr(Weights, "path", Path(siglip[1]))
    spec = specs.make_spec(Siglip, name=ARCHITECTURE, weights="owner/siglip", train_from="all")
    encoder = specs.instantiate(spec)
    encoder.add_lora(2)
    randomize_adapters(encoder)
    model = torch.nn.ModuleDict({"encoder": encoder})
    save_model(tmp_path / "model", model, spec, {}, {})

    saved_keys = load_file(tmp_path / "model/weights.safetensors")
    assert len(saved_keys) == 2 * 4 * 2  # blocks, linear layers and factors
    loaded_model = torch.nn.ModuleDict({"encoder": specs.instantiate(spec)})
    SavedModel(tmp_path / "model").load_weights(loaded_model)
    pixels = make_pixel_batch(64)
    torch.testing.assert_close(loaded_model.encoder(pixels), encoder(pixels), atol=1e-4, rtol=1e-4)


def test_convolutional_encoder_is_rejected():
    with pytest.raises(UserError, match="lora_rank=4 needs trainable transformer blocks"):
        Tiny(train_from="all").add_lora(4)


def test_learning_rate_decays_from_the_top_layer_down(encoder):
    head = torch.nn.Linear(16, 2)
    groups = make_parameter_groups(torch.nn.Sequential(encoder, head), 1, 7, layer_decay=0.5)
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    layers = [*encoder.layers, head]  # embed, block1, block2, pool and the head
    actual = [{rates[parameter] for parameter in layer.parameters()} for layer in layers]
    assert actual == [{0.125}, {0.25}, {0.5}, {1}, {7}]
