"""Data augmentation of training images and their ground-truth boxes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

from cois_lightning.data.seeding import derive_seed
from cois_lightning.errors import UserError
from cois_lightning.structures import Batch, Regions

_MIN_BOX_VISIBILITY = 0.25  # the fraction of its area that a box must retain after a crop
_MAX_LOG_ASPECT_RATIO = math.log(4 / 3)  # of a random resized crop


class Augmentation:
    """Applies albumentations transforms to each image, then crops and flips to the batch.

    The transforms are seeded by the run, the epoch and the image, so workers never repeat each
    other and results do not depend on the number of workers. An instance is falsy if it does
    nothing.

    Args:
        transforms: albumentations transforms that preserve the size and dtype of an image.
        padding: The pixels of zero padding on each side before the random crop. 0 disables it.
        min_crop_area: The smallest fraction of an image that a random resized crop keeps. 1
            disables it.
        flip: Whether to mirror each image horizontally with probability 0.5.

    Attributes:
        pipeline: The composition of `transforms`, or None if there are none.
    """

    def __init__(
        self,
        transforms: Sequence[Any] = (),
        padding: int = 0,
        min_crop_area: float = 1.0,
        flip: bool = False,
    ) -> None:
        if not 0 < min_crop_area <= 1:
            raise UserError(
                f"augment.min_crop_area is {min_crop_area}. It must be above 0 and at most 1."
            )
        self.padding = padding
        self.min_crop_area = min_crop_area
        self.flip = flip
        self.pipeline: Any = None
        if transforms:
            import albumentations

            box_parameters = albumentations.BboxParams(
                "albumentations", ["rows"], min_visibility=_MIN_BOX_VISIBILITY, clip=True
            )
            self.pipeline = albumentations.Compose(list(transforms), box_parameters, strict=True)

    def __bool__(self) -> bool:
        """Return whether any augmentation is enabled."""
        return bool(self.padding or self.pipeline or self.min_crop_area < 1 or self.flip)

    def transform_images(self, batch: Batch, seed: int, epoch: int) -> Batch:
        """Apply the albumentations transforms to each image of a batch on the CPU.

        Args:
            batch: `index`, `(batch, 3, size, size)` uint8 `image`, and optionally
                `(batch, boxes, 6)` packed ground-truth boxes in `truth`.
            seed: The run's seed.
            epoch: The current epoch.

        Returns:
            The batch with transformed images and boxes. Boxes that were cropped out are removed.

        Raises:
            UserError: If a transform changes the size or the dtype of an image.
        """
        if self.pipeline is None:
            return batch
        images = batch["image"]
        packed_boxes = batch.get("truth", torch.zeros(len(images), 0, 6))
        output_images = torch.empty_like(images)
        output_boxes = torch.zeros_like(packed_boxes)
        for row, dataset_index in enumerate(batch["index"].tolist()):
            self.pipeline.set_random_seed(derive_seed(seed, epoch, dataset_index))
            image, boxes = self._transform_image(images[row], packed_boxes[row])
            output_images[row] = image
            output_boxes[row, : len(boxes)] = boxes
        output_batch = batch | {"image": output_images}
        if "truth" in batch:
            output_batch["truth"] = output_boxes
        return output_batch

    def transform_batch(self, batch: Batch) -> Batch:
        """Apply `pad_and_crop` and then `crop_and_flip`, on the batch's device.

        Args:
            batch: As for those methods.

        Returns:
            The batch with transformed images and boxes.
        """
        return self.crop_and_flip(self.pad_and_crop(batch))

    def crop_and_flip(self, batch: Batch) -> Batch:
        """Resize a random window of each image to the full size, and mirror it at random.

        One resampling kernel serves the whole batch. It draws from torch's global generator.

        Args:
            batch: `(batch, 3, size, size)` uint8 `image`, and optionally `(batch, boxes, 6)` packed
                ground-truth boxes in `truth`.

        Returns:
            The batch with transformed images and boxes.
        """
        if self.min_crop_area == 1 and not self.flip:
            return batch
        images = batch["image"]
        scales, centers = self._draw_windows(len(images), images.device)
        matrices = torch.cat([scales.diag_embed(), centers[..., None]], dim=2)
        with torch.autocast(images.device.type, enabled=False):
            grid = affine_grid(matrices, list(images.shape), align_corners=False)
            crops = grid_sample(images.float(), grid, "bilinear", "reflection", align_corners=False)
        output_batch = batch | {"image": crops.round_().to(images.dtype)}
        if "truth" in batch:
            output_batch["truth"] = _crop_boxes(batch["truth"], scales, centers)
        return output_batch

    def pad_and_crop(self, batch: Batch) -> Batch:
        """Pad the images with zeros and crop each back to size at a random offset.

        This runs on the batch's device, and draws from torch's global generator.

        Args:
            batch: `(batch, 3, size, size)` `image`, and optionally `(batch, boxes, 6)` packed
                ground-truth boxes in `truth`.

        Returns:
            The batch with shifted images and boxes.
        """
        if not self.padding:
            return batch
        images = batch["image"]
        batch_size = len(images)
        size = images.shape[-1]
        crop_origins = torch.randint(2 * self.padding + 1, (batch_size, 2), device=images.device)
        # A view of every possible crop, of shape (batch, 3, top, left, size, size).
        crops = pad(images, [self.padding] * 4).unfold(2, size, 1).unfold(3, size, 1)
        rows = torch.arange(batch_size, device=images.device)
        output_batch = batch | {"image": crops[rows, :, crop_origins[:, 1], crop_origins[:, 0]]}
        if "truth" in batch:
            offsets = (self.padding - crop_origins) / size
            output_batch["truth"] = _shift_boxes(batch["truth"], offsets)
        return output_batch

    def _draw_windows(self, batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the random half-sizes and centers of crops, each `(batch, 2)` for x and y.

        An image spans -1 to 1 on both axes. A negative half-width mirrors the crop.
        """
        draws = torch.rand(batch_size, 5, device=device)
        areas = self.min_crop_area + (1 - self.min_crop_area) * draws[:, 0]
        # The aspect ratio is limited further where the window would not fit in the image.
        max_log_ratios = (-areas.log()).clamp(max=_MAX_LOG_ASPECT_RATIO)
        ratios = (max_log_ratios * (2 * draws[:, 1] - 1)).exp()
        scales = torch.stack([areas * ratios, areas / ratios], dim=1).sqrt()
        centers = (1 - scales) * (2 * draws[:, 2:4] - 1)
        if self.flip:
            scales[:, 0] *= torch.where(draws[:, 4] < 0.5, -1, 1)
        return scales, centers

    def _transform_image(self, image: Tensor, packed_boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the albumentations transforms to one uint8 image and its `(boxes, 6)` boxes.

        Returns:
            The transformed `(3, size, size)` image, and the boxes that remain visible, as rows of
            `Regions.pack` without padding.

        Raises:
            UserError: If the transforms change the image's size or dtype.
        """
        boxes = packed_boxes[Regions.unpack(packed_boxes).present]
        result = self.pipeline(
            image=image.permute(1, 2, 0).contiguous().numpy(),
            bboxes=boxes[:, :4].numpy(),
            rows=np.arange(len(boxes)),
        )
        output_image = torch.from_numpy(np.ascontiguousarray(result["image"])).permute(2, 0, 1)
        if output_image.shape != image.shape or output_image.dtype != torch.uint8:
            raise UserError(
                "The transforms in `augment` must keep an image's size and type, but they turn "
                f"{tuple(image.shape)} {image.dtype} into {tuple(output_image.shape)} "
                f"{output_image.dtype}. Remove those that resize or normalize."
            )
        retained_rows = torch.from_numpy(np.asarray(result["rows"], int))
        output_boxes = boxes[retained_rows][: len(packed_boxes)]
        corners = torch.from_numpy(np.asarray(result["bboxes"]).reshape(-1, 4))
        output_boxes[:, :4] = corners[: len(output_boxes)]
        return output_image, output_boxes


def _shift_boxes(packed_boxes: Tensor, offsets: Tensor) -> Tensor:
    """Shift packed boxes by `(batch, 2)` fractional offsets, zeroing those that leave the image."""
    boxes, scores, labels = Regions.unpack(packed_boxes)
    boxes = (boxes + offsets.repeat(1, 2)[:, None]).clamp(0, 1)
    is_visible = (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)
    return Regions(boxes, scores * is_visible, labels).pack()


def _crop_boxes(packed_boxes: Tensor, scales: Tensor, centers: Tensor) -> Tensor:
    """Map packed boxes into the windows of `_draw_windows`, zeroing those that are mostly cut."""
    boxes, scores, labels = Regions.unpack(packed_boxes)
    corners = 2 * boxes.unflatten(-1, (2, 2)) - 1  # (batch, boxes, corner, axis)
    corners = (corners - centers[:, None, None]) / scales[:, None, None]
    corners = (corners.sort(dim=2).values + 1) / 2  # mirroring swaps the left and right edges
    visible_corners = corners.clamp(0, 1)
    areas = corners.diff(dim=2).prod(dim=-1)[..., 0]
    visible_areas = visible_corners.diff(dim=2).prod(dim=-1)[..., 0]
    is_visible = visible_areas > _MIN_BOX_VISIBILITY * areas
    return Regions(visible_corners.flatten(2), scores * is_visible, labels).pack()
