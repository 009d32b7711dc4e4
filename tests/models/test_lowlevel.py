"""The handcrafted descriptors and the low-level encoder that combines them."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from skimage.feature import local_binary_pattern

from cois_lightning.cache.feature_graph import compute_cache_key, evaluate_source
from cois_lightning.features import Pixels
from cois_lightning.models.encoders.descriptors import (
    ColorHistogram,
    DenseSift,
    Gist,
    LocalBinaryPatterns,
    to_grayscale,
)
from cois_lightning.models.encoders.lowlevel import BagOfWords, LowLevelEncoder
from tests.helpers.images import make_photo
from tests.helpers.model_inputs import stack_images


def compute_features(encoder, pixels):
    """Evaluate the feature graph of `encoder` on a uint8 batch."""
    return evaluate_source(encoder.source(), {compute_cache_key(Pixels(encoder.size)): pixels})


def test_grayscale_matches_pillow():
    image = make_photo(0)
    actual = to_grayscale(stack_images(image))[0].numpy()
    assert np.abs(actual - np.asarray(image.convert("L"))).max() <= 1


def test_color_histogram_matches_pillow():
    images = [make_photo(0), make_photo(1)]
    expected = np.array([image.histogram() for image in images]) / (320 * 240)
    np.testing.assert_allclose(ColorHistogram()(stack_images(*images)), expected, atol=1e-7)


def test_local_binary_patterns_match_skimage():
    pixels = stack_images(make_photo(0), make_photo(1), make_photo(2))
    histograms = []
    for grayscale in to_grayscale(pixels).byte().numpy():
        codes = local_binary_pattern(grayscale, 8, 1, "nri_uniform")[1:-1, 1:-1]
        histograms.append(np.bincount(codes.astype(int).ravel(), minlength=59) / codes.size)
    expected = np.array(histograms)
    actual = LocalBinaryPatterns()(pixels).numpy()
    # scikit-image orders the uniform patterns differently. The last bin is the non-uniform one.
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-3)
    np.testing.assert_allclose(actual[:, -1], expected[:, -1], atol=1e-3)


@pytest.mark.parametrize(("scale", "orientation"), [(0, 0), (1, 2), (2, 4), (3, 7)])
def test_gist_peaks_at_scale_orientation_and_cell_of_grating(scale, orientation):
    y, x = np.mgrid[:128, :128]
    angle = orientation * np.pi / 8
    frequency = 0.3 / 1.85**scale
    grating = np.sin(2 * np.pi * frequency * (x * np.cos(angle) + y * np.sin(angle)))
    cell_mask = (y // 32 == 1) & (x // 32 == 2)
    grayscale = (128 + 60 * grating * cell_mask).astype(np.uint8)
    energy = Gist()(stack_images(np.dstack([grayscale] * 3))).view(4, 8, 4, 4)
    assert np.unravel_index(int(energy.argmax()), energy.shape) == (scale, orientation, 1, 2)


def test_gist_is_invariant_to_exposure():
    image = np.asarray(make_photo(0, 128, 128))
    bright, dim, unrelated = Gist()(stack_images(image, image // 2, make_photo(1, 128, 128)))
    assert (bright - dim).norm() < 0.1 * (bright - unrelated).norm()


def test_dense_sift_matches_per_pixel_reference():
    pixels = stack_images(make_photo(0, 48, 40))
    y_gradient, x_gradient = np.gradient(to_grayscale(pixels)[0].numpy())
    bin_width = np.pi / 4
    histograms = np.zeros((8, 4, 4))
    for y, x in np.ndindex(16, 16):
        gradient = complex(x_gradient[8 + y, 24 + x], y_gradient[8 + y, 24 + x])
        for orientation in range(8):
            angle_to_bin = abs(np.angle(gradient / np.exp(1j * orientation * bin_width)))
            bin_weight = max(0, 1 - angle_to_bin / bin_width)
            histograms[orientation, y // 4, x // 4] += abs(gradient) * bin_weight
    clipped = np.minimum(histograms / np.linalg.norm(histograms), 0.2).ravel()
    expected = 512 * clipped / np.linalg.norm(clipped)

    actual = DenseSift()(pixels)
    assert actual.shape == (1, 4, 5, 128)
    np.testing.assert_allclose(actual[0, 1, 3], expected, atol=0.51)


def test_bag_of_words_marks_nearest_words_of_image_and_quadrants():
    descriptors = DenseSift()(stack_images(make_photo(0, 56, 56)))
    bag = BagOfWords(20)
    bag.fit(DenseSift()(stack_images(make_photo(1))).flatten(0, 2), seed=0)
    nearest = cdist(descriptors.flatten(0, 2), bag.codebook).argmin(axis=1).reshape(6, 6)
    cells = [nearest, nearest[:3, :3], nearest[:3, 3:], nearest[3:, :3], nearest[3:, 3:]]
    expected = np.concatenate([np.isin(np.arange(20), cell) for cell in cells])
    np.testing.assert_array_equal(bag(descriptors)[0], expected)


def test_feature_blocks_have_published_widths_and_ignore_autocast():
    encoder = LowLevelEncoder()
    pixels = stack_images(make_photo(0, 224, 224), make_photo(1, 224, 224))
    encoder.bag.fit(DenseSift()(pixels[:1]).flatten(0, 2), seed=0)  # fewer patches than words
    features = compute_features(encoder, pixels)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compute_features(encoder, pixels), features)
    for block in features.split([768, 512, 59, 5000], dim=1):
        np.testing.assert_allclose(block.norm(dim=1), 1, atol=1e-5)


def test_uniform_image_has_finite_features_and_near_zero_gist():
    pixels = torch.full((1, 3, 64, 64), 200, dtype=torch.uint8)
    features = compute_features(LowLevelEncoder(64, 10), pixels)
    assert features.isfinite().all()
    assert features[0, 768:1280].norm() < 0.1
