"""The variables of a formula that depend on an image's label: class indicators, and `label`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cois_lightning.analysis.estimation import PrevalenceAnalysis
from cois_lightning.analysis.regression.expressions import Reference
from cois_lightning.evaluation.ppi import PPISample
from cois_lightning.storage.cell_text import normalize_column_name

NUMERIC_LABEL = "label"
"""The name, in a formula, of a rating or of an ordered class's value."""

_RATING_GRID_SIZE = 5  # the ratings that are tried for a skipped image
_MIN_WEIGHT = 1e-12


class LabelRecords(NamedTuple):
    """Possible labels of some rows, with their probabilities.

    Attributes:
        rows: Each record's row index, `(records,)`.
        values: The value of each of `LabelVariables.references`, `(records, references)`.
        weights: The probabilities, which sum to 1 for each row, `(records,)`.
    """

    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray


class LabelVariables:
    """Encodes labels and predictions as the variables that a formula uses.

    Args:
        prevalence: The validated labels and the model's predictions.
        sample: The sample of `prevalence`.
        references: All names in the formula.

    Attributes:
        names: The names that a formula may use.
        references: Those of the formula's references that depend on the label.
    """

    def __init__(
        self, prevalence: PrevalenceAnalysis, sample: PPISample, references: Sequence[Reference]
    ) -> None:
        """Resolve the names, and merge the classes that the formula doesn't distinguish."""
        self._prevalence = prevalence
        self._sample = sample
        mapping = prevalence.label_mapping
        self._is_rating = not mapping.classes
        indicators = np.eye(len(mapping.classes))
        columns: dict[str, np.ndarray] = {}
        if self._is_rating:
            ratings = np.r_[sample.labels[:, 0], prevalence.skips.offered_values]
            columns[NUMERIC_LABEL] = np.linspace(ratings.min(), ratings.max(), _RATING_GRID_SIZE)
        elif mapping.class_values is not None:
            columns[NUMERIC_LABEL] = mapping.class_values
        if mapping.probabilities is not None:  # the model's names are valid too
            columns |= dict(zip(mapping.model_classes, indicators, strict=True))
        columns |= dict(zip(mapping.classes, indicators, strict=True))
        columns = {normalize_column_name(name): column for name, column in columns.items()}

        self.names = sorted(columns, key=lambda name: name == NUMERIC_LABEL)
        self.references = [
            reference
            for reference in references
            if normalize_column_name(reference.name) in columns
        ]
        used_columns = [columns[normalize_column_name(name)] for name, _ in self.references]
        # Each distinct combination of values is a pattern, `(patterns, references)`.
        self._patterns, self._class_patterns = np.unique(
            np.column_stack(used_columns or [np.zeros(1)]), axis=0, return_inverse=True
        )

    def encode_predictions(self, row_images: np.ndarray) -> LabelRecords:
        """Encode the model's probabilities for all rows, whose images are `row_images`."""
        predictions = self._sample.predictions
        if self._is_rating:
            predictions = predictions.clip(self._patterns.min(), self._patterns.max())
        else:  # a ridge regression's estimates need not be probabilities
            predictions = predictions.clip(_MIN_WEIGHT)
            predictions /= predictions.sum(axis=1, keepdims=True)
        return self._encode(np.arange(len(row_images)), predictions[row_images])

    def encode_labels(self, row_images: np.ndarray) -> LabelRecords:
        """Encode the labels of the rows whose image, in `row_images`, has one."""
        label_indices = np.full(len(self._sample.predictions), -1)
        label_indices[self._sample.labeled_indices] = np.arange(len(self._sample.labels))
        rows = np.flatnonzero(label_indices[row_images] >= 0)
        records = self._encode(rows, self._sample.labels[label_indices[row_images[rows]]])
        return LabelRecords(*(array[records.weights > 0] for array in records))

    def encode_possible_labels(self, rows: np.ndarray) -> list[LabelRecords]:
        """Give all of `rows` the same label, once for each label that the formula distinguishes."""
        return [
            LabelRecords(rows, np.tile(pattern, (len(rows), 1)), np.ones(len(rows)))
            for pattern in self._patterns
        ]

    def encode_predicted_classes(self, row_images: np.ndarray) -> LabelRecords | None:
        """Encode the `prediction` column for all rows, whose images are `row_images`.

        The result is None if the model's classes don't correspond to those of the labels.
        """
        images = self._prevalence.images
        mapping = self._prevalence.label_mapping
        rows = np.arange(len(row_images))
        if self._is_rating and not images.classes:
            return self._encode(rows, images.score[row_images, None])
        if self._is_rating or mapping.probabilities is None:
            return None
        patterns = self._class_patterns[mapping.predicted[row_images]]
        return LabelRecords(rows, self._patterns[patterns], np.ones(len(rows)))

    def _encode(self, rows: np.ndarray, labels: np.ndarray) -> LabelRecords:
        """Encode `(rows, classes)` probabilities, or `(rows, 1)` ratings, of `rows`."""
        if self._is_rating:
            return LabelRecords(rows, np.tile(labels, len(self.references)), np.ones(len(rows)))
        pattern_count = len(self._patterns)
        weights = labels @ np.eye(pattern_count)[self._class_patterns]
        values = np.repeat(self._patterns, len(rows), axis=0)
        return LabelRecords(np.tile(rows, pattern_count), values, weights.T.ravel())
