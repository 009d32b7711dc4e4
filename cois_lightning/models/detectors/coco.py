"""Pretrained COCO detectors, which pseudo-label boxes for training or propose regions directly."""

from copy import deepcopy
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision.models import detection, resnet50
from torchvision.ops import FrozenBatchNorm2d, box_convert

from cois_lightning.features import Feature, Pixels
from cois_lightning.models.encoders.backbone import Normalize
from cois_lightning.models.weights import PretrainedModule
from cois_lightning.structures import Regions

COCO_NAMES: list[str] = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
"""The class names by COCO category id. Index 0 is the background, and unused ids are `N/A`."""

_MAX_DETECTIONS = 100
_DETR_BATCH_NORM_EPSILON = 1e-5  # a literal in DETR's code, so its layers have no `eps`


class CocoDetector(PretrainedModule):
    """The base class of frozen networks that detect COCO's classes.

    A subclass implements `_build` and `_detect`.

    Attributes:
        weights_digest: The digest of published weights. It represents the network in cache keys,
            so that a run with a warm cache never builds the network.
        own_network: The network, which is a submodule only if its weights are not published.
    """

    cache_key_exclude = ("weights",)  # `weights_digest` or `own_network` identifies the tensors

    def __init__(self, weights: str, size: int) -> None:
        """Locate the weights.

        Args:
            weights: A source, as for `Weights`.
            size: The longer side of the input image, in pixels.
        """
        super().__init__(weights)
        self.size = size
        if self.weights.is_published:
            self.weights_digest = self.weights.digest
        else:
            self.own_network = self._build()

    def detections(self) -> Feature:
        """Return the output of `forward` as a feature, named after the class."""
        return Feature(type(self).__name__.lower(), self, (Pixels(self.size, letterbox=True),))

    def load_published_state(self) -> dict[str, Tensor]:
        """Return no tensors, since a network with published weights is not in `state_dict`."""
        return {}

    def forward(self, letterboxed: Tensor) -> Tensor:
        """Detect objects.

        Args:
            letterboxed: uint8 images, `(batch, 4, size, size)`. The last channel is 0 on padding.

        Returns:
            Packed regions, `(batch, boxes, 6)`, by descending score. Labels index `COCO_NAMES`.
        """
        network = self._network.to(letterboxed.device).eval()
        pixels = letterboxed[:, :3]
        pixel_mask = letterboxed[:, 3] > 0
        return self._detect(network, pixels, pixel_mask)

    @cached_property
    def _network(self) -> nn.Module:
        """The network for inference, with its batch norms fused."""
        network = self._build() if self.weights.is_published else deepcopy(self.own_network)
        return _fuse_batch_norms(network)

    def _build(self) -> nn.Module:
        """Build the frozen network, and load its weights."""
        raise NotImplementedError

    def _detect(self, network: nn.Module, pixels: Tensor, pixel_mask: Tensor) -> Tensor:
        """Return packed regions for uint8 images. `pixel_mask` is false on their padding.

        Returns:
            `(batch, boxes, 6)` rows as in `Regions.pack`, by descending score.
        """
        raise NotImplementedError


class Detr(CocoDetector):
    """DETR with a ResNet-50 (Carion et al., 2020)."""

    def _build(self) -> nn.Module:
        """Build the `transformers` implementation, and load its weights."""
        import timm  # noqa: F401  (it builds the trunk, so its version belongs in the cache key)
        from transformers import DetrConfig, DetrForObjectDetection, TimmBackboneConfig, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        trunk_config = TimmBackboneConfig(backbone="resnet50", out_indices=[1, 2, 3, 4])
        config = DetrConfig(backbone_config=trunk_config, num_labels=len(COCO_NAMES))
        if self.weights.is_random:
            return DetrForObjectDetection(config).requires_grad_(False)
        network, loading_info = DetrForObjectDetection.from_pretrained(
            None, config=config, state_dict=self.weights.load_tensors(), output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise self._make_weights_mismatch_error()
        return network.requires_grad_(False)

    def _detect(self, network: nn.Module, pixels: Tensor, pixel_mask: Tensor) -> Tensor:
        """Return `(batch, queries, 6)` boxes, as in `Regions.pack`, by descending score."""
        normalized = Normalize().to(pixels.device)(pixels) * pixel_mask[:, None]
        transformer = network.get_submodule("model")
        output = transformer(pixel_values=normalized, pixel_mask=pixel_mask.long())
        queries = output.last_hidden_state.float()
        # The last layers produce the box coordinates, so they run in float32.
        with torch.autocast(pixels.device.type, enabled=False):
            logits = network.get_submodule("class_labels_classifier")(queries)
            center_boxes = network.get_submodule("bbox_predictor")(queries).sigmoid()
        object_probabilities = logits.softmax(dim=-1)[..., :-1]  # the last class is "no object"
        scores, labels = object_probabilities.max(dim=-1)
        boxes = box_convert(center_boxes, "cxcywh", "xyxy").clamp(0, 1)
        packed_regions = Regions(boxes, scores, labels).pack()
        order = scores.argsort(descending=True)
        return packed_regions.take_along_dim(order[..., None], dim=1)


class CocoFasterRCNN(CocoDetector):
    """torchvision's Faster R-CNN with a ResNet-50 feature pyramid."""

    def _build(self) -> nn.Module:
        """Build torchvision's network, and load its weights."""
        resnet = resnet50(norm_layer=lambda channels: FrozenBatchNorm2d(channels, eps=0.0))
        trunk = detection.backbone_utils._resnet_fpn_extractor(resnet, trainable_layers=0)
        network = detection.FasterRCNN(
            trunk, len(COCO_NAMES), min_size=self.size, max_size=self.size
        )
        if not self.weights.is_random:
            try:
                network.load_state_dict(self.weights.load_tensors())
            except RuntimeError as error:
                raise self._make_weights_mismatch_error() from error
        return network.requires_grad_(False)

    def _detect(self, network: nn.Module, pixels: Tensor, pixel_mask: Tensor) -> Tensor:
        """Detect in each unpadded image, and return `(batch, 100, 6)` rows of `Regions.pack`."""
        packed_regions = []
        # Under autocast, torchvision rounds its anchors and boxes to bf16.
        with torch.autocast(pixels.device.type, enabled=False):
            for image, mask in zip(pixels, pixel_mask, strict=True):
                height = int(mask[:, 0].sum())
                width = int(mask[0].sum())
                (output,) = network([image[:, :height, :width] / 255])
                boxes = output["boxes"] / output["boxes"].new_tensor([width, height] * 2)
                regions = Regions(boxes, output["scores"], output["labels"])
                packed_regions.append(regions.pack(_MAX_DETECTIONS))
        return torch.stack(packed_regions)


def _fuse_batch_norms(network: nn.Module) -> nn.Module:
    """Fuse each frozen batch norm into the preceding convolution, in place: 2x faster on a CPU."""
    for parent in list(network.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and "FrozenBatchNorm" in type(norm).__name__:
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight,
                    conv.bias,
                    norm.get_buffer("running_mean"),
                    norm.get_buffer("running_var"),
                    getattr(norm, "eps", _DETR_BATCH_NORM_EPSILON),
                    norm.get_buffer("weight"),
                    norm.get_buffer("bias"),
                )
                parent.add_module(norm_name, nn.Identity())
    return network
