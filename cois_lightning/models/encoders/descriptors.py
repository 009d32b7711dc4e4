"""Handcrafted descriptors of color, scene layout and texture.

Each takes uint8 images of shape `(batch, 3, size, size)`, and keeps full precision under autocast.
Its `width` is the size of one descriptor.
"""

import math

import torch
from torch import Tensor, nn
from torch.fft import fft2, fftfreq, ifft2
from torch.nn.functional import avg_pool2d, normalize, pad

from cois_lightning.models.layers.deterministic import AdaptiveAveragePool

_INTENSITY_LEVELS = 256
_ORIENTATION_COUNT = 8

_GIST_SCALE_COUNT = 4
_GIST_GRID_SIZE = 4
_GIST_HIGHEST_FREQUENCY = 0.3  # in cycles per pixel
_GIST_FREQUENCY_RATIO = 1.85  # between consecutive scales
_GIST_RADIAL_SHARPNESS = 3.5
_GIST_PREFILTER_CYCLES = 4  # per image; the frequency whose amplitude the blur halves
_GIST_CONTRAST_EPSILON = 0.2
_GIST_MIN_GAIN = 1e-9  # smaller gains become 0, since denormal numbers would slow every FFT

# The (row, column) offsets of the neighbors, counterclockwise from the right.
_LBP_NEIGHBOR_OFFSETS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))

_SIFT_CELL_SIZE = 4  # in pixels
_SIFT_CELLS_PER_SIDE = 4
_SIFT_STRIDE_CELLS = 2
_SIFT_FULL_CONTRAST_NORM = 4
_SIFT_MAX_COMPONENT = 0.2
_SIFT_QUANTIZATION_SCALE = 512


def to_grayscale(pixels: Tensor) -> Tensor:
    """Compute luma in integer arithmetic, so that equal pixels stay exactly equal.

    Args:
        pixels: uint8 RGB images, `(batch, 3, height, width)`.

    Returns:
        Integer levels from 0 to 255, as float32 of shape `(batch, height, width)`.
    """
    red, green, blue = pixels.int().unbind(1)
    return ((299 * red + 587 * green + 114 * blue + 500) // 1000).float()


class ColorHistogram(nn.Module):
    """The fraction of pixels at each level of red, then of green, then of blue."""

    width = 3 * _INTENSITY_LEVELS

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, 768)`."""
        return _compute_histogram(pixels.flatten(2).long(), _INTENSITY_LEVELS).flatten(1)


class Gist(nn.Module):
    """GIST: Gabor energy at 4 scales and 8 orientations, on a 4 by 4 grid (Oliva and Torralba).

    Attributes:
        size: The side to which images are resized, in pixels.
        margin: Width of the reflection padding, which keeps the FFT from joining opposite edges.
        shrink: Resizes the images.
        filters: The Gabor filters in the frequency domain, `(32, 160, 160)`.
        blur: A Gaussian low-pass filter in the frequency domain, `(160, 160)`.
    """

    width = _GIST_SCALE_COUNT * _ORIENTATION_COUNT * _GIST_GRID_SIZE**2
    size = 128
    margin = 16
    filters: Tensor
    blur: Tensor

    def __init__(self) -> None:
        """Compute the filters, which are not saved."""
        super().__init__()
        self.shrink = AdaptiveAveragePool(self.size)
        frequencies = fftfreq(self.size + 2 * self.margin)  # in cycles per pixel
        radii = frequencies.hypot(frequencies[:, None])
        angles = frequencies[:, None].atan2(frequencies)

        scale_indices = torch.arange(_GIST_SCALE_COUNT).view(-1, 1, 1, 1)
        peak_frequencies = _GIST_HIGHEST_FREQUENCY / _GIST_FREQUENCY_RATIO**scale_indices
        orientation_indices = torch.arange(_ORIENTATION_COUNT).view(-1, 1, 1)
        orientations = orientation_indices * math.pi / _ORIENTATION_COUNT
        angle_differences = (angles - orientations + math.pi) % math.tau - math.pi
        radial_term = -_GIST_RADIAL_SHARPNESS * (radii / peak_frequencies - 1) ** 2
        angular_term = math.tau * angle_differences**2
        filters = (radial_term - angular_term).exp().flatten(0, 1)
        blur = 0.5 ** (radii * self.size / _GIST_PREFILTER_CYCLES) ** 2
        for name, gains in (("filters", filters), ("blur", blur)):
            self.register_buffer(name, gains * (gains > _GIST_MIN_GAIN), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, 512)`."""
        log_intensity = self.shrink(to_grayscale(pixels)[:, None]).log1p()
        log_intensity = pad(log_intensity, [self.margin] * 4, mode="reflect")
        high_pass = log_intensity - self._apply_blur(log_intensity)
        local_contrast = self._apply_blur(high_pass**2).abs().sqrt()
        normalized = high_pass / (_GIST_CONTRAST_EPSILON + local_contrast)
        interior = slice(self.margin, -self.margin)
        responses = ifft2(fft2(normalized) * self.filters)[..., interior, interior]
        energy = (responses.real**2 + responses.imag**2).sqrt()
        return avg_pool2d(energy, self.size // _GIST_GRID_SIZE).flatten(1)

    def _apply_blur(self, images: Tensor) -> Tensor:
        """Apply the low-pass filter to padded images, `(batch, 1, 160, 160)`."""
        return ifft2(fft2(images) * self.blur).real


class LocalBinaryPatterns(nn.Module):
    """A histogram of local binary patterns (LBP), with 8 neighbors at radius 1.

    Each of the 58 uniform patterns has a bin, and the last bin counts all other patterns.

    Attributes:
        bins: The bin of each 8-bit pattern, `(256,)`.
    """

    width = 59
    bins: Tensor

    def __init__(self) -> None:
        """Compute the table of bins, which is not saved."""
        super().__init__()
        is_uniform = torch.tensor([_is_uniform_pattern(pattern) for pattern in range(256)])
        bins = torch.where(is_uniform, is_uniform.cumsum(0) - 1, self.width - 1)
        self.register_buffer("bins", bins, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, 59)` fractions of the pixels."""
        grayscale = to_grayscale(pixels)

        def compute_difference(row_offset: int, column_offset: int) -> Tensor:
            """Subtract each interior pixel from its neighbor at an offset."""
            neighbors = grayscale.roll((-row_offset, -column_offset), (1, 2))
            return (neighbors - grayscale)[:, 1:-1, 1:-1]

        patterns = torch.zeros_like(compute_difference(0, 0))
        for bit, (row_offset, column_offset) in enumerate(_LBP_NEIGHBOR_OFFSETS):
            difference = compute_difference(row_offset, column_offset)
            if row_offset and column_offset:
                # A diagonal point of the circle lies between four pixels. This is its bilinear
                # interpolation up to a positive factor, which doesn't affect the sign.
                sides = compute_difference(row_offset, 0) + compute_difference(0, column_offset)
                difference = difference + (math.sqrt(2) - 1) * sides
            patterns += (difference >= 0) * 2**bit
        return _compute_histogram(self.bins[patterns.flatten(1).long()], self.width)


class DenseSift(nn.Module):
    """Upright SIFT descriptors of 16-pixel patches, at a stride of 8 pixels."""

    width = _ORIENTATION_COUNT * _SIFT_CELLS_PER_SIDE**2

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, rows, columns, 128)` uint8."""
        gradient_y, gradient_x = torch.gradient(to_grayscale(pixels), dim=(1, 2))
        magnitudes = gradient_y.hypot(gradient_x)[:, None]

        # Each gradient's magnitude is split between the two nearest orientation bins.
        bin_positions = gradient_y.atan2(gradient_x)[:, None] * _ORIENTATION_COUNT / math.tau
        lower_bins = bin_positions.floor().long()
        upper_fractions = bin_positions - bin_positions.floor()
        histograms = magnitudes.new_zeros(len(pixels), _ORIENTATION_COUNT, *pixels.shape[2:])
        histograms.scatter_(1, lower_bins % _ORIENTATION_COUNT, magnitudes * (1 - upper_fractions))
        histograms.scatter_(1, (lower_bins + 1) % _ORIENTATION_COUNT, magnitudes * upper_fractions)

        cells = avg_pool2d(histograms, _SIFT_CELL_SIZE)
        patches = cells.unfold(2, _SIFT_CELLS_PER_SIDE, _SIFT_STRIDE_CELLS)
        patches = patches.unfold(3, _SIFT_CELLS_PER_SIDE, _SIFT_STRIDE_CELLS)
        descriptors = patches.movedim(1, 3).flatten(3)

        # A nearly flat patch keeps a small norm, or its compression noise would count as texture.
        norms = descriptors.norm(dim=-1, keepdim=True)
        contrast = norms.clamp(max=_SIFT_FULL_CONTRAST_NORM) / _SIFT_FULL_CONTRAST_NORM
        clipped = normalize(descriptors, dim=-1).clamp(max=_SIFT_MAX_COMPONENT)
        renormalized = normalize(clipped, dim=-1)
        return (_SIFT_QUANTIZATION_SCALE * contrast * renormalized).round().clamp(max=255).byte()


def _is_uniform_pattern(pattern: int) -> bool:
    """Return whether a circular 8-bit pattern has at most two transitions between 0 and 1."""
    rotated = (pattern >> 1) | ((pattern & 1) << 7)
    return (pattern ^ rotated).bit_count() <= 2


def _compute_histogram(bin_indices: Tensor, bin_count: int) -> Tensor:
    """Map `(..., values)` bin indices to the fraction in each bin, `(..., bin_count)`."""
    counts = bin_indices.new_zeros(*bin_indices.shape[:-1], bin_count)
    counts = counts.scatter_add(-1, bin_indices, torch.ones_like(bin_indices))
    return counts / bin_indices.shape[-1]
