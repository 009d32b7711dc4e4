"""Aggregate each image's annotations into the targets of a dataset."""

import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.labels.annotations import AnnotatedImage, Annotation
from cois_lightning.data.labels.label_scale import LabelScale, pad_with_nan
from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import parse_number
from cois_lightning.targets import RatingTargets, Targets

log = logging.getLogger(__name__)

_MIN_RATING_BINS = 2
_MAX_RATING_BINS = 5
_MIN_IMAGES_PER_BIN = 20


def aggregate_labels(
    root: Path,
    annotated_images: Mapping[str, AnnotatedImage],
    exclusion_reasons: dict[str, str],
    **scale_options: Any,
) -> ImageDataset:
    """Build a dataset from the annotations of its images.

    An image's label is its consensus if it has one, and otherwise the majority class or the mean
    rating of its annotations.

    Args:
        root: The directory of the images.
        annotated_images: The annotations, by image path relative to `root`.
        exclusion_reasons: Why each excluded image is excluded. Images without a usable label are
            added in place.
        **scale_options: Keyword arguments of `LabelScale.infer`.

    Returns:
        The labeled images, sorted by path.

    Raises:
        UserError: If no image has a usable label, or the labels fit no scale.
    """
    annotations = [
        annotation
        for annotated in annotated_images.values()
        for annotation in annotated.all_annotations
    ]
    if not annotations:
        raise UserError(f"None of the images in {root} has a label.")
    scale = LabelScale.infer(annotations, **scale_options)
    log.info("The labels are read as %s.", scale)

    images = []
    rater_values = []  # for each image, the class index or rating from each rater
    deciding_values = []  # for each image, the values from which its label is computed
    for image, annotated in sorted(annotated_images.items()):
        consensus = scale.encode_annotations([annotated.consensus] if annotated.consensus else [])
        values = scale.encode_annotations(list(annotated.annotations.values())) or consensus
        if values:
            images.append(image)
            rater_values.append(values)
            deciding_values.append(consensus or values)
        elif annotated.all_annotations:
            exclusion_reasons[image] = "is neither positive nor negative"
        else:
            exclusion_reasons[image] = "has no label"
    if not images:
        raise UserError(f"None of the images in {root} is positive or negative.")

    if scale.classes:
        targets = _make_class_targets(scale, images, deciding_values, rater_values)
    else:
        targets = _make_rating_targets(deciding_values)
    if _has_several_raters(rater_values):
        targets = replace(targets, annotations=torch.from_numpy(pad_with_nan(rater_values)).float())
    return ImageDataset(root, images, targets, user_supplied=True, excluded=exclusion_reasons)


def aggregate_vote_counts(
    root: Path,
    annotated_images: Mapping[str, AnnotatedImage],
    exclusion_reasons: dict[str, str],
    vote_columns: list[str],
    **scale_options: Any,
) -> ImageDataset:
    """Build a dataset from a table that has one column of votes per class.

    Args:
        root: The directory of the images.
        annotated_images: By image path relative to `root`, the cells of `vote_columns`. A cell is
            a number, a fraction or a percentage of the image's votes.
        exclusion_reasons: Why each excluded image is excluded. Images without votes are added in
            place.
        vote_columns: The columns, each named after its class.
        **scale_options: Keyword arguments of `LabelScale.infer`.

    Returns:
        The images that have votes, sorted by path, with majority labels and vote fractions.

    Raises:
        UserError: If a cell is not a non-negative number, or no image has a vote.
    """
    class_annotations = [Annotation(column, "data.vote_columns") for column in vote_columns]
    scale = LabelScale.infer(class_annotations, **scale_options)
    log.info("The votes are for %s.", scale)

    counts_by_image = {}
    for image, annotated in sorted(annotated_images.items()):
        counts = _count_votes(annotated, scale)
        if counts.any():
            counts_by_image[image] = counts
        else:
            exclusion_reasons[image] = "has no votes"
    if not counts_by_image:
        raise UserError(f"None of the images in {root} has a vote.")

    labels = []
    for image, counts in counts_by_image.items():
        top_classes = np.flatnonzero(counts == counts.max()).tolist()
        labels.append(_select_majority_class(image, top_classes, scale.ordered))
    vote_fractions = np.array([counts / counts.sum() for counts in counts_by_image.values()])
    targets = Targets(
        scale.classes, torch.tensor(labels), scale.ordered, torch.from_numpy(vote_fractions).float()
    )
    return ImageDataset(
        root, list(counts_by_image), targets, user_supplied=True, excluded=exclusion_reasons
    )


def _count_votes(annotated: AnnotatedImage, scale: LabelScale) -> np.ndarray:
    """Sum the cells of an image's vote columns by class, `(classes,)`."""
    counts = np.zeros(len(scale.classes))
    for (_, column), (text, location) in annotated.annotations.items():
        count = parse_number(text.removesuffix("%"))
        if count is None or count < 0:
            raise UserError(f"{location}: '{text}' is not a number of votes.")
        if column in scale.values:
            counts[int(scale.values[column])] += count
    return counts


def _has_several_raters(rater_values: list[list[float]]) -> bool:
    """Return whether any image has more than one annotation."""
    return any(len(values) > 1 for values in rater_values)


def _make_class_targets(
    scale: LabelScale,
    images: list[str],
    deciding_values: list[list[float]],
    rater_values: list[list[float]],
) -> Targets:
    """Take majority labels from `deciding_values`, and vote fractions from `rater_values`.

    Both have one list of class indices per image. A list of `deciding_values` is the consensus
    label if there is one. The result has no `votes` unless some image has several raters.
    """
    labels = [
        _select_majority_class(image, class_indices, scale.ordered)
        for image, class_indices in zip(images, deciding_values, strict=True)
    ]
    vote_fractions = None
    if _has_several_raters(rater_values):
        one_hot_votes = pad_with_nan(rater_values)[..., None] == np.arange(len(scale.classes))
        counts = one_hot_votes.sum(axis=1)
        vote_fractions = torch.from_numpy(counts / counts.sum(axis=1, keepdims=True)).float()
    return Targets(scale.classes, torch.tensor(labels), scale.ordered, vote_fractions)


def _select_majority_class(image: str, class_indices: Sequence[float], ordered: bool) -> int:
    """Return the most frequent of `class_indices`.

    If the classes are `ordered`, a tie goes to the one nearest the mean. A hash of `image` breaks
    any remaining tie, so that no class is favored.
    """
    mean = sum(class_indices) / len(class_indices)
    priorities = {}
    for index in class_indices:
        distance = abs(index - mean) if ordered else 0
        priorities[index] = (class_indices.count(index), -distance)
    top_priority = max(priorities.values())
    tied_indices = sorted(index for index in priorities if priorities[index] == top_priority)
    image_hash = zlib.crc32(image.encode(errors="replace"))
    return int(tied_indices[image_hash % len(tied_indices)])


def _make_rating_targets(rater_ratings: list[list[float]]) -> Targets:
    """Average each image's ratings. The labels are quantile bins, which stratify the splits."""
    ratings = np.nanmean(pad_with_nan(rater_ratings), axis=1)
    bin_count = min(max(len(ratings) // _MIN_IMAGES_PER_BIN, _MIN_RATING_BINS), _MAX_RATING_BINS)
    edges = np.quantile(ratings, np.arange(1, bin_count) / bin_count)
    # A rating on an edge goes to the upper bin, unless it is the minimum. This way, ratings that
    # are not all equal fill at least two bins.
    bins = np.searchsorted(edges, ratings, side="right")
    bins = np.where(ratings > ratings.min(), bins, 0)
    used_bins, labels = np.unique(bins, return_inverse=True)
    bin_names = tuple(f"q{number}" for number in range(1, len(used_bins) + 1))
    return RatingTargets(
        bin_names, torch.from_numpy(labels), ordered=True, ratings=torch.tensor(ratings).float()
    )
