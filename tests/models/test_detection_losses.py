"""The batched proposals, sampling and losses of Faster R-CNN against torchvision."""

import pytest
import torch
from torch import nn
from torchvision.models.detection.image_list import ImageList

from cois_lightning.models.detectors.faster_rcnn import FasterRCNN
from cois_lightning.models.detectors.losses import sample_proposals
from cois_lightning.models.encoders.tiny import Tiny
from cois_lightning.structures import Regions

IMAGE_SIZE = 32


def make_ground_truth(box_counts=(3, 0, 1, 5)):
    """Return random boxes of three classes, `box_counts[i]` for image `i`, padded to five."""
    corners = 0.5 * torch.rand(len(box_counts), 5, 2)
    boxes = torch.cat([corners, corners + 0.1 + 0.4 * torch.rand_like(corners)], dim=-1)
    present = torch.arange(5) < torch.tensor(box_counts)[:, None]
    labels = torch.randint(3, present.shape)
    return Regions.unpack(Regions(boxes, present.float(), labels).pack())


def build_detection_heads(seed, sampled_boxes):
    """Return small detection heads without dropout."""
    torch.manual_seed(seed)
    trunk = Tiny(size=IMAGE_SIZE, channels=16)
    heads = FasterRCNN(trunk, "abc", hidden=8, grid=2, sampled_boxes=sampled_boxes).heads
    for parameter in heads.proposer.parameters():
        nn.init.normal_(parameter, std=0.15)  # so that proposals differ from their anchors
    for layer in heads.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.p = 0
    return heads


def make_image_list(image_count):
    """Return an `ImageList` with sizes only, which is all that torchvision's RPN reads."""
    return ImageList(torch.empty(IMAGE_SIZE, IMAGE_SIZE), [(IMAGE_SIZE, IMAGE_SIZE)] * image_count)


class PerImagePooling(nn.Module):
    """Adapt a batched RoI pooling to torchvision's lists of boxes in pixels."""

    def __init__(self, pooling):
        super().__init__()
        self.pooling = pooling

    def forward(self, feature_maps, boxes, _image_sizes):
        pooled = [
            self.pooling(feature_map[None], image_boxes[None] / IMAGE_SIZE)
            for feature_map, image_boxes in zip(feature_maps["map"], boxes, strict=True)
        ]
        return torch.cat(pooled)


@pytest.mark.parametrize("seed", range(5))
def test_losses_and_gradients_match_torchvision_when_every_box_is_sampled(seed):
    heads = build_detection_heads(seed, sampled_boxes=300)
    ground_truth = make_ground_truth()
    feature_maps = torch.randn(4, 16, 4, 4, requires_grad=True)  # 240 anchors
    actual = heads.compute_losses([feature_maps], ground_truth)

    targets = [
        {"boxes": IMAGE_SIZE * boxes[scores > 0], "labels": labels[scores > 0] + 1}
        for boxes, scores, labels in zip(*ground_truth, strict=True)
    ]
    images = make_image_list(4)
    features = {"map": heads.neck(feature_maps)}
    proposals, proposal_losses = heads.proposer(images, features, targets)
    heads.classifier.box_roi_pool = PerImagePooling(heads.classifier.box_roi_pool)
    _, box_losses = heads.classifier(features, proposals, images.image_sizes, targets)
    expected = proposal_losses | box_losses
    torch.testing.assert_close(actual, expected)

    actual_gradient = torch.autograd.grad(sum(actual.values()), feature_maps)
    expected_gradient = torch.autograd.grad(sum(expected.values()), feature_maps)
    torch.testing.assert_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize("training", [True, False])
def test_proposals_match_torchvision(training):
    heads = build_detection_heads(0, sampled_boxes=12).train(training)
    feature_maps = torch.randn(3, 8, 8, 8)
    *_, boxes, is_valid = heads._propose(feature_maps, heads._generate_anchors(feature_maps))
    actual = [image_boxes[mask] for image_boxes, mask in zip(boxes, is_valid, strict=True)]
    targets = [{"boxes": torch.zeros(0, 4)}] * 3
    expected, _ = heads.proposer(make_image_list(3), {"map": feature_maps}, targets)
    torch.testing.assert_close(actual, expected)


def test_proposal_sampling_is_uniform_and_at_most_half_foreground():
    torch.manual_seed(0)
    image_count = 4000
    foreground_box = [0.0, 0, 10, 10]
    background_box = [20.0, 20, 30, 30]
    ground_truth = Regions.unpack(torch.tensor([*foreground_box, 1, 2]).expand(image_count, 1, 6))
    proposals = torch.tensor([foreground_box] * 7 + [background_box] * 9)
    proposals = proposals.expand(image_count, -1, -1)
    is_valid = (torch.arange(16) < 15).expand(image_count, -1)

    sample = sample_proposals(proposals, is_valid, ground_truth, 4)
    assert sample.is_valid.all()
    assert (sample.labels == torch.tensor([3, 3, 0, 0])).all()
    # Index 15 is the invalid proposal, and index 16 is the appended ground-truth box.
    frequencies = sample.indices.flatten().bincount() / image_count
    assert frequencies.tolist() == pytest.approx([0.25] * 15 + [0, 0.25], abs=0.03)


def test_images_without_objects_give_finite_gradients():
    heads = build_detection_heads(0, sampled_boxes=16)
    losses = heads.compute_losses([torch.randn(2, 16, 4, 4)], make_ground_truth((0, 0)))
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in heads.parameters())
