"""The wrapper of timm's networks against the networks themselves."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from cois_lightning.models.encoders.timm_backbone import TimmBackbone
from tests.helpers.model_inputs import make_pixel_batch


@pytest.mark.parametrize(
    "name",
    [
        "test_vit.r160_in1k",
        "test_resnet.r160_in1k",
        "test_convnext.r160_in1k",
        "test_efficientnet.r160_in1k",
    ],
)
def test_backbone_matches_timm_and_provides_gradients_and_feature_map(tmp_path, name):
    reference = timm.create_model(name).eval()
    weights_path = tmp_path / "weights.safetensors"
    save_file(reference.state_dict(), weights_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    normalize = transform.transforms[-1]
    pixels = make_pixel_batch(160)
    reference_features = reference.forward_features(normalize(pixels / 255))
    expected = reference.forward_head(reference_features, pre_logits=True)

    encoder = TimmBackbone(name, str(weights_path), train_from="all").eval()
    actual = encoder(pixels)
    torch.testing.assert_close(actual, expected)
    assert actual.shape == (1, encoder.width)

    actual.sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())

    encoder.cut_at_map()
    assert encoder(pixels).shape in [(1, encoder.channels, side, side) for side in (5, 10)]
