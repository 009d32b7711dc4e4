"""Region pooling, which reduces each box of a feature map to one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import roi_pool

from cois_lightning.errors import UserError
from cois_lightning.structures import Regions

# In cells of the feature map. Rounding error must not move a box's edge into the next cell.
_EDGE_TOLERANCE = 1e-4


class PyramidPooling(nn.Module):
    """Max-pool each box on several grids (COIS, eq. 6), and sum all the bins (eq. 7)."""

    def __init__(self, grids: Sequence[int] = (3, 2, 1)) -> None:
        """Initialize the pooling.

        Args:
            grids: The number of bins per side, for each level of the pyramid.

        Raises:
            UserError: If `grids` is not a non-empty list of positive integers.
        """
        super().__init__()
        is_nonempty_list = isinstance(grids, list | tuple) and len(grids) > 0
        if not (is_nonempty_list and all(isinstance(size, int) and size > 0 for size in grids)):
            raise UserError(f"pooling.grids is {grids}. Give a list of sizes, such as [3,2,1].")
        self.grids = tuple(grids)

    def forward(self, feature_maps: Tensor, regions: Regions) -> Tensor:
        """Pool the regions of a batch.

        Args:
            feature_maps: `(batch, channels, height, width)`.
            regions: The boxes to pool, `(batch, regions, 4)`, and their scores.

        Returns:
            Features of shape `(batch, regions, channels)`, zero for absent regions.
        """
        channels, height, width = feature_maps.shape[1:]
        bins = self._compute_bins(regions.boxes, width, height)
        # roi_pool's grid spills over the borders of bins, so each bin is passed as a separate box.
        with torch.autocast(feature_maps.device.type, enabled=False):
            boxes_by_image = list(bins.flatten(1, 2).float())
            maxima = roi_pool(feature_maps.float(), boxes_by_image, output_size=1)
        sums = maxima.view(*bins.shape[:3], channels).sum(dim=2)
        return sums * regions.present[..., None]

    def _compute_bins(self, boxes: Tensor, width: int, height: int) -> Tensor:
        """Return each bin's inclusive cell range `x1, y1, x2, y2`: `(batch, regions, bins, 4)`."""
        map_size = torch.tensor([width, height], device=boxes.device)
        start = (boxes[..., :2] * map_size + _EDGE_TOLERANCE).floor().long()
        start = start.clamp(min=0).minimum(map_size - 1)
        stop = (boxes[..., 2:] * map_size - _EDGE_TOLERANCE).ceil().long().minimum(map_size)
        box_size = (stop - start).clamp(min=1)[..., None, :]
        origin = start[..., None, :]

        layout = [(x, y, size) for size in self.grids for y in range(size) for x in range(size)]
        bin_index, grid_size = torch.tensor(layout, device=boxes.device).split([2, 1], dim=1)
        first_cell = origin + bin_index * box_size // grid_size
        last_cell = origin + ((bin_index + 1) * box_size - 1) // grid_size
        return torch.cat([first_cell, last_cell], dim=-1)
