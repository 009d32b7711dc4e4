"""Tensor containers that the data and model packages share."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

Batch = dict[str, Tensor]
"""Named tensors with one row per image. The key `index` holds the images' dataset indices."""


class Regions(NamedTuple):
    """A fixed number of bounding boxes per image, padded with rows of zeros.

    Attributes:
        boxes: `(..., count, 4)` float32 corners x1, y1, x2, y2, as fractions of the image size.
        scores: `(..., count)` confidence scores. A score of 0 marks a padding row.
        labels: `(..., count)` indices into the detector's class list.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    @property
    def present(self) -> Tensor:
        """The `(..., count)` mask of the rows that hold a box and are not padding."""
        return self.scores > 0

    def pack(self, count: int | None = None) -> Tensor:
        """Concatenate the boxes, scores and labels into one tensor.

        Args:
            count: The number of rows to truncate or zero-pad to. None retains all rows.

        Returns:
            `(..., count, 6)` float32 rows of x1, y1, x2, y2, score and label.
        """
        rows = torch.cat([self.boxes, self.scores[..., None], self.labels[..., None]], dim=-1)
        rows = rows.float() * self.present[..., None]
        padding_count = 0 if count is None else max(count - rows.shape[-2], 0)
        return torch.nn.functional.pad(rows[..., :count, :], (0, 0, 0, padding_count))

    @classmethod
    def unpack(cls, rows: Tensor) -> Self:
        """Split packed boxes into their fields, which is the inverse of `pack`.

        Args:
            rows: `(..., count, 6)` packed boxes.

        Returns:
            Regions whose boxes and scores are views of `rows`.
        """
        return cls(rows[..., :4], rows[..., 4], rows[..., 5].long())
