"""Near-duplicate detection: grouping, keypoint matching, hashes and the reference search."""

import random

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.data.duplicates.content_crop import FULL_BOX, compute_spectrum, to_grayscale
from cois_lightning.data.duplicates.grouping import group_duplicates
from cois_lightning.data.duplicates.pair_verification import Keypoints
from cois_lightning.data.duplicates.perceptual_hash import (
    compute_perceptual_hashes,
    hash_format1_spectra,
    iter_hash_matches,
)
from cois_lightning.data.duplicates.reference_search import (
    compute_descriptor,
    find_reference_duplicates,
)
from experiments.duplicate_detection import (
    CASES,
    count_grouping_errors,
    crop_image,
    make_screenshot,
    make_thumbnails,
    reencode_image,
)
from tests.helpers.images import make_photo

FAST_REPOST_CASES = ("Photos, reposted",)
REPOST_CASES = [
    pytest.param(case, marks=() if case in FAST_REPOST_CASES else pytest.mark.slow)
    for case in CASES
    if "reposted" in case
]


def group_images(images):
    """Return the duplicate group of each PIL image."""
    thumbnails = make_thumbnails(images)
    return group_duplicates(len(images), lambda indices: thumbnails[list(indices)])


def test_near_duplicates_are_grouped_only_with_their_originals():
    transforms = [
        lambda image: reencode_image(image, 20),
        ImageOps.mirror,
        lambda image: image.resize((100, 90)),
        lambda image: image.convert("L").convert("RGB"),
        lambda image: ImageEnhance.Brightness(image).enhance(1.2),
        lambda image: image.crop((40, 10, 310, 220)),
        lambda image: ImageOps.expand(image, 12, "white"),
    ]
    originals = [make_photo(seed) for seed in range(40)]
    duplicates = [transform(originals[index]) for index, transform in enumerate(transforms)]
    groups = group_images(originals + duplicates)
    assert len(set(groups[:40])) == 40
    assert groups[40:].tolist() == groups[: len(duplicates)].tolist()


def test_images_with_same_logo_are_not_duplicates():
    images = [make_photo(seed) for seed in range(6)]
    logo = make_photo(99).resize((90, 60))
    for image in images:
        image.paste(logo, (200, 150))
    blank_image = Image.new("RGB", (9, 9))
    assert len(set(group_images([*images, blank_image]))) == 7


@pytest.mark.slow
def test_scenes_with_same_objects_at_different_positions_are_not_duplicates():
    dataset = generate_demo(60)
    images = [Image.open(dataset.root / name) for name in dataset.images]
    assert len(set(group_images(images))) == 60


def test_keypoint_matches_equal_opencv_brute_force_matcher():
    image = make_photo(0)
    thumbnails = make_thumbnails([image, image.crop((20, 20, 300, 230))])
    query, reference = (Keypoints.detect(to_grayscale(thumbnail)) for thumbnail in thumbnails)
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(query.descriptors, reference.descriptors)
    index_pairs = [(match.queryIdx, match.trainIdx) for match in matches if match.distance < 48]
    query_indices, reference_indices = np.array(index_pairs).T
    expected = (query.points[query_indices], reference.points[reference_indices])
    np.testing.assert_equal(query.find_matches(reference), expected)


@pytest.mark.parametrize("case", REPOST_CASES)
def test_shared_template_causes_no_false_positives_or_negatives(case):
    photos = [make_photo(seed) for seed in range(15)]
    counts = count_grouping_errors(photos, case, random.Random(0))
    assert counts["merged"] == 0
    assert counts["hash_merged"] == 0
    assert counts["found"] == counts["copies"]
    assert counts["hash_found"] == counts["copies"]


def test_screenshot_is_grouped_with_embedded_photo():
    photos = [make_photo(seed) for seed in range(12)]
    screenshots = [make_screenshot(photo, random.Random(0)) for photo in photos]
    assert group_images(photos + screenshots).tolist() == [*range(12)] * 2


def test_overlapping_crops_of_panorama_are_not_merged_transitively():
    panorama = Image.new("RGB", (1920, 240))
    for seed in range(6):
        panorama.paste(make_photo(seed), (320 * seed, 0))
    crops = [panorama.crop((left, 0, left + 320, 240)) for left in range(0, 1600, 80)]
    groups = group_images(crops)
    max_index_span = max(np.ptp(np.flatnonzero(groups == group)) for group in set(groups))
    assert 0 < max_index_span <= 6  # crops three indices apart still overlap by a quarter


@pytest.mark.slow
def test_many_duplicates_of_one_image_form_one_group():
    original = make_photo(0)
    qualities = (*range(20, 30), *range(80, 90))
    reencoded = [reencode_image(original, quality) for quality in qualities]
    mirrored = [ImageOps.mirror(image).convert("L").convert("RGB") for image in reencoded]
    assert group_images([*reencoded, *mirrored, make_photo(1)]).tolist() == [0] * 40 + [1]


def test_perceptual_hash_has_17_bytes():
    hashes = compute_perceptual_hashes(make_thumbnails([make_photo(seed) for seed in range(9)]))
    assert hashes.shape == (9, 17)
    assert hashes.dtype == torch.uint8


def test_format1_spectra_match_mirrored_images():
    thumbnails = make_thumbnails([make_photo(seed) for seed in range(9)])
    spectra = [
        compute_spectrum(to_grayscale(thumbnail), FULL_BOX, 12) for thumbnail in thumbnails[:4]
    ]
    hashes = hash_format1_spectra(torch.tensor(np.stack(spectra)))
    actual = list(iter_hash_matches(thumbnails.flip(3), hashes))
    assert actual == [(index, index) for index in range(4)]


def test_reference_search_pairs_altered_images_only_with_their_originals():
    rng = random.Random(0)
    originals = [make_photo(seed) for seed in range(60)]
    crops = [crop_image(image, rng) for image in originals[:6]]
    screenshots = [make_screenshot(image, rng) for image in originals[6:9]]
    unrelated_images = [make_photo(seed) for seed in range(100, 110)]
    references = make_thumbnails(originals)
    queries = make_thumbnails(crops + screenshots + unrelated_images)
    descriptors = torch.stack([compute_descriptor(thumbnail) for thumbnail in references])
    actual = find_reference_duplicates(
        len(queries), lambda indices: queries[list(indices)], descriptors, references.__getitem__
    )
    assert actual == {(index, index) for index in range(9)}
