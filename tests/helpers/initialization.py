"""Speed up the random initialization of VGG-16, whose linear layers have 124 million weights."""

import torch
from torch import nn

_MIN_ELEMENT_COUNT = 10_000_000
_RANDOM_ROW_COUNT = 64


def tile_large_random_weights(patch):
    """Make `nn.init` draw 64 rows of a matrix with over 10 million elements, and repeat them."""
    for name in ("kaiming_uniform_", "normal_"):
        patch.setattr(nn.init, name, _make_tiling_initializer(getattr(nn.init, name)))


def _make_tiling_initializer(initialize):
    """Wrap the `nn.init` function `initialize`, whose distribution must not depend on fan-out."""

    @torch.no_grad()
    def initialize_tiled(tensor, *args, **kwargs):
        if tensor.ndim != 2 or tensor.numel() < _MIN_ELEMENT_COUNT:
            return initialize(tensor, *args, **kwargs)
        random_rows, *other_blocks = tensor.split(_RANDOM_ROW_COUNT)
        initialize(random_rows, *args, **kwargs)
        for block in other_blocks:
            block.copy_(random_rows[: len(block)])
        return tensor

    return initialize_tiled
