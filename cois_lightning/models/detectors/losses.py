"""Faster R-CNN's matching, sampling and losses, batched over tensors of fixed shape.

The results equal torchvision's, whose per-image loops synchronize the GPU at every step. All boxes
are `x1, y1, x2, y2` in pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, smooth_l1_loss
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou

from cois_lightning.structures import Regions

_ANCHORS_PER_IMAGE = 256
# Anchors with an IoU between these two thresholds are ignored.
_POSITIVE_ANCHOR_IOU = 0.7
_NEGATIVE_ANCHOR_IOU = 0.3
_POSITIVE_PROPOSAL_IOU = 0.5
_SMOOTH_L1_BETA = 1 / 9
# Sampling takes the boxes of highest priority. A negative box has a random priority in [0, 1).
_POSITIVE_PRIORITY = 2
_IGNORED_PRIORITY = -1


class SampledBoxes(NamedTuple):
    """A fixed number of training boxes for each image.

    Attributes:
        indices: Each box's index among the candidates, `(batch, count)`.
        is_valid: False for the boxes that are only padding, `(batch, count)`.
        boxes: The sampled boxes, `(batch, count, 4)`.
        labels: 1 plus the class index, or 0 for the background, `(batch, count)`.
        target_boxes: The ground-truth box that each box is matched to, `(batch, count, 4)`.
    """

    indices: Tensor
    is_valid: Tensor
    boxes: Tensor
    labels: Tensor
    target_boxes: Tensor


def sample_anchors(anchors: Tensor, ground_truth: Regions) -> SampledBoxes:
    """Sample the anchors on which the region proposal network is trained.

    An anchor is positive if its IoU with a ground-truth box is at least 0.7, or is that box's
    highest. Any other anchor is negative if all its IoUs are below 0.3.

    Args:
        anchors: `(batch, anchors, 4)`.
        ground_truth: The annotated boxes.

    Returns:
        Up to 256 anchors per image, of which at most half are positive.
    """
    ious = _compute_ious(anchors, ground_truth)
    best_ious, matches = ious.max(dim=1)
    is_best_anchor = (ious == ious.amax(dim=2, keepdim=True)) & (ious > 0)
    is_positive = (best_ious >= _POSITIVE_ANCHOR_IOU) | is_best_anchor.any(dim=1)
    is_negative = best_ious < _NEGATIVE_ANCHOR_IOU
    return _sample_balanced(
        anchors, ground_truth, matches, is_positive, is_negative, _ANCHORS_PER_IMAGE
    )


def sample_proposals(
    proposals: Tensor, is_valid: Tensor, ground_truth: Regions, count: int
) -> SampledBoxes:
    """Sample the boxes on which the box head is trained, from proposals and ground-truth boxes.

    Args:
        proposals: `(batch, proposals, 4)`.
        is_valid: Boolean mask of the proposals that can be sampled, `(batch, proposals)`.
        ground_truth: The annotated boxes.
        count: Number of boxes per image.

    Returns:
        Up to `count` boxes per image, of which at most half are positive (IoU of at least 0.5).
    """
    boxes = torch.cat([proposals, ground_truth.boxes], dim=1)
    is_candidate = torch.cat([is_valid, ground_truth.present], dim=1)
    best_ious, matches = _compute_ious(boxes, ground_truth).max(dim=1)
    is_positive = is_candidate & (best_ious >= _POSITIVE_PROPOSAL_IOU)
    return _sample_balanced(boxes, ground_truth, matches, is_positive, is_candidate, count)


def compute_rpn_losses(
    logits: Tensor, offsets: Tensor, sample: SampledBoxes, coder: BoxCoder
) -> dict[str, Tensor]:
    """Compute the two terms of the region proposal network's loss (COIS, eq. 2).

    Args:
        logits: Objectness logits, `(batch, anchors)`.
        offsets: Predicted box offsets, `(batch, anchors, 4)`.
        sample: The result of `sample_anchors`.
        coder: Encodes target boxes as offsets.

    Returns:
        The scalars `loss_objectness` (eq. 3) and `loss_rpn_box_reg` (eq. 4 and 5).
    """
    sampled_logits = logits.gather(1, sample.indices)
    targets = (sample.labels > 0).float()
    objectness_losses = binary_cross_entropy_with_logits(sampled_logits, targets, reduction="none")
    sampled_offsets = offsets.take_along_dim(sample.indices[..., None], dim=1)
    return {
        "loss_objectness": _average_valid(objectness_losses, sample),
        "loss_rpn_box_reg": _compute_regression_loss(sampled_offsets, sample, coder),
    }


def compute_box_head_losses(
    logits: Tensor, offsets: Tensor, sample: SampledBoxes, coder: BoxCoder
) -> dict[str, Tensor]:
    """Compute the box head's classification and regression losses.

    Args:
        logits: Class logits, `(batch * count, classes + 1)`.
        offsets: Predicted box offsets for each class, `(batch * count, 4 * (classes + 1))`.
        sample: The result of `sample_proposals`.
        coder: Encodes target boxes as offsets.

    Returns:
        The scalars `loss_classifier` and `loss_box_reg`.
    """
    labels = sample.labels.flatten()
    label_offsets = offsets.unflatten(1, (-1, 4)).take_along_dim(labels[:, None, None], dim=1)
    return {
        "loss_classifier": _average_valid(cross_entropy(logits, labels, reduction="none"), sample),
        "loss_box_reg": _compute_regression_loss(label_offsets, sample, coder),
    }


def _compute_ious(boxes: Tensor, ground_truth: Regions) -> Tensor:
    """Return IoUs of shape `(batch, ground_truth_boxes, boxes)`, 0 for absent ground truth."""
    return box_iou(ground_truth.boxes, boxes).where(ground_truth.present[..., None], 0)


def _sample_balanced(
    boxes: Tensor,
    ground_truth: Regions,
    matches: Tensor,
    is_positive: Tensor,
    is_negative: Tensor,
    count: int,
) -> SampledBoxes:
    """Sample up to `count // 2` positive boxes per image, and fill the rest with negative ones.

    `matches` has the index of each box's ground-truth box. A box in both masks is positive.
    """
    candidate_count = is_positive.shape[1]
    random_keys = torch.rand(is_positive.shape, device=boxes.device)
    is_negative = is_negative & ~is_positive

    positive_keys = random_keys + is_positive.float()
    top_indices = positive_keys.topk(min(count // 2, candidate_count)).indices
    is_positive = is_positive & torch.zeros_like(is_positive).scatter(1, top_indices, True)

    priorities = random_keys.where(is_negative | is_positive, _IGNORED_PRIORITY)
    priorities = priorities.where(~is_positive, priorities + _POSITIVE_PRIORITY)
    top_priorities, indices = priorities.topk(min(count, candidate_count))
    is_valid = top_priorities >= 0
    is_object = top_priorities >= _POSITIVE_PRIORITY

    sampled_boxes = boxes.take_along_dim(indices[..., None], dim=1)
    sampled_matches = matches.gather(1, indices)
    labels = (ground_truth.labels.gather(1, sampled_matches) + 1).where(is_object, 0)
    target_boxes = ground_truth.boxes.take_along_dim(sampled_matches[..., None], dim=1)
    return SampledBoxes(indices, is_valid, sampled_boxes, labels, target_boxes)


def _compute_regression_loss(offsets: Tensor, sample: SampledBoxes, coder: BoxCoder) -> Tensor:
    """Return the smooth L1 loss of the positive boxes' offsets, averaged over all valid boxes."""
    is_object = sample.labels.view(-1, 1) > 0
    targets = coder.encode_single(sample.target_boxes.flatten(0, 1), sample.boxes.flatten(0, 1))
    # The other rows can be empty boxes, whose target offsets are not finite.
    errors = (offsets.reshape(-1, 4) - targets).where(is_object, 0)
    zeros = torch.zeros_like(errors)
    losses = smooth_l1_loss(errors, zeros, beta=_SMOOTH_L1_BETA, reduction="none")
    return _average_valid(losses.sum(dim=1), sample)


def _average_valid(losses: Tensor, sample: SampledBoxes) -> Tensor:
    """Average one loss per sampled box over the valid boxes. The result is 0 if there are none."""
    total = (losses.view_as(sample.is_valid) * sample.is_valid).sum()
    return total / sample.is_valid.sum().clamp(min=1)
