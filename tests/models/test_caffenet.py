"""CaffeNet against its published definition."""

import torch
from safetensors.torch import save_file
from torch.nn.functional import conv2d, linear, max_pool2d

from cois_lightning.models.encoders.caffenet import CaffeNet

WEIGHT_SHAPES = {
    "conv1": (96, 3, 11, 11),
    "conv2": (256, 48, 5, 5),
    "conv3": (384, 256, 3, 3),
    "conv4": (384, 192, 3, 3),
    "conv5": (256, 192, 3, 3),
    "fc6": (8, 9216),
    "fc7": (8, 8),
}
BGR_MEAN = torch.tensor([104.007, 116.669, 122.679]).view(3, 1, 1)


def pool_and_normalize(feature_maps):
    """Apply Caffe's max pooling, and then its local response normalization over five channels."""
    pooled = max_pool2d(feature_maps, 3, 2, ceil_mode=True)
    window_sums = [
        pooled[:, max(channel - 2, 0) : channel + 3].square().sum(dim=1)
        for channel in range(pooled.shape[1])
    ]
    return pooled / (1 + 1e-4 / 5 * torch.stack(window_sums, dim=1)) ** 0.75


def compute_reference_fc7(pixels, state):
    """Evaluate CaffeNet's prototxt with the weights `state` on the center crop of `pixels`."""

    def apply_layer(function, name, inputs, **options):
        return function(inputs, state[f"{name}.weight"], state[f"{name}.bias"], **options).relu()

    hidden = pixels[:, [2, 1, 0], 14:241, 14:241] - BGR_MEAN
    hidden = pool_and_normalize(apply_layer(conv2d, "conv1", hidden, stride=4))
    hidden = pool_and_normalize(apply_layer(conv2d, "conv2", hidden, padding=2, groups=2))
    for name, groups in (("conv3", 1), ("conv4", 2), ("conv5", 2)):
        hidden = apply_layer(conv2d, name, hidden, padding=1, groups=groups)
    hidden = max_pool2d(hidden, 3, 2).flatten(1)
    hidden = apply_layer(linear, "fc6", hidden)
    return apply_layer(linear, "fc7", hidden)


def test_parameter_count_matches_published_model():
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in CaffeNet().parameters())
    imagenet_fc8_count = 4097 * 1000
    assert parameter_count + imagenet_fc8_count == 60_965_224


def test_output_matches_prototxt(tmp_path):
    torch.manual_seed(0)
    state = {f"{name}.weight": 0.03 * torch.randn(shape) for name, shape in WEIGHT_SHAPES.items()}
    state |= {f"{name}.bias": torch.rand(shape[0]) for name, shape in WEIGHT_SHAPES.items()}
    save_file(state, tmp_path / "caffe.safetensors")
    pixels = torch.randint(256, (2, 3, 256, 256), dtype=torch.uint8)
    expected = compute_reference_fc7(pixels, state)
    assert expected.any()

    network = CaffeNet(str(tmp_path / "caffe.safetensors"), hidden=8).eval()
    torch.testing.assert_close(network(pixels), expected, rtol=1e-3, atol=1e-3)


def test_training_mode_crops_randomly():
    torch.manual_seed(0)
    first_layer = CaffeNet(hidden=8).train().layers.conv1
    pixels = torch.randint(256, (2, 3, 256, 256), dtype=torch.uint8)
    assert not torch.equal(first_layer(pixels), first_layer(pixels))
