"""The low-level baseline of Borth et al. and Xu et al.: four concatenated descriptors."""

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn.functional import normalize

from cois_lightning.errors import UserError
from cois_lightning.features import Column, Feature, Pixels, Source
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.encoders.descriptors import (
    ColorHistogram,
    DenseSift,
    Gist,
    LocalBinaryPatterns,
)
from cois_lightning.models.fit_context import FitContext

_MIN_IMAGE_SIZE = 32
_PATCHES_PER_IMAGE = 48
_PATCHES_PER_WORD = 50
_KMEANS_ITERATIONS = 15
_QUADRANT_COUNT = 4
# A blank image's GIST is rounding error, which must not be scaled up to unit length.
_MIN_DESCRIPTOR_NORM = 0.5


class LowLevelEncoder(Encoder):
    """An encoder that concatenates a color histogram, GIST, LBP and a bag of visual words.

    Each descriptor is square-rooted, so that a few large bins don't dominate, and has unit length.

    Attributes:
        appearance: The color histogram, GIST and LBP, which need no fitting.
        sift: Computes the local descriptors that `bag` quantizes.
        bag: The bag of visual words.
    """

    def __init__(self, size: int = 224, words: int = 1000) -> None:
        """Initialize the encoder with an unfitted codebook.

        Args:
            size: Side of the input image, in pixels.
            words: Number of visual words.

        Raises:
            UserError: If `size` is less than 32, or `words` is less than 1.
        """
        super().__init__()
        if size < _MIN_IMAGE_SIZE:
            raise UserError(f"encoder.size is {size}, and must be at least {_MIN_IMAGE_SIZE}.")
        if words < 1:
            raise UserError(f"encoder.words is {words}, and must be at least 1.")
        self.size = size
        self.appearance = _GlobalDescriptors()
        self.sift = DenseSift()
        self.bag = BagOfWords(words)
        self.width = self.appearance.width + self.bag.width

    def source(self, augmented: bool = False) -> Source:
        """Declare the concatenated descriptors as the input of `forward`.

        Args:
            augmented: Must be `False`.

        Returns:
            A feature with values of shape `(batch, width)`.

        Raises:
            UserError: If `augmented` is set.
        """
        _check_not_augmented(augmented)
        words = Feature("words", self.bag, (self._make_sift_source(),), reusable=False)
        inputs = (self._make_appearance_source(), words)
        return Feature("lowlevel", _ConcatenateDescriptors(), inputs)

    def get_shared_sources(self, augmented: bool = False) -> list[Column]:
        """Return the sources that need no codebook: the global descriptors and sampled patches."""
        _check_not_augmented(augmented)
        return [self._make_appearance_source(), self._make_patch_sample_source()]

    def fit(self, context: FitContext) -> None:
        """Fit the codebook on patches of the training images.

        Args:
            context: The fold's training data.
        """
        patches = context.read(self._make_patch_sample_source())
        self.bag.fit(patches.flatten(0, 1), context.seed)

    def forward(self, features: Tensor) -> Tensor:
        """Return the `(batch, width)` descriptors unchanged."""
        return features

    def _make_appearance_source(self) -> Feature:
        """Declare the concatenated color histogram, GIST and LBP."""
        return Feature("appearance", self.appearance, (Pixels(self.size),))

    def _make_sift_source(self) -> Feature:
        """Declare the SIFT descriptors of all patches, which are not cached."""
        return Feature("sift", self.sift, (Pixels(self.size),), reusable=False)

    def _make_patch_sample_source(self) -> Feature:
        """Declare the SIFT descriptors that an image contributes to fitting the codebook."""
        return Feature("patches", _PatchSampler(), (self._make_sift_source(),))


class BagOfWords(nn.Module):
    """A max-pooled bag of hard-assigned visual words, for the image and for each quadrant.

    Attributes:
        width: Size of the output, `5 * words`.
        codebook: The visual words, `(words, 128)`.
    """

    codebook: Tensor

    def __init__(self, words: int) -> None:
        """Initialize an unfitted codebook.

        Args:
            words: Number of visual words.
        """
        super().__init__()
        self.width = (1 + _QUADRANT_COUNT) * words
        self.register_buffer("codebook", torch.zeros(words, DenseSift.width))

    def fit(self, patches: Tensor, seed: int) -> None:
        """Fit the codebook by k-means on a random sample of SIFT descriptors.

        Args:
            patches: The descriptors to sample from, `(patches, 128)`.
            seed: Seed of the sample and of the initial centers.
        """
        from sklearn.cluster import KMeans  # slow to import, and prediction doesn't need it

        word_count = len(self.codebook)
        shuffled_indices = np.random.default_rng(seed).permutation(len(patches))
        sampled_indices = shuffled_indices[: _PATCHES_PER_WORD * word_count]
        sample = np.unique(patches.numpy()[sampled_indices], axis=0).astype(np.float32)
        kmeans = KMeans(
            min(word_count, len(sample)),
            init="random",
            n_init=1,
            max_iter=_KMEANS_ITERATIONS,
            random_state=seed,
        )
        # Threads would sum in a varying order, and every rank must get the same codebook.
        with threadpool_limits(1):
            centers = kmeans.fit(sample).cluster_centers_
        # Integers make the distances exact. With too few centers, unused copies fill the codebook.
        self.codebook.copy_(torch.from_numpy(np.resize(centers.round(), self.codebook.shape)))

    def forward(self, patches: Tensor) -> Tensor:
        """Assign each patch to its nearest word, and record which words occur.

        Args:
            patches: SIFT descriptors, `(batch, rows, columns, 128)`.

        Returns:
            Indicators of shape `(batch, 5 * words)`: for the image, then for each quadrant.
        """
        batch_size, row_count, column_count, _ = patches.shape
        word_count = len(self.codebook)
        with torch.autocast(patches.device.type, enabled=False):  # bf16 would select other words
            # Squared distances, less the patch's squared norm, which doesn't affect the argmin.
            squared_norms = self.codebook.square().sum(dim=1)
            descriptors = patches.flatten(0, 2).float()
            distances = squared_norms.addmm(descriptors, self.codebook.T, alpha=-2)
        word_indices = distances.min(dim=1).indices.view(batch_size, -1)

        row_halves = 2 * torch.arange(row_count, device=patches.device) // row_count
        column_halves = 2 * torch.arange(column_count, device=patches.device) // column_count
        quadrant_indices = (2 * row_halves[:, None] + column_halves).flatten()
        in_quadrant = squared_norms.new_zeros(batch_size, _QUADRANT_COUNT * word_count)
        in_quadrant = in_quadrant.scatter(1, quadrant_indices * word_count + word_indices, 1)
        in_image = in_quadrant.view(batch_size, _QUADRANT_COUNT, word_count).amax(dim=1)
        return torch.cat([in_image, in_quadrant], dim=1)


class _GlobalDescriptors(nn.ModuleList):
    """The color histogram, GIST and LBP, each square-rooted and L2-normalized."""

    def __init__(self) -> None:
        """Build the three descriptors."""
        super().__init__([ColorHistogram(), Gist(), LocalBinaryPatterns()])
        self.width = ColorHistogram.width + Gist.width + LocalBinaryPatterns.width

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `(batch, 3, size, size)` uint8 images to `(batch, width)`."""
        roots = [descriptor(pixels).sqrt() for descriptor in self]
        return torch.cat([normalize(root, eps=_MIN_DESCRIPTOR_NORM) for root in roots], dim=1)


class _PatchSampler(nn.Module):
    """Select a fixed subset of each image's patches, so that a large dataset's fit in memory."""

    def forward(self, patches: Tensor) -> Tensor:
        """Map `(batch, rows, columns, 128)` to `(batch, patches, 128)`, with at most 48 patches."""
        patches = patches.flatten(1, 2)
        indices = np.random.default_rng(0).permutation(patches.shape[1])[:_PATCHES_PER_IMAGE]
        return patches[:, indices.tolist()]


class _ConcatenateDescriptors(nn.Module):
    """Append the L2-normalized bag of words to the global descriptors."""

    def forward(self, global_descriptors: Tensor, bag_of_words: Tensor) -> Tensor:
        """Map `(batch, global_width)` and `(batch, 5 * words)` to `(batch, width)`."""
        return torch.cat([global_descriptors, normalize(bag_of_words)], dim=1)


def _check_not_augmented(augmented: bool) -> None:
    """Raise `UserError` if augmentation is requested, which cached descriptors can't have."""
    if augmented:
        raise UserError("Low-level features are computed once. Use augment=none.")
