"""Replacements for PyTorch layers that lack a deterministic CUDA gradient or an MPS kernel."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

_LRN_SIZE = 5  # in channels
_LRN_ALPHA = 1e-4
_LRN_BETA = 0.75


class AdaptiveAveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d` with a square output, as two matrix products."""

    def __init__(self, size: int) -> None:
        """Initialize the pooling.

        Args:
            size: Side of the output.
        """
        super().__init__()
        self.size = size

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Map `(batch, channels, height, width)` to `(batch, channels, size, size)`."""
        height, width = feature_maps.shape[-2:]
        if (height, width) == (self.size, self.size):
            return feature_maps
        row_weights = self._compute_axis_weights(height, feature_maps.device)
        column_weights = self._compute_axis_weights(width, feature_maps.device)
        with torch.autocast(feature_maps.device.type, enabled=False):
            return (row_weights @ feature_maps.float() @ column_weights.T).to(feature_maps.dtype)

    def _compute_axis_weights(self, cell_count: int, device: torch.device) -> Tensor:
        """Return each input cell's weight in each output bin of one axis, `(size, cell_count)`."""
        bins = torch.arange(self.size, device=device)[:, None]
        cells = torch.arange(cell_count, device=device)
        start = bins * cell_count // self.size
        stop = ((bins + 1) * cell_count + self.size - 1) // self.size  # rounded up
        is_in_bin = (start <= cells) & (cells < stop)
        return is_in_bin / (stop - start)


class GlobalMaxPool(nn.Module):
    """The spatial maximum of each channel."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Map `(batch, channels, height, width)` to `(batch, channels)`."""
        return feature_maps.flatten(2).max(dim=2).values


class LocalResponseNorm(nn.Module):
    """Caffe's local response normalization (LRN), across five channels."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Normalize `(batch, channels, height, width)` feature maps, keeping their shape."""
        squares = feature_maps.square().flatten(2)[:, None]
        mean_squares = avg_pool2d(squares, (_LRN_SIZE, 1), stride=1, padding=(_LRN_SIZE // 2, 0))
        mean_squares = mean_squares.reshape(feature_maps.shape)
        return feature_maps / (1 + _LRN_ALPHA * mean_squares) ** _LRN_BETA
