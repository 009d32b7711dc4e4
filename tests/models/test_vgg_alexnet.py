"""VGG-16 and AlexNet against torchvision, and the loading of their weights."""

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from cois_lightning.cache.feature_graph import compute_cache_key
from cois_lightning.errors import UserError
from cois_lightning.models.detectors.faster_rcnn import FasterRCNN
from cois_lightning.models.encoders.vgg_alexnet import AlexNet, Vgg16
from cois_lightning.models.weights import Weights
from tests.helpers.model_inputs import make_pixel_batch, normalize_imagenet


@pytest.fixture(scope="module")
def torchvision_vgg():
    """torchvision's VGG-16 with random weights."""
    with pytest.MonkeyPatch.context() as patch:
        # torchvision overwrites this default initialization.
        patch.setattr(nn.Linear, "reset_parameters", lambda _: None)
        return torchvision.models.vgg16().eval()


@pytest.fixture(scope="module")
def vgg_weights_path(torchvision_vgg, tmp_path_factory):
    """A file with the weights of `torchvision_vgg` in timm's layout."""
    classifier = torchvision_vgg.classifier
    state = torchvision_vgg.features.state_dict(prefix="features.")
    for index, name, kernel_shape in ((0, "fc1", (512, 7, 7)), (3, "fc2", (4096, 1, 1))):
        state[f"pre_logits.{name}.weight"] = classifier[index].weight.view(-1, *kernel_shape)
        state[f"pre_logits.{name}.bias"] = classifier[index].bias
    state |= classifier[6].state_dict(prefix="head.fc.")
    path = tmp_path_factory.mktemp("vgg") / "vgg.safetensors"
    save_file(state, path)
    return str(path)


@torch.no_grad()
def test_vgg16_matches_torchvision_fc7(torchvision_vgg, vgg_weights_path):
    pixels = make_pixel_batch(224)
    up_to_fc7 = nn.Sequential(
        torchvision_vgg.features,
        torchvision_vgg.avgpool,
        nn.Flatten(),
        torchvision_vgg.classifier[:5],
    )
    expected = up_to_fc7(normalize_imagenet(pixels))
    torch.testing.assert_close(Vgg16(vgg_weights_path).eval()(pixels), expected)


@torch.no_grad()
def test_vgg16_trunk_has_stride_16(vgg_weights_path):
    trunk = FasterRCNN(Vgg16(vgg_weights_path), ["a"], hidden=8).trunk
    assert trunk(make_pixel_batch(224)).shape == (1, 512, 14, 14)


def test_frozen_trunk_and_encoder_share_cache_key(vgg_weights_path):
    trunk = FasterRCNN(Vgg16(vgg_weights_path), ["a"], hidden=8).trunk
    encoder = Vgg16(vgg_weights_path)
    assert compute_cache_key(encoder.source().inputs[0]) == compute_cache_key(trunk.source())


def test_frozen_layers_have_no_gradients_or_dropout(vgg_weights_path):
    encoder = Vgg16(vgg_weights_path, train_from="fc8", output="fc8").train()
    trainable_names = [
        name for name, parameter in encoder.named_parameters() if parameter.requires_grad
    ]
    assert trainable_names == ["layers.fc8.1.weight", "layers.fc8.1.bias"]
    dropout_layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Dropout)]
    assert [layer.training for layer in dropout_layers] == [False, True]


def test_box_head_is_initialized_from_fc6(torchvision_vgg, vgg_weights_path):
    trunk = Vgg16(vgg_weights_path, train_from="conv3", size=64)
    detector = FasterRCNN(trunk, ["a"], sampled_boxes=4)
    fc6_weight = next(detector.heads.classifier.box_head.parameters())
    assert fc6_weight.requires_grad
    assert torch.equal(fc6_weight, torchvision_vgg.classifier[0].weight)


@torch.no_grad()
def test_alexnet_matches_torchvision_after_one_download(server):
    served_directory, url = server
    reference = torchvision.models.alexnet().eval()
    torch.save(reference.state_dict(), served_directory / "alexnet.pth")
    AlexNet(f"{url}/alexnet.pth")
    (served_directory / "alexnet.pth").unlink()

    pixels = make_pixel_batch(224)
    actual = AlexNet(f"{url}/alexnet.pth", output="fc8").eval()(pixels)
    torch.testing.assert_close(actual, reference(normalize_imagenet(pixels)).softmax(dim=1))


@pytest.mark.parametrize(
    "source",
    ["no/such-model", "{directory}/missing.pth", "{url}/missing.pth", "{url}/corrupt-0123abcd.pth"],
)
def test_unavailable_weights_are_rejected(tmp_path, server, source):
    served_directory, url = server
    (served_directory / "corrupt-0123abcd.pth").write_text("does not match the name's checksum")
    with pytest.raises(UserError, match="Can't get the weights"):
        Vgg16(source.format(directory=tmp_path, url=url))


def test_corrupt_weights_file_is_rejected(tmp_path):
    (tmp_path / "corrupt.pth").write_text("<html>")
    with pytest.raises(UserError, match="damaged"):
        Weights(f"{tmp_path}/corrupt.pth").load_tensors()


def test_weights_of_another_architecture_are_rejected(vgg_weights_path):
    with pytest.raises(UserError, match="doesn't hold weights for AlexNet"):
        AlexNet(vgg_weights_path)
