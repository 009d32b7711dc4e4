"""The fusion of global features and region features."""

import pytest
import torch

from cois_lightning.models.fusion import Attention, Concatenation


@pytest.fixture
def fusion_inputs():
    """The global features, region features and mask of an image with one of two regions."""
    global_features = torch.tensor([[3.0, 4]])
    region_features = torch.tensor([[[50.0], [0]]])
    present = torch.tensor([[True, False]])
    return global_features, region_features, present


def test_concatenation_without_normalization_keeps_values(fusion_inputs):
    fused = Concatenation(2, 1, 2, normalize=False)(*fusion_inputs)
    assert fused.tolist() == [[3, 4, 50, 0]]


def test_concatenation_rescales_global_and_region_features(fusion_inputs):
    fused = Concatenation(2, 1, 2, scale=10, region_weight=1)(*fusion_inputs)
    assert fused[0].tolist() == pytest.approx([6, 8, 10 / 2**0.5, 0])


def test_attention_ignores_region_order_and_absent_regions():
    torch.manual_seed(0)
    fusion = Attention(6, 4, 3)
    for parameter in fusion.parameters():
        parameter.data.normal_(0, 0.1)
    global_features = torch.randn(2, 6)
    region_features = torch.randn(2, 3, 4)
    present = torch.tensor([[True, True, False], [False, False, False]])

    fused = fusion(global_features, region_features, present)
    reordered = fusion(global_features, region_features.flip(1), present.flip(1))
    without_absent_region = fusion(global_features, region_features[:, :2], present[:, :2])
    torch.testing.assert_close(reordered, fused)
    torch.testing.assert_close(without_absent_region, fused)
    assert fused[0, 6:].any()
    assert not fused[1, 6:].any()
