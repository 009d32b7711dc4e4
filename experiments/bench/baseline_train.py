"""Train in a plain torchvision loop, and print each epoch's seconds.

    python -m experiments.bench.baseline_train MODEL SCENE_DIRECTORY IMAGE_COUNT EPOCH_COUNT

MODEL is `detector`, `vgg` or `cois`. The loop uses mixed precision, batches and loader workers.
"""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, pad
from torch.utils.data import DataLoader, Dataset
from torchvision.models import detection, vgg16
from torchvision.ops import roi_pool
from torchvision.transforms import v2

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
_IMAGENET_NORMALIZATION = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_IMAGE_SIZE = 224
_REGION_COUNT = 5
_FEATURE_MAP_CHANNELS = 512
_FEATURE_MAP_STRIDE = 16
_FC7_WIDTH = 4096
_TRAIN_FRACTION = 0.8
_CORES_PER_WORKER = 1 if HAS_GPU else 4
_MAX_WORKER_COUNT = 8

Sample = tuple[Tensor, int, Tensor]
"""An image, `(3, 224, 224)`, its class index, and its boxes, `(boxes, 4)`."""

LossFunction = Callable[[Tensor, Tensor, list[Tensor]], Tensor]
"""Maps a batch's images, labels and boxes to a scalar loss."""


class SceneDataset(Dataset):
    """Images of the demo dataset with their boxes, and alternating class labels."""

    def __init__(self, directory: Path, scene_indices: range) -> None:
        """Read the box annotations.

        Args:
            directory: The root of a demo dataset.
            scene_indices: The scenes to include.
        """
        self.paths = [directory / f"scene_{index:05d}.jpg" for index in scene_indices]
        self.boxes = defaultdict(list)
        for annotation in json.loads((directory / "boxes.json").read_bytes())["annotations"]:
            x, y, width, height = annotation["bbox"]
            self.boxes[annotation["image_id"]].append([x, y, x + width, y + height])
        self.transform = v2.Compose(
            [
                v2.Resize((_IMAGE_SIZE, _IMAGE_SIZE)),
                v2.RandomCrop(_IMAGE_SIZE, padding=2),
                v2.ToImage(),
            ]
        )

    def __len__(self) -> int:
        """Return the number of images."""
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        """Decode and augment one image, and scale its boxes to match."""
        path = self.paths[index]
        image = Image.open(path).convert("RGB")
        boxes = torch.tensor(self.boxes[path.name]) * _IMAGE_SIZE / torch.tensor(image.size * 2)
        return self.transform(image) / 255, index % 2, boxes


def collate_samples(samples: list[Sample]) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Combine samples into a batch.

    Args:
        samples: Items of a `SceneDataset`.

    Returns:
        The images, `(batch, 3, 224, 224)`, the labels, `(batch,)`, and each image's boxes.
    """
    images, labels, boxes = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels), list(boxes)


def build_faster_rcnn() -> detection.FasterRCNN:
    """Build torchvision's Faster R-CNN as the paper's recipe configures it.

    Returns:
        A detector with the recipe's backbone, anchors, proposal counts and sample counts.
    """
    network = vgg16()
    backbone = network.features[:-1]
    backbone.out_channels = _FEATURE_MAP_CHANNELS
    backbone[:9].requires_grad_(False)  # the first two convolutional blocks
    return detection.FasterRCNN(
        backbone,
        box_head=nn.Sequential(nn.Flatten(), *network.classifier[:5]),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(_FC7_WIDTH, num_classes=5),
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((13, 27, 54, 101, 179),)),
        min_size=_IMAGE_SIZE,
        max_size=_IMAGE_SIZE,
        rpn_pre_nms_top_n_train=1024,
        rpn_post_nms_top_n_train=256,
        rpn_pre_nms_top_n_test=500,
        rpn_post_nms_top_n_test=64,
        box_batch_size_per_image=128,
        box_detections_per_img=_REGION_COUNT,
    )


def build_detector_baseline() -> tuple[nn.Module, LossFunction]:
    """Build the baseline of the detector stage.

    Returns:
        A Faster R-CNN and its loss function.
    """
    model = build_faster_rcnn()

    def compute_loss(images: Tensor, _labels: Tensor, boxes: list[Tensor]) -> Tensor:
        """Sum the detector's losses, with every box in class 1."""
        targets = [
            {"boxes": image_boxes, "labels": torch.ones_like(image_boxes[:, 0]).long()}
            for image_boxes in boxes
        ]
        losses = model(list(images), targets)
        return torch.stack(list(losses.values())).sum()

    return model, compute_loss


def build_vgg_baseline() -> tuple[nn.Module, LossFunction]:
    """Build a classifier without regions.

    Returns:
        A VGG-16 and its loss function.
    """
    model = vgg16(num_classes=2)

    def compute_loss(images: Tensor, labels: Tensor, _boxes: list[Tensor]) -> Tensor:
        """Return the cross-entropy of the batch."""
        return cross_entropy(model(_IMAGENET_NORMALIZATION(images)), labels)

    return model, compute_loss


def build_cois_baseline() -> tuple[nn.Module, LossFunction]:
    """Build COIS without a feature cache, so that the frozen detector runs in every step.

    Returns:
        The trainable modules and their loss function.
    """
    detector = build_faster_rcnn().to(DEVICE).eval()
    feature_maps: list[Tensor] = []
    detector.backbone.register_forward_hook(
        lambda _module, _inputs, output: feature_maps.append(output)
    )
    global_encoder = vgg16()
    global_encoder.classifier.pop(-1)
    head = nn.Linear(_FC7_WIDTH + _REGION_COUNT * _FEATURE_MAP_CHANNELS, 2)

    @torch.no_grad()
    def compute_region_features(images: Tensor) -> Tensor:
        """Detect regions and pool each on a spatial pyramid, to `(batch, regions * channels)`."""
        boxes = [result["boxes"].float() for result in detector(list(images))]
        padded_boxes = [pad(rows, (0, 0, 0, _REGION_COUNT - len(rows))) for rows in boxes]
        feature_map = feature_maps.pop()
        with torch.autocast(DEVICE, enabled=False):
            grids = [
                roi_pool(feature_map.float(), padded_boxes, grid_size, 1 / _FEATURE_MAP_STRIDE)
                for grid_size in (3, 2, 1)
            ]
            pooled = torch.stack([grid.sum((2, 3)) for grid in grids]).sum(dim=0)
            return normalize(pooled).view(len(images), -1)

    def compute_loss(images: Tensor, labels: Tensor, _boxes: list[Tensor]) -> Tensor:
        """Return the cross-entropy of the head on the global and region features."""
        region_features = compute_region_features(images)
        global_features = global_encoder(_IMAGENET_NORMALIZATION(images))
        logits = head(torch.cat([global_features, region_features], dim=1))
        return cross_entropy(logits, labels)

    return nn.ModuleList([global_encoder, head]), compute_loss


_BASELINE_BUILDERS = {
    "detector": build_detector_baseline,
    "vgg": build_vgg_baseline,
    "cois": build_cois_baseline,
}


def train_baseline(model_name: str, directory: Path, image_count: int, epoch_count: int) -> None:
    """Train a baseline, and print each epoch's seconds. A classifier's epoch includes validation.

    Args:
        model_name: `detector`, `vgg` or `cois`.
        directory: The root of a demo dataset.
        image_count: The number of training and validation images.
        epoch_count: The number of epochs.
    """
    torch.backends.cudnn.benchmark = True
    is_detector = model_name == "detector"
    model, compute_loss = _BASELINE_BUILDERS[model_name]()
    model.to(DEVICE)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=1e-4, momentum=0.9, weight_decay=5e-4)
    use_bf16 = HAS_GPU or torch.cpu._is_avx512_bf16_supported()

    batch_size = 4 if is_detector else 32
    train_count = round(_TRAIN_FRACTION * image_count)
    loaders = {"train": _make_loader(directory, range(train_count), batch_size)}
    if not is_detector:
        loaders["val"] = _make_loader(directory, range(train_count, image_count), batch_size)

    for _ in range(epoch_count):
        start_time = time.perf_counter()
        for split, loader in loaders.items():
            is_training = split == "train"
            model.train(is_training)
            losses = []
            for images, labels, boxes in loader:
                images = images.to(DEVICE, non_blocking=True)
                labels = labels.to(DEVICE, non_blocking=True)
                if is_detector:
                    boxes = [image_boxes.to(DEVICE, non_blocking=True) for image_boxes in boxes]
                with (
                    torch.set_grad_enabled(is_training),
                    torch.autocast(DEVICE, torch.bfloat16, enabled=use_bf16),
                ):
                    loss = compute_loss(images, labels, boxes)
                losses.append(loss.detach())
                if is_training:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            torch.stack(losses).mean().item()  # synchronizes with the device
        print(time.perf_counter() - start_time)


def _make_loader(directory: Path, scene_indices: range, batch_size: int) -> DataLoader:
    """Return a shuffling loader of the scenes with `scene_indices`."""
    worker_count = min((os.cpu_count() or 1) // _CORES_PER_WORKER, _MAX_WORKER_COUNT)
    return DataLoader(
        SceneDataset(directory, scene_indices),
        batch_size,
        shuffle=True,
        collate_fn=collate_samples,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=HAS_GPU,
    )


if __name__ == "__main__":
    train_baseline(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
