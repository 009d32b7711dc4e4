"""RoIAlign as a matrix product."""

import torch
from torch import Tensor, nn

_SAMPLING_RATIO = 2  # sampling points per bin, along each axis


class RoIAlign(nn.Module):
    """torchvision's `roi_align(aligned=True, sampling_ratio=2)`, for boxes inside the image.

    On small feature maps, the matrix product is several times faster on a CPU. It also runs in
    mixed precision, and its gradient is deterministic.
    """

    def __init__(self, grid: int, context: float = 1.0) -> None:
        """Initialize the pooling.

        Args:
            grid: Number of bins per side of the output.
            context: The factor by which each box is enlarged about its center.
        """
        super().__init__()
        self.grid = grid
        self.context = context

    def forward(self, feature_maps: Tensor, boxes: Tensor) -> Tensor:
        """Pool the boxes of a batch.

        Args:
            feature_maps: `(batch, channels, height, width)`.
            boxes: `x1, y1, x2, y2` as fractions of the image, `(batch, count, 4)`.

        Returns:
            The pooled features, `(batch * count, channels, grid, grid)`.
        """
        batch_size, channels, height, width = feature_maps.shape
        flat_boxes = boxes.flatten(0, 1)
        row_weights = self._compute_axis_weights(flat_boxes[:, 1::2], height)
        column_weights = self._compute_axis_weights(flat_boxes[:, 0::2], width)
        # (batch * count, grid, grid, height, width)
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        pooled = weights.view(batch_size, -1, height * width) @ feature_maps.flatten(2).mT
        return pooled.view(-1, self.grid, self.grid, channels).permute(0, 3, 1, 2)

    def _compute_axis_weights(self, intervals: Tensor, cell_count: int) -> Tensor:
        """Map `(boxes, 2)` intervals to each cell's weight in each bin, `(boxes, grid, cells)`."""
        point_count = _SAMPLING_RATIO * self.grid
        fractions = (torch.arange(point_count, device=intervals.device) + 0.5) / point_count
        fractions = 0.5 + (fractions - 0.5) * self.context
        points = torch.lerp(intervals[:, :1], intervals[:, 1:], fractions)
        coordinates = (points * cell_count - 0.5).clamp(0, cell_count - 1)
        cells = torch.arange(cell_count, device=intervals.device)
        distances = (coordinates[..., None] - cells).abs()
        interpolation_weights = (1 - distances).clamp(min=0)
        return interpolation_weights.view(-1, self.grid, _SAMPLING_RATIO, cell_count).mean(dim=2)
