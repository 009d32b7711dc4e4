"""Spatial pyramid pooling and RoIAlign."""

import math
from fractions import Fraction

import pytest
import torch
from torchvision.ops import roi_align

from cois_lightning.errors import UserError
from cois_lightning.models.detectors.roi_align import RoIAlign
from cois_lightning.models.pooling import PyramidPooling
from cois_lightning.structures import Regions

IMAGE_SIZE = 224
EDGE_CASE_BOXES = [
    [0, 0, 224, 224],
    [223, 223, 224, 224],
    [0, 0, 1, 1],
    [224, 224, 224, 224],
    [16, 32, 48, 144],
    [100, 0, 101, 224],
    [80, 80, 80, 80],
    [0, 208, 224, 224],
]


def make_regions(boxes, scores=None):
    """Return `Regions` for boxes in relative coordinates; `scores` defaults to ones."""
    boxes = torch.as_tensor(boxes).float()
    scores = torch.ones(boxes.shape[:2]) if scores is None else torch.tensor(scores)
    return Regions(boxes, scores, scores.long())


def project_interval(start_pixel, end_pixel, cell_count):
    """Return the non-empty slice of feature map cells that covers a pixel interval."""
    start = min(math.floor(Fraction(start_pixel * cell_count, IMAGE_SIZE)), cell_count - 1)
    end = math.ceil(Fraction(end_pixel * cell_count, IMAGE_SIZE))
    return slice(start, max(end, start + 1))


def split_into_bins(length, bin_count):
    """Return `bin_count` slices, rounded outward, that cover `length` cells."""
    bin_size = Fraction(length, bin_count)
    return [
        slice(math.floor(index * bin_size), math.ceil((index + 1) * bin_size))
        for index in range(bin_count)
    ]


def compute_reference_pooling(feature_map, box, grids):
    """Evaluate COIS's equations 6 and 7 in exact arithmetic, for a box in integer pixels."""
    _, height, width = feature_map.shape
    x1, y1, x2, y2 = box
    region = feature_map[:, project_interval(y1, y2, height), project_interval(x1, x2, width)]
    return sum(
        region[:, rows, columns].amax(dim=(1, 2))
        for bin_count in grids
        for rows in split_into_bins(region.shape[1], bin_count)
        for columns in split_into_bins(region.shape[2], bin_count)
    )


def test_pyramid_pooling_matches_worked_example():
    feature_maps = torch.arange(36.0).view(1, 1, 6, 6)
    sum_3x3 = 7 + 9 + 11 + 19 + 21 + 23 + 31 + 33 + 35
    sum_2x2 = 14 + 17 + 32 + 35
    actual = PyramidPooling()(feature_maps, make_regions([[[0, 0, 1, 1]]]))
    assert actual.item() == sum_3x3 + sum_2x2 + 35


@pytest.mark.parametrize("grids", [(3, 2, 1), (1,), (2,), (3,), (7, 5)])
@pytest.mark.parametrize("map_shape", [(14, 14), (13, 9), (1, 1)])
def test_pyramid_pooling_matches_equations_on_random_and_edge_case_boxes(grids, map_shape):
    torch.manual_seed(0)
    # Mostly negative, so that a zero from an empty bin would change a maximum.
    feature_maps = torch.randn(2, 3, *map_shape) - 2
    random_boxes = torch.randint(IMAGE_SIZE + 1, (2, 30, 2, 2)).sort(dim=2).values.flatten(2)
    boxes = torch.cat([torch.tensor(EDGE_CASE_BOXES).expand(2, -1, 4), random_boxes], dim=1)
    expected = [
        torch.stack([compute_reference_pooling(feature_map, box, grids) for box in image_boxes])
        for feature_map, image_boxes in zip(feature_maps, boxes.tolist(), strict=True)
    ]
    actual = PyramidPooling(grids)(feature_maps, make_regions(boxes / IMAGE_SIZE))
    torch.testing.assert_close(actual, torch.stack(expected))


def test_absent_regions_pool_to_zero_with_and_without_autocast():
    feature_maps = torch.rand(1, 4, 14, 14) + 1
    regions = make_regions([[[0, 0, 0.5, 1], [0, 0, 0, 0]]], [[0.9, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        pooled = PyramidPooling()(feature_maps, regions)
    assert torch.equal(pooled, PyramidPooling()(feature_maps, regions))
    assert (pooled[0, 0] > 14).all()
    assert (pooled[0, 1] == 0).all()


@pytest.mark.parametrize("grids", [[], [0], [1.5], 3])
def test_invalid_grids_are_rejected(grids):
    with pytest.raises(UserError, match="list of sizes"):
        PyramidPooling(grids)


def test_roi_align_matches_torchvision():
    torch.manual_seed(0)
    feature_maps = torch.randn(3, 5, 14, 14)
    boxes = torch.rand(3, 9, 2, 2).sort(dim=2).values.flatten(2)
    pixel_boxes = list(IMAGE_SIZE * boxes)
    expected = roi_align(feature_maps, pixel_boxes, 7, 1 / 16, sampling_ratio=2, aligned=True)
    torch.testing.assert_close(RoIAlign(7)(feature_maps, boxes), expected, atol=1e-4, rtol=0)
