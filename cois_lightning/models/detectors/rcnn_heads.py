"""Faster R-CNN's region proposal network (RPN) and box head, on a single feature map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import faster_rcnn, image_list, roi_heads, rpn
from torchvision.ops import batched_nms, box_iou, nms

from cois_lightning.models.detectors.losses import (
    compute_box_head_losses,
    compute_rpn_losses,
    sample_anchors,
    sample_proposals,
)
from cois_lightning.models.detectors.roi_align import RoIAlign
from cois_lightning.structures import Regions

_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_MAX_DETECTIONS = 20
_MIN_PROPOSAL_SIDE = 1e-3  # in pixels
_PROPOSAL_NMS_IOU = 0.7
_DETECTION_NMS_IOU = 0.45
_BOX_VOTING_IOU = 0.55  # above which a suppressed box contributes to a detection's coordinates


class DetectionHeads(nn.Module):
    """The layers that detect objects in the feature maps of square images.

    `proposer` and `classifier` hold the layers and the settings. Their `forward` methods are not
    called, except by the tests as the reference for the batched implementation here.

    Attributes:
        neck: Combines the trunk's feature maps into one.
        proposer: torchvision's RPN, whose first layer is the convolution of COIS, eq. 1.
        classifier: torchvision's `RoIHeads`: the pooling, the box head and the box predictor.
    """

    def __init__(
        self,
        neck: nn.Module,
        channels: int,
        pool: RoIAlign,
        box_head: nn.Module,
        width: int,
        size: int,
        classes: int,
        anchors: Sequence[float],
        sampled_boxes: int,
    ) -> None:
        """Build the RPN and the box predictor.

        Args:
            neck: Maps the trunk's feature maps to one, `(batch, channels, height, width)`.
            channels: Number of channels of the neck's output.
            pool: Pools each box from the neck's output.
            box_head: Maps pooled boxes to `(boxes, width)`.
            width: Size of the box head's output.
            size: Side of the input image, in pixels.
            classes: Number of object classes, without the background.
            anchors: The anchors' sides, as fractions of `size`, so that weights transfer to
                another image size.
            sampled_boxes: Number of proposals per image on which the box head is trained.
        """
        super().__init__()
        self.neck = neck
        self.size = size
        self.anchors = tuple(anchors)
        self.sampled_boxes = sampled_boxes
        anchor_sizes = tuple(fraction * size for fraction in anchors)
        self.proposer = rpn.RegionProposalNetwork(
            rpn.AnchorGenerator((anchor_sizes,), (_ASPECT_RATIOS,)),
            _Float32Outputs(rpn.RPNHead(channels, len(anchors) * len(_ASPECT_RATIOS))),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 8 * sampled_boxes, "testing": 500},
            post_nms_top_n={"training": 2 * sampled_boxes, "testing": 64},
            nms_thresh=_PROPOSAL_NMS_IOU,
        )
        self.classifier = roi_heads.RoIHeads(
            pool,
            box_head,
            _Float32Outputs(faster_rcnn.FastRCNNPredictor(width, classes + 1)),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=sampled_boxes,
            positive_fraction=0.5,
            bbox_reg_weights=None,
            score_thresh=0,
            nms_thresh=_DETECTION_NMS_IOU,
            detections_per_img=_MAX_DETECTIONS,
        )

    def forward(self, *feature_maps: Tensor) -> Tensor:
        """Detect objects.

        Args:
            *feature_maps: The inputs of the neck, each `(batch, channels, height, width)`.

        Returns:
            Packed regions, `(batch, 20, 6)`, by descending score. A score is the probability that
            the box contains an object of any class.
        """
        feature_map = self.neck(*feature_maps)
        _, _, proposals, is_valid = self._propose(feature_map, self._generate_anchors(feature_map))
        proposal_count = min(self.proposer.post_nms_top_n(), is_valid.shape[1])
        is_valid, indices = is_valid.byte().topk(proposal_count)
        proposals = proposals.take_along_dim(indices[..., None], dim=1)
        first_pass = self._refine_boxes(feature_map, proposals)
        # Refining each box a second time localizes small objects better.
        second_pass = self._refine_boxes(feature_map, first_pass[..., :4] * self.size)
        candidates = torch.cat([first_pass, second_pass], dim=1) * is_valid.repeat(1, 2)[..., None]
        return torch.stack([_vote_boxes(image_candidates) for image_candidates in candidates])

    def compute_losses(
        self, feature_maps: Sequence[Tensor], ground_truth: Regions
    ) -> dict[str, Tensor]:
        """Compute the training losses of the RPN (COIS, eq. 2 to 5) and of the box head.

        Args:
            feature_maps: The inputs of the neck, each `(batch, channels, height, width)`.
            ground_truth: The annotated boxes, as fractions of the image.

        Returns:
            The scalars `loss_objectness`, `loss_rpn_box_reg`, `loss_classifier` and `loss_box_reg`.
        """
        feature_map = self.neck(*feature_maps)
        ground_truth = ground_truth._replace(boxes=ground_truth.boxes * self.size)
        anchors = self._generate_anchors(feature_map)
        objectness, anchor_offsets, proposals, is_valid = self._propose(feature_map, anchors)
        anchor_sample = sample_anchors(anchors, ground_truth)
        proposal_sample = sample_proposals(proposals, is_valid, ground_truth, self.sampled_boxes)
        rpn_losses = compute_rpn_losses(
            objectness, anchor_offsets, anchor_sample, self.proposer.box_coder
        )
        class_logits, box_offsets = self._run_box_head(feature_map, proposal_sample.boxes)
        box_head_losses = compute_box_head_losses(
            class_logits, box_offsets, proposal_sample, self.classifier.box_coder
        )
        return rpn_losses | box_head_losses

    def _generate_anchors(self, feature_map: Tensor) -> Tensor:
        """Return the anchors of a feature map in pixels, `(batch, anchors, 4)`."""
        image_size = (self.size, self.size)
        placeholder_images = image_list.ImageList(torch.empty(0, *image_size), [image_size])
        # Anchors take the feature map's dtype, and bf16 would shift them by entire pixels.
        float_map = feature_map[:1, :1].float()
        (anchors,) = self.proposer.anchor_generator(placeholder_images, [float_map])
        return anchors.expand(len(feature_map), -1, -1)

    def _propose(
        self, feature_map: Tensor, anchors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run the RPN.

        Returns:
            The objectness logits, `(batch, anchors)`; the offsets, `(batch, anchors, 4)`; the
            highest-scoring proposals in pixels, `(batch, proposals, 4)`; and a boolean mask of
            those that pass NMS, `(batch, proposals)`.
        """
        proposer = self.proposer
        logits, offsets = rpn.concat_box_prediction_layers(*proposer.head([feature_map]))
        boxes = proposer.box_coder.decode_single(offsets.detach(), anchors.flatten(0, 1))
        boxes = boxes.view(anchors.shape).clamp(0, self.size)
        logits = logits.view(len(feature_map), -1)
        proposals, is_valid = _filter_proposals(
            boxes, logits.detach(), proposer.pre_nms_top_n(), proposer.post_nms_top_n()
        )
        return logits, offsets.view(anchors.shape), proposals, is_valid

    def _run_box_head(self, feature_map: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Pool `(batch, count, 4)` boxes in pixels from `feature_map`, and run the box head.

        Returns:
            The class logits, `(batch * count, classes + 1)`, with the background first, and each
            class's box offsets, `(batch * count, 4 * (classes + 1))`.
        """
        pooled = self.classifier.box_roi_pool(feature_map, boxes / self.size)
        return self.classifier.box_predictor(self.classifier.box_head(pooled))

    def _refine_boxes(self, feature_map: Tensor, proposals: Tensor) -> Tensor:
        """Classify `(batch, count, 4)` proposals in pixels, and apply the predicted box offsets.

        Returns:
            `(batch, count, 6)` rows as in `Regions.pack`, with boxes as fractions of the image. A
            score is the probability of any class other than the background.
        """
        logits, offsets = self._run_box_head(feature_map, proposals)
        scores = 1 - logits.softmax(dim=1)[:, 0]  # class 0 is the background
        labels = logits[:, 1:].argmax(dim=1)
        offsets = offsets.unflatten(1, (-1, 4)).take_along_dim(labels[:, None, None] + 1, dim=1)
        boxes = self.classifier.box_coder.decode_single(offsets[:, 0], proposals.flatten(0, 1))
        packed_regions = Regions((boxes / self.size).clamp(0, 1), scores, labels).pack()
        return packed_regions.unflatten(0, proposals.shape[:2])


class Neck(nn.Module):
    """Adapt frozen feature maps for detection, at the stride of the deepest one.

    conv5 identifies objects but localizes them poorly, so a finer map is added if there is one.

    Attributes:
        inputs: For each feature map, a convolution to the common width and resolution.
        dropout: Channel dropout on each normalized feature map.
        output: Normalization and ReLU of the convolutions' sum.
    """

    def __init__(self, channels: int, detail_channels: int, width: int) -> None:
        """Build the layers.

        Args:
            channels: Number of channels of the deepest feature map.
            detail_channels: Number of channels of a map with twice its resolution, or 0 for none.
            width: Number of output channels.
        """
        super().__init__()
        self.inputs = nn.ModuleList([nn.Conv2d(channels, width, kernel_size=1)])
        if detail_channels:
            self.inputs.append(nn.Conv2d(detail_channels, width, kernel_size=2, stride=2))
        self.dropout = nn.Dropout2d(0.2)
        self.output = nn.Sequential(nn.GroupNorm(min(8, width), width), nn.ReLU())

    def forward(self, *feature_maps: Tensor) -> Tensor:
        """Combine the feature maps.

        Args:
            *feature_maps: The deepest map, `(batch, channels, rows, columns)`, and optionally the
                finer one, `(batch, detail_channels, 2 * rows, 2 * columns)`.

        Returns:
            One feature map, `(batch, width, rows, columns)`.
        """
        projections = (
            conv(self.dropout(_normalize_sqrt(feature_map)))
            for conv, feature_map in zip(self.inputs, feature_maps, strict=True)
        )
        return self.output(sum(projections))


def _normalize_sqrt(feature_map: Tensor) -> Tensor:
    """Apply power normalization (a signed square root) to a feature map, and rescale each image.

    A frozen trunk's activations are heavy-tailed, and their scale differs between layers and
    images. The square root compresses the large values, and the rescaling lets the neck add maps of
    different layers. Each value `x` becomes

        x / sqrt((|x| + 0.01) * (m + 0.001)),

    where `m` is the mean of `|x|` over all channels and positions of that image. Without the two
    constants this is `sign(x) * sqrt(|x| / m)`, whose mean square is 1. The 0.01 keeps the gradient
    finite at `x = 0`, and the 0.001 prevents a division by zero for a map of zeros. No statistic is
    shared across the batch, so training and inference compute the same function.

    Args:
        feature_map: `(batch, channels, rows, columns)`.

    Returns:
        A tensor of the same shape, in channels-last memory format for the next convolution.
    """
    feature_map = feature_map.contiguous(memory_format=torch.channels_last)
    magnitudes = feature_map.abs()
    smoothed_magnitudes = magnitudes + 0.01
    mean_magnitude = magnitudes.mean(dim=(1, 2, 3), keepdim=True) + 1e-3
    return feature_map * (smoothed_magnitudes * mean_magnitude).rsqrt()


def _filter_proposals(
    boxes: Tensor, scores: Tensor, pre_nms_count: int, post_nms_count: int
) -> tuple[Tensor, Tensor]:
    """Select each image's highest-scoring boxes, and apply non-maximum suppression (NMS).

    Returns:
        The top `pre_nms_count` boxes by descending score, `(batch, proposals, 4)`, and a `(batch,
        proposals)` mask of the first `post_nms_count` that pass NMS and have an area.
    """
    scores, indices = scores.topk(min(pre_nms_count, scores.shape[1]))
    boxes = boxes.take_along_dim(indices[..., None], dim=1)
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(scores)
    retained_indices = batched_nms(
        boxes.flatten(0, 1), scores.flatten(), image_indices.flatten(), _PROPOSAL_NMS_IOU
    )
    is_retained = torch.zeros_like(scores, dtype=torch.bool).flatten()
    is_retained = is_retained.index_fill(0, retained_indices, True).view_as(scores)
    has_area = (boxes[..., 2:] - boxes[..., :2] >= _MIN_PROPOSAL_SIDE).all(dim=-1)
    is_valid = is_retained & has_area
    return boxes, is_valid & (is_valid.cumsum(dim=1) <= post_nms_count)


def _vote_boxes(candidates: Tensor) -> Tensor:
    """Apply class-agnostic NMS and box voting to one image's `(boxes, 6)` packed regions.

    Each retained box becomes the score-weighted mean of the boxes that overlap it.

    Returns:
        `(20, 6)` rows as in `Regions.pack`, by descending score and padded with zeros.
    """
    has_area = (candidates[:, 2:4] > candidates[:, :2]).all(dim=1)
    boxes, scores, labels = Regions.unpack(candidates[has_area])
    indices = nms(boxes, scores, _DETECTION_NMS_IOU)[:_MAX_DETECTIONS]
    is_voter = box_iou(boxes[indices], boxes) > _BOX_VOTING_IOU
    weights = (is_voter * scores)[..., None]
    voted_boxes = (weights * boxes).sum(dim=1) / weights.sum(dim=1)
    return Regions(voted_boxes, scores[indices], labels[indices]).pack(_MAX_DETECTIONS)


class _Float32Outputs(nn.Module):
    """Cast a mixed-precision head's outputs to float32, for the box arithmetic that follows."""

    def __init__(self, head: nn.Module) -> None:
        """Wrap `head`, which returns a tuple of tensors or of lists of tensors."""
        super().__init__()
        self.head = head

    def forward(self, features: Tensor | list[Tensor]) -> list[Tensor | list[Tensor]]:
        """Return the outputs of `head`, with the same shapes."""
        return [
            [tensor.float() for tensor in output] if isinstance(output, list) else output.float()
            for output in self.head(features)
        ]
