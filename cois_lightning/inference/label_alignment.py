"""Align a saved model's output space with a dataset that may use other labels."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.evaluation.predictions import (
    POLARITIES,
    AnyPredictions,
    Predictions,
    RatingPredictions,
)
from cois_lightning.storage.cell_text import parse_number
from cois_lightning.targets import OutputSpace, RatingTargets, Targets

log = logging.getLogger(__name__)

_MAX_LISTED_CLASSES = 10


class LabelAlignment:
    """Decides how a model's outputs are compared with a dataset's labels.

    The first of these rules that applies is used:

    1. For an ordered model and other, binary polarity labels, the sign of the score is the class.
    2. If the model has all the dataset's classes, the labels are mapped to them by name.
    3. If both are ratings in the same units, they are compared directly.
    4. If both are ordered, only the correlation of score and label is measured.

    Args:
        output_space: The model's classes or rating range.
        targets: The dataset's labels.
        same_units: Whether a rating of the model is in the units of the dataset's ratings.

    Attributes:
        targets: The dataset's labels, converted to the form in which the model is evaluated.
        build_predictions: Takes the image names `(images,)`, the fold number, the values of
            `targets` `(images,)` and the logits `(images, classes)`, and returns the predictions
            from which metrics are computed.

    Raises:
        UserError: If no rule applies.
    """

    def __init__(
        self, output_space: OutputSpace, targets: Targets, same_units: bool = True
    ) -> None:
        is_polarity_model = tuple(output_space.classes) == POLARITIES
        if _is_negation_pair(targets) and targets.ordered and is_polarity_model:
            log.info("The classes %s and %s count as negative and positive.", *targets.classes)
            targets = replace(targets, classes=POLARITIES)
        self._output_space = output_space
        self.targets = targets
        self.build_predictions: Callable[[np.ndarray, int, Tensor, Tensor], AnyPredictions]
        self.build_predictions = output_space.build_predictions

        model_classes = set(output_space.classes)
        dataset_classes = get_dataset_classes(targets)
        has_polarity_labels = dataset_classes == set(POLARITIES)
        if output_space.ordered and has_polarity_labels and model_classes != dataset_classes:
            log.info("The upper half of the model's scale counts as positive.")
            self.targets = _remap_classes(targets, list(POLARITIES), ordered=True)
            self.build_predictions = self._build_polarity_predictions
        elif dataset_classes and dataset_classes <= model_classes:
            self.targets = _remap_classes(targets, output_space.classes, output_space.ordered)
        elif not (output_space.ordered and targets.ordered):
            label_names = list(targets.classes) if dataset_classes else []
            raise UserError(_format_mismatch_error(output_space, label_names))
        elif model_classes or dataset_classes or not same_units:
            log.info("The labels aren't on the model's scale, so only correlation is measured.")
            if dataset_classes:
                self.targets = _convert_to_ratings(targets)
            self.build_predictions = self._build_score_ratings

    def _build_polarity_predictions(
        self, images: np.ndarray, fold: int, labels: Tensor, logits: Tensor
    ) -> AnyPredictions:
        """Map the score from -1 to 1 linearly to the probabilities of negative and positive."""
        signed_scores = self._output_space.compute_score(logits)[:, None] * torch.tensor([-1, 1])
        probabilities = (1 + signed_scores).numpy() / 2
        folds = np.full(len(images), fold)
        return Predictions(POLARITIES, images, folds, labels.numpy(), probabilities)

    def _build_score_ratings(
        self, images: np.ndarray, fold: int, ratings: Tensor, logits: Tensor
    ) -> AnyPredictions:
        """Use the score as a predicted rating whose units differ from those of `ratings`."""
        scores = self._output_space.compute_score(logits).numpy()
        folds = np.full(len(images), fold)
        return RatingPredictions(images, folds, ratings.numpy(), scores, same_scale=False)


def get_dataset_classes(targets: Targets) -> set[str]:
    """Return the class names of a dataset.

    Args:
        targets: The dataset's labels.

    Returns:
        The names. The set is empty for ratings, whose `classes` are only stratification bins.
    """
    return set(targets.make_output_space(np.arange(1)).classes)


def _is_negation_pair(targets: Targets) -> bool:
    """Return whether the classes are a concept and its negation, such as "not calm" and "calm"."""
    classes = targets.classes
    return len(classes) == 2 and any(f"not {name}" in classes for name in classes)


def _remap_classes(targets: Targets, classes: list[str], ordered: bool) -> Targets:
    """Return `targets` with its labels, votes and annotations as indices into `classes`."""
    class_indices = torch.tensor([classes.index(name) for name in targets.classes])
    annotations = _remap_annotations(targets.annotations, class_indices)
    votes = targets.votes
    if votes is not None:
        votes = votes.new_zeros(len(votes), len(classes)).index_add(1, class_indices, votes)
    return Targets(tuple(classes), class_indices[targets.labels], ordered, votes, annotations)


def _convert_to_ratings(targets: Targets) -> Targets:
    """Convert ordered classes to numeric ratings.

    A class's rating is its name if the names are ascending numbers, and otherwise its rank from 1.
    """
    class_count = len(targets.classes)
    numeric_names = [value for value in map(parse_number, targets.classes) if value is not None]
    is_numeric = len(numeric_names) == class_count and numeric_names == sorted(numeric_names)
    class_ratings = torch.tensor(numeric_names if is_numeric else range(1, class_count + 1)).float()
    return RatingTargets(
        targets.classes,
        targets.labels,
        ordered=True,
        annotations=_remap_annotations(targets.annotations, class_ratings),
        ratings=class_ratings[targets.labels],
    )


def _remap_annotations(annotations: Tensor | None, class_values: Tensor) -> Tensor | None:
    """Replace each class index in `(images, raters)` by its entry of `class_values`. NaN stays.

    The result is None if `annotations` is.
    """
    if annotations is None:
        return None
    class_indices = annotations.nan_to_num().long()
    return torch.where(annotations.isnan(), annotations, class_values[class_indices])


def _format_mismatch_error(output_space: OutputSpace, label_names: list[str]) -> str:
    """Return the error message for labels that can't be aligned with `output_space`."""
    model_outputs = format_truncated_list(output_space.classes, _MAX_LISTED_CLASSES) or "a rating"
    dataset_labels = format_truncated_list(label_names, _MAX_LISTED_CLASSES) or "a rating"
    if output_space.ordered:
        remedy = (
            "Map emotions to negative and positive with data.polarity=true, or put levels in order "
            "with data.classes=[low,mid,high]."
        )
    else:
        remedy = "Its classes have no order, so each class of the dataset must be one of them."
    return (
        f"The model predicts {model_outputs}, and the dataset is labelled with {dataset_labels}. "
        f"{remedy}"
    )
