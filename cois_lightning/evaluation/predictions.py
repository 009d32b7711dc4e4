"""A model's predictions for labeled images, their metrics, and the file `predictions.csv`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from cois_lightning.errors import UserError
from cois_lightning.evaluation.metrics import (
    ResampledMetrics,
    average_defined_values,
    average_over_folds,
    compute_auc,
    compute_class_metrics,
    compute_correlations,
    compute_regression_errors,
    to_scalars,
)
from cois_lightning.storage.cell_text import normalize_column_name
from cois_lightning.storage.csv_writer import write_csv_rows
from cois_lightning.storage.records import Records, read_columns

POLARITIES = ("negative", "positive")
"""The class names of binary sentiment, in order of their indices."""

_REQUIRED_COLUMNS = ("image", "fold", "label", "prediction")
_GROUP_COLUMN = "group"
_PROBABILITY_PREFIX = "p_"
_MACRO_METRICS = ("balanced_accuracy", "macro_f1", "auc")


class _PredictionTable:
    """The base of dataclasses whose array fields are columns, with one row per image and fold."""

    images: np.ndarray
    folds: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None

    def compute_weighted_metrics(
        self, weights: np.ndarray, prior: Any = (0, 0)
    ) -> ResampledMetrics:
        """Compute the metrics of all rows as one fold, under each column of `weights`.

        Args:
            weights: `(rows, resamples)`.
            prior: The weights of pseudo-observations; see `compute_class_metrics`.

        Returns:
            Each metric's values: `(resamples,)`, or `(classes, resamples)` if it is per class.
        """
        raise NotImplementedError

    def compute_metrics(self) -> dict[str, Any]:
        """Compute each metric's mean over the folds.

        Returns:
            The metrics by name. One that is undefined is None.
        """
        fold_metrics = [
            fold.compute_weighted_metrics(fold._make_unit_weights())
            for fold in self.split_by_fold().values()
        ]
        return to_scalars(average_over_folds(fold_metrics))

    def assign_expected_classes(self, dataset_labels: np.ndarray) -> Self:
        """Record which classes occur in the dataset that these rows are a subset of.

        Args:
            dataset_labels: The labels of the full dataset, `(images,)`.

        Returns:
            A copy with those classes. Ratings have no classes, and are returned unchanged.
        """
        return self

    def assign_votes(self, votes: np.ndarray) -> Self:
        """Attach each row's vote distribution.

        Args:
            votes: The fraction of the raters who chose each class, `(rows, classes)`.

        Returns:
            A copy with the votes. Ratings have no classes, and are returned unchanged.
        """
        return self

    def assign_groups(self: Any, groups: Mapping[str, str]) -> Any:
        """Attach each row's group name.

        Args:
            groups: The group name of each image that has one.

        Returns:
            A copy with the `groups` column, which is None if the mapping is empty.
        """
        group_names = [groups.get(image, "") for image in self.images.tolist()]
        return replace(self, groups=np.array(group_names) if groups else None)

    def split_by_fold(self) -> dict[int, Self]:
        """Split the rows by fold.

        Returns:
            Each fold's rows by its number, in ascending order.
        """
        return {int(fold): self.select_rows(self.folds == fold) for fold in np.unique(self.folds)}

    def select_rows(self: Any, rows: np.ndarray) -> Any:
        """Select or reorder rows.

        Args:
            rows: A boolean mask, `(rows,)`, or row indices.

        Returns:
            A copy with only those rows.
        """
        columns = {name: column[rows] for name, column in self._get_columns().items()}
        return replace(self, **columns)

    def concatenate(self: Any, *others: Any) -> Any:
        """Concatenate tables of the same type.

        Args:
            *others: The tables to append, in order.

        Returns:
            A copy with the rows of all tables. Fields that aren't columns are those of `self`.
        """
        tables = [table._get_columns() for table in (self, *others)]
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return replace(self, **columns)

    def _get_columns(self) -> dict[str, np.ndarray]:
        """Return the fields that are arrays, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _make_unit_weights(self) -> np.ndarray:
        """Return the weights of the point estimate: ones, `(rows, 1)`."""
        return np.ones((len(self.labels), 1))

    def _write_columns(
        self, path: Path, header: Sequence[str], columns: Sequence[np.ndarray]
    ) -> None:
        """Write `columns`, followed by the group column if the dataset has groups."""
        if self.groups is not None:
            header = [*header, _GROUP_COLUMN]
            columns = [*columns, self.groups]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        write_csv_rows(path, [header, *rows])


@dataclass(frozen=True)
class Predictions(_PredictionTable):
    """A classifier's probabilities and the true labels, with one row per image and fold.

    Attributes:
        classes: The class names.
        images: Each row's image name, `(rows,)`.
        folds: Each row's fold number, `(rows,)`.
        labels: The true labels as indices into `classes`, `(rows,)`.
        probabilities: `(rows, classes)`.
        has_probabilities: False if `probabilities` only encodes each prediction as a one-hot
            vector. AUC is then undefined.
        expected_classes: The classes that occur in the full dataset.
        groups: Each row's group name, or "" for an image in no group, `(rows,)`. It is None if the
            dataset has no groups.
        votes: The fraction of the raters who chose each class, `(rows, classes)`, if known.
            `predictions.csv` does not store it.
    """

    classes: Sequence[str]
    images: np.ndarray
    folds: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    has_probabilities: bool = True
    expected_classes: Sequence[str] = ()
    groups: np.ndarray | None = None
    votes: np.ndarray | None = None

    @property
    def label_names(self) -> np.ndarray:
        """The name of each row's true class, `(rows,)`."""
        return np.array(self.classes)[self.labels]

    @property
    def predicted(self) -> np.ndarray:
        """The index of each row's most probable class, `(rows,)`."""
        return self.probabilities.argmax(axis=1)

    @property
    def absent_classes(self) -> list[str]:
        """The expected classes that no row is labeled with, sorted."""
        present_classes = {self.classes[index] for index in np.unique(self.labels)}
        return sorted(set(self.expected_classes) - present_classes)

    def assign_expected_classes(self, dataset_labels: np.ndarray) -> Self:
        """Return a copy whose `expected_classes` are those that occur in `dataset_labels`."""
        class_names = [self.classes[index] for index in np.unique(dataset_labels)]
        return replace(self, expected_classes=class_names)

    def assign_votes(self, votes: np.ndarray) -> Self:
        """Return a copy with the column `votes`, `(rows, classes)`."""
        return replace(self, votes=votes)

    def compute_weighted_metrics(
        self, weights: np.ndarray, prior: Any = (0, 0)
    ) -> ResampledMetrics:
        """Compute the weighted accuracy, and each class's recall, F1 and one-vs-rest AUC."""
        class_count = len(self.classes)
        metrics = compute_class_metrics(self.labels, self.predicted, class_count, weights, prior)
        metrics["auc"] = np.array(list(self._compute_class_aucs(weights).values()))
        return metrics

    def compute_metrics(self) -> dict[str, Any]:
        """Compute each metric's mean over the folds.

        Returns:
            "accuracy", "balanced_accuracy", "macro_f1", "auc", and "auc_per_class" by class name.
            The means over classes are None if only one class occurs, or if an expected class is
            absent, since omitting it could only inflate them.
        """
        folds = self.split_by_fold().values()
        fold_aucs = [
            to_scalars(fold._compute_class_aucs(fold._make_unit_weights())) for fold in folds
        ]
        metrics = super().compute_metrics()
        metrics["auc_per_class"] = average_defined_values(fold_aucs)
        if self.absent_classes or len(np.unique(self.labels)) < 2:
            metrics |= dict.fromkeys(_MACRO_METRICS)
        return metrics

    def compute_baseline_metrics(self, train_labels: np.ndarray) -> dict[str, float]:
        """Evaluate the baseline that always predicts the majority class.

        Args:
            train_labels: The class indices from which the majority class is taken, `(images,)`.

        Returns:
            The baseline's accuracy on these rows, as "majority_accuracy".
        """
        majority_class = np.bincount(train_labels).argmax()
        return {"majority_accuracy": float((self.labels == majority_class).mean())}

    def compute_class_details(self) -> dict[str, Any]:
        """Compute the entries of `metrics.json` that describe the classes.

        Returns:
            "classes", "absent_classes" and "confusion": a matrix of counts with a row for each true
            class and a column for each predicted class.
        """
        class_count = len(self.classes)
        counts = np.bincount(self.labels * class_count + self.predicted, minlength=class_count**2)
        return {
            "classes": list(self.classes),
            "confusion": counts.reshape(class_count, class_count).tolist(),
            "absent_classes": self.absent_classes,
        }

    def rank_errors(self) -> np.ndarray:
        """Rank the misclassified rows.

        Returns:
            Their indices, the most confident prediction first.
        """
        row_indices = (-self.probabilities.max(axis=1)).argsort(kind="stable")
        is_misclassified = self.predicted != self.labels
        return row_indices[is_misclassified[row_indices]]

    def describe_row(self, row_index: int) -> str:
        """Describe one row, for a thumbnail's caption.

        Args:
            row_index: The index of the row.

        Returns:
            Its label, and its prediction with the probability.
        """
        probabilities = self.probabilities[row_index]
        label = self.classes[self.labels[row_index]]
        prediction = self.classes[probabilities.argmax()]
        return f"labelled {label}, predicted {prediction} ({probabilities.max():.0%})"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the `predictions.csv` of a classification run.

        Args:
            path: A file that `write` wrote.

        Returns:
            The predictions, with the classes that the `p_` columns name.

        Raises:
            UserError: If the file has no rows, lacks a column, or has a cell that can't be parsed.
        """
        table = _read_table(path)
        classes = tuple(
            name.removeprefix(_PROBABILITY_PREFIX)
            for name in table.header
            if name.startswith(_PROBABILITY_PREFIX)
        )
        columns = [normalize_column_name(_PROBABILITY_PREFIX + name) for name in classes]

        def get_class_index(class_name: str) -> int:
            """Return the index of the probability column of `class_name`."""
            return columns.index(normalize_column_name(_PROBABILITY_PREFIX + class_name))

        labels = np.array(table.parse_column("label", get_class_index))
        probabilities = np.array([table.parse_column(column, np.float32) for column in columns]).T
        images = np.array(table.parse_column("image", str))
        folds = np.array(table.parse_column("fold", int))
        return cls(classes, images, folds, labels, probabilities, groups=_read_groups(table))

    def write(self, path: Path) -> None:
        """Write a CSV file with the columns image, fold, label, prediction and `p_CLASS`.

        Args:
            path: The output file. It also gets a column "group" if the dataset has groups.
        """
        header = [*_REQUIRED_COLUMNS, *(_PROBABILITY_PREFIX + name for name in self.classes)]
        predicted_names = np.array(self.classes)[self.predicted]
        # Nine digits round-trip a float32, so that the file reproduces the run's metrics.
        probability_columns = np.char.mod("%.9g", self.probabilities).T
        columns = (self.images, self.folds, self.label_names, predicted_names, *probability_columns)
        self._write_columns(path, header, columns)

    def _compute_class_aucs(self, weights: np.ndarray) -> ResampledMetrics:
        """Return each class's one-vs-rest AUC by its name, `(resamples,)`.

        It is NaN without `has_probabilities`, or if the class has all rows or none.
        """
        aucs = {}
        for class_index, name in enumerate(self.classes):
            # Without probabilities no image counts as positive, which leaves the AUC undefined.
            is_positive = (self.labels == class_index) & self.has_probabilities
            aucs[name] = compute_auc(self.probabilities[:, class_index], is_positive, weights)
        return aucs


@dataclass(frozen=True)
class RatingPredictions(_PredictionTable):
    """A regressor's predictions and the true ratings, with one row per image and fold.

    Attributes:
        images: Each row's image name, `(rows,)`.
        folds: Each row's fold number, `(rows,)`.
        labels: The true ratings, `(rows,)`.
        predicted: The predictions, `(rows,)`.
        same_scale: Whether the predictions are on the scale of the labels. Otherwise they are
            scores that only increase with the label, and have correlations but no errors.
        groups: Each row's group name, or "" for an image in no group, `(rows,)`. It is None if the
            dataset has no groups.
    """

    images: np.ndarray
    folds: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    same_scale: bool = True
    groups: np.ndarray | None = None

    @property
    def label_names(self) -> np.ndarray:
        """The labels as the file shows them, which are the ratings themselves, `(rows,)`."""
        return self.labels

    def compute_weighted_metrics(
        self, weights: np.ndarray, prior: Any = (0, 0)
    ) -> ResampledMetrics:
        """Compute the weighted correlations and, with `same_scale`, errors. `prior` is unused."""
        metrics = compute_correlations(self.labels, self.predicted, weights)
        if self.same_scale:
            metrics |= compute_regression_errors(self.labels, self.predicted, weights)
        return metrics

    def compute_baseline_metrics(self, train_labels: np.ndarray) -> dict[str, float]:
        """Evaluate the baseline that always predicts the mean rating.

        Args:
            train_labels: The ratings from which the mean is taken, `(images,)`.

        Returns:
            The baseline's errors on these rows, with "constant_" before each metric's name.
        """
        baseline = replace(self, predicted=np.full_like(self.labels, train_labels.mean()))
        metrics = baseline.compute_metrics()
        return {f"constant_{name}": metrics[name] for name in metrics if name.endswith("error")}

    def compute_class_details(self) -> dict[str, Any]:
        """Return an empty dict, since ratings have no classes."""
        return {}

    def rank_errors(self) -> np.ndarray:
        """Rank all rows by absolute error, between z-scores if the scales differ.

        Returns:
            The row indices, the largest error first.
        """
        if self.same_scale:
            residuals = self.predicted - self.labels
        else:
            residuals = _standardize(self.predicted) - _standardize(self.labels)
        return (-abs(residuals)).argsort(kind="stable")

    def describe_row(self, row_index: int) -> str:
        """Describe one row, for a thumbnail's caption.

        Args:
            row_index: The index of the row.

        Returns:
            Its label and its prediction.
        """
        verb = "predicted" if self.same_scale else "scored"
        return f"labelled {self.labels[row_index]:.4g}, {verb} {self.predicted[row_index]:.4g}"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the `predictions.csv` of a regression run.

        Args:
            path: A file that `write` wrote.

        Returns:
            The predictions. The file doesn't record `same_scale`, which is therefore True.

        Raises:
            UserError: If the file has no rows, lacks a column, or has a cell that can't be parsed.
        """
        table = _read_table(path)
        images = np.array(table.parse_column("image", str))
        folds = np.array(table.parse_column("fold", int))
        labels = np.array(table.parse_column("label", np.float32))
        predicted = np.array(table.parse_column("prediction", np.float32))
        return cls(images, folds, labels, predicted, groups=_read_groups(table))

    def write(self, path: Path) -> None:
        """Write a CSV file with the columns image, fold, label and prediction.

        Args:
            path: The output file. It also gets a column "group" if the dataset has groups.
        """
        # Converted through text, a float32 of 6.1 stays 6.1 and doesn't become 6.0999999.
        labels = self.labels.astype(str).astype(float)
        predicted = self.predicted.astype(str).astype(float)
        self._write_columns(path, _REQUIRED_COLUMNS, (self.images, self.folds, labels, predicted))


AnyPredictions = Predictions | RatingPredictions
"""The predictions of a classification run or of a regression run."""


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return the z-scores of `values`, or zeros if they are constant."""
    return (values - values.mean()) / (values.std() or 1)


def _read_table(path: Path) -> Records:
    """Read a predictions file, and check that it has rows and the required columns."""
    table = read_columns(path, *_REQUIRED_COLUMNS)
    if not table.rows:
        raise UserError(f"{path} holds no predictions. Use the file as the run wrote it.")
    return table


def _read_groups(table: Records) -> np.ndarray | None:
    """Return each row's group name, or None if `table` has no group column."""
    if _GROUP_COLUMN not in table.columns:
        return None
    return np.array(table.parse_column(_GROUP_COLUMN, str))
