"""The layers that replace PyTorch's nondeterministic or non-portable ones."""

import pytest
import torch
from torch import nn

from cois_lightning.models.layers.deterministic import (
    AdaptiveAveragePool,
    GlobalMaxPool,
    LocalResponseNorm,
)


@pytest.mark.parametrize(
    ("layer", "reference", "input_shape"),
    [
        (AdaptiveAveragePool(128), nn.AdaptiveAvgPool2d(128), (1, 224, 224)),
        (AdaptiveAveragePool(7), nn.AdaptiveAvgPool2d(7), (3, 2, 10)),
        (AdaptiveAveragePool(7), nn.Identity(), (3, 7, 7)),
        (GlobalMaxPool(), nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()), (3, 5, 4)),
        (LocalResponseNorm(), nn.LocalResponseNorm(5, 1e-4, 0.75), (9, 5, 4)),
    ],
)
def test_output_and_gradient_match_pytorch(layer, reference, input_shape):
    torch.manual_seed(0)
    feature_maps = (50 * torch.randn(2, *input_shape)).requires_grad_()
    actual = layer(feature_maps)
    expected = reference(feature_maps)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)

    actual_gradient = torch.autograd.grad(actual.sum(), feature_maps)
    expected_gradient = torch.autograd.grad(expected.sum(), feature_maps)
    torch.testing.assert_close(actual_gradient, expected_gradient)
