"""The boxes of the pretrained and weakly supervised detectors, and their selection."""

import pytest
import torch
import torchvision
from torch import nn

from cois_lightning.data.image_io import render_view
from cois_lightning.features import Pixels
from cois_lightning.models.detectors.coco import COCO_NAMES, CocoFasterRCNN, Detr, _fuse_batch_norms
from cois_lightning.models.detectors.faster_rcnn import FasterRCNN
from cois_lightning.models.detectors.pretrained import ClassRemap
from cois_lightning.models.detectors.weakly_supervised import _WindowScorer
from cois_lightning.models.encoders.tiny import Tiny
from cois_lightning.models.regions import SoftNMS
from cois_lightning.structures import Regions
from tests.helpers.images import make_photo
from tests.helpers.model_inputs import make_pixel_batch, normalize_imagenet


@pytest.fixture
def letterboxed_batch():
    """A 2:1 image in the top half of a square, `(1, 4, 64, 64)`; channel 3 is the padding mask."""
    return render_view(make_photo(0, 128, 64), Pixels(64, letterbox=True))[None]


@pytest.mark.slow
@torch.no_grad()
def test_coco_faster_rcnn_matches_torchvision(letterboxed_batch, tmp_path):
    torch.manual_seed(0)
    reference = torchvision.models.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, min_size=64, max_size=64
    ).eval()
    for name, module in reference.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-30  # as torchvision sets it for its COCO weights
            module.running_var.uniform_(1, 2)
            module.weight.fill_(0.2 if "bn3" in name else 1)
    reference.roi_heads.box_predictor.cls_score.bias[3] = 5
    torch.save(reference.state_dict(), tmp_path / "coco.pth")
    (expected,) = reference([letterboxed_batch[0, :3, :32] / 255])

    detector = CocoFasterRCNN(f"{tmp_path}/coco.pth", 64)
    actual = Regions.unpack(detector(letterboxed_batch)[0])
    assert actual.labels[0] == 3
    box_in_pixels = actual.boxes[0] * torch.tensor([64, 32, 64, 32])
    torch.testing.assert_close(box_in_pixels, expected["boxes"][0], atol=0.01, rtol=0)


@torch.no_grad()
def test_detr_matches_transformers_forward(letterboxed_batch):
    torch.manual_seed(0)
    detector = Detr("random", 64)
    pixel_mask = letterboxed_batch[:, 3] > 0
    pixel_values = normalize_imagenet(letterboxed_batch[:, :3]) * pixel_mask[:, None]
    output = detector.own_network.eval()(pixel_values, pixel_mask.long())
    object_probabilities = output.logits.softmax(dim=-1)[0, :, :-1]
    expected = object_probabilities.amax(dim=-1).sort(descending=True).values
    torch.testing.assert_close(Regions.unpack(detector(letterboxed_batch)[0]).scores, expected)


@torch.no_grad()
def test_batch_norm_fusion_preserves_output():
    network = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), torchvision.ops.FrozenBatchNorm2d(4))
    for buffer in network.buffers():
        buffer.uniform_(0.5, 2)
    pixels = torch.randn(1, 3, 5, 5)
    expected = network(pixels)
    torch.testing.assert_close(_fuse_batch_norms(network)(pixels), expected)
    assert isinstance(network[1], nn.Identity)


def test_class_remap_relabels_boxes_and_drops_unmapped_classes():
    scores = {"tie": 0.9, "bus": 0.8, "dog": 0.7}
    detections = [[0, 0, 1, 1, score, COCO_NAMES.index(name)] for name, score in scores.items()]
    remap = ClassRemap({"animal": ["dog"], "vehicle": ["bus"]})
    actual = Regions.unpack(remap(torch.tensor([detections]))[0])
    assert actual.labels.tolist() == [1, 0, 0]
    assert actual.present.tolist() == [True, True, False]


def test_soft_nms_demotes_overlapping_boxes():
    detections = [
        [0, 0, 1, 1, 0.9, 0],
        [0, 0, 1, 0.4, 0.8, 1],  # ranked by 0.8 * (1 - 0.4)
        [0, 0, 0.1, 0.1, 0.6, 2],
        [0, 0, 1, 0.2, 0.01, 3],
    ]
    actual = Regions.unpack(SoftNMS(count=4)(torch.tensor([detections]))[0])
    assert actual.labels.tolist() == [0, 2, 1, 0]
    assert actual.scores.tolist() == pytest.approx([0.9, 0.6, 0.8, 0])


def test_box_coordinates_stay_float32_under_bf16_autocast():
    torch.manual_seed(0)
    detector = FasterRCNN(Tiny(size=32, channels=8), ["a"], hidden=8, grid=2).eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        feature_maps = detector.trunk(make_pixel_batch(32))
        regions = Regions.unpack(detector.heads(feature_maps))
    assert regions.present.any()
    assert not torch.equal(regions.boxes, regions.boxes.bfloat16().float())


def test_weakly_supervised_boxes_enclose_class_activations():
    scorer = _WindowScorer(2)
    scorer.weight = torch.tensor([[1.0, -1], [-1, 1]])
    feature_maps = torch.zeros(1, 2, 16, 16)
    feature_maps[0, 0, :4] = 1
    feature_maps[0, 1, 10:16, 4:8] = 0.5
    boxes = Regions.unpack(scorer(feature_maps)[0]).boxes.tolist()
    assert boxes[0] == [0, 0, 1, 0.25]
    assert [0.25, 0.625, 0.5, 1] in boxes
