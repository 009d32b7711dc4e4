"""The SigLIP encoders against transformers and timm, on small random weights."""

from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

from cois_lightning.models.encoders.siglip import Siglip
from cois_lightning.models.encoders.siglip_text import SiglipTextEncoder
from cois_lightning.models.encoders.timm_backbone import _split_transformer
from cois_lightning.models.layers import vit
from cois_lightning.models.weights import Weights
from tests.helpers.model_inputs import make_pixel_batch

ARCHITECTURE = "vit_base_patch16_siglip_224.v2_webli"


@pytest.fixture(params=["plain", "onednn"])
def linear_kernel(request, monkeypatch):
    """Run a test without and with oneDNN's fused linear kernel."""
    if request.param == "plain":
        monkeypatch.setattr(vit, "_get_onednn_linear", lambda dtype: None)


@torch.no_grad()
def test_image_encoder_matches_transformers(siglip, linear_kernel):
    reference, weights_path = siglip
    pixels = make_pixel_batch(64)
    expected = reference.vision_model(pixels / 127.5 - 1).pooler_output
    actual = Siglip(ARCHITECTURE, weights_path, size=64).eval()(pixels)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)

    with torch.enable_grad():  # selects PyTorch's unfused layers
        actual = Siglip(ARCHITECTURE, weights_path, size=64)(pixels)
    torch.testing.assert_close(actual, expected)

    with torch.autocast("cpu"):
        actual = Siglip(ARCHITECTURE, weights_path, size=64)(pixels)
    assert (actual - expected).abs().max() < 0.05


@torch.no_grad()
def test_text_encoder_matches_transformers(siglip, linear_kernel):
    reference, weights_path = siglip
    token_ids = torch.tensor([[5, 7] + [0] * 62])
    expected = reference.text_model(token_ids).pooler_output
    actual = SiglipTextEncoder(Weights(weights_path)).embed(["Happy sun"])
    torch.testing.assert_close(actual, expected / expected.norm())


@torch.no_grad()
def test_state_names_and_resampled_position_embeddings_match_timm(siglip):
    published_network, weights_path = siglip
    encoder = Siglip(ARCHITECTURE, weights_path, size=96)
    shape = {"embed_dim": 16, "depth": 2, "num_heads": 2, "act_layer": "gelu_tanh"}
    reference = timm.create_model(ARCHITECTURE, num_classes=0, img_size=96, **shape)
    reference_layers = nn.ModuleDict(_split_transformer(reference, nn.Identity()))
    reference_layers.load_state_dict(encoder.layers.state_dict())
    positions = published_network.vision_model.embeddings.position_embedding.weight[None]
    reference.pos_embed.copy_(timm.layers.resample_abs_pos_embed(positions, (6, 6), None, 0))

    pixels = make_pixel_batch(96)
    torch.testing.assert_close(encoder(pixels), reference(pixels / 127.5 - 1))


@torch.no_grad()
def test_fused_linear_falls_back_without_onednn_operator(monkeypatch):
    layer = vit.FusedLinear(8, 4, activated=True)
    inputs = torch.randn(3, 8)
    expected = nn.functional.gelu(inputs @ layer.weight.T + layer.bias, approximate="tanh")
    torch.testing.assert_close(layer(inputs), expected)

    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    vit._get_onednn_linear.cache_clear()
    try:
        torch.testing.assert_close(layer(inputs), expected)
    finally:
        vit._get_onednn_linear.cache_clear()
