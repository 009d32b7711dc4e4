"""Add the predictions of external models, which were trained elsewhere, to a report.

Every external model enters a report through `build_external_runs`. Its sources differ only in the
function that returns the model's predictions for the test images of a run:

- the `built_in.csv` that training leaves in a run directory (`build_builtin_runs`);
- any table of images and predictions (`build_table_runs`);
- a file of `cois predict`, which the `analysis` package reads and checks for training overlap.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cois_lightning.data.resolver.resolution import match_names
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.predictions import POLARITIES, AnyPredictions, Predictions
from cois_lightning.report.metric_specs import (
    DISTRIBUTION_METRIC_TITLES,
    METRIC_TITLES,
    get_custom_metric_names,
)
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.variants import group_by
from cois_lightning.storage.cell_text import normalize_column_name, parse_number
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.records import Records, read_columns

BUILTIN_PREDICTIONS_FILE = "built_in.csv"
BUILTIN_MODEL_TITLE = "the built-in model"

# Entries of metrics.json that do not hold for a subset of the test images.
_FULL_TEST_SET_METRICS = (
    *METRIC_TITLES,
    *DISTRIBUTION_METRIC_TITLES,
    "subsets",
    "agreement",
    "built_in",
)
# Entries of metrics.json that describe the dataset and the split, and hold for any model.
_MODEL_INDEPENDENT_METRICS = (
    "data",
    "data_digest",
    "split",
    "fold_count",
    "test_images",
    "majority_accuracy",
    "excluded_duplicates",
)
_POLARITY_ALIASES = {"0": 0, "-1": 0, "neg": 0, "1": 1, "pos": 1}
_TIE_BREAK_EPSILON = 1e-9
_MAX_LISTED_COLUMNS = 10


class RunMismatchError(Exception):
    """An external model cannot be compared with one run, but may fit others."""


def build_external_runs(
    path: Path,
    name: str,
    runs: Sequence[Run],
    get_predictions: Callable[[Run], AnyPredictions | None],
) -> list[Run]:
    """Represent an external model as one run for each distinct split that it has predictions for.

    If the model has trained on some test images of a split, the others form a new dataset. The
    result then also has a copy of each run on that split, restricted to those images.

    Args:
        path: The file of the model's predictions.
        name: The model's name in the report.
        runs: The runs to compare it with. Runs with shuffled labels are ignored.
        get_predictions: Given a run, returns the model's predictions for the test images that it
            has not trained on, with the run's labels and folds. To skip the run, it returns None
            or raises `RunMismatchError`.

    Returns:
        The runs to add to the report.

    Raises:
        UserError: If all runs are skipped, and at least one with a `RunMismatchError`.
    """
    comparable_runs = [
        run for run in runs if run.has_predictions and not run.metrics.get("shuffled_labels")
    ]
    new_runs = []
    mismatches = []
    for split_runs in group_by(comparable_runs, _get_split_key).values():
        for run in split_runs:
            try:
                predictions = get_predictions(run)
            except RunMismatchError as mismatch:
                mismatches.append(mismatch)
                continue
            if predictions is not None:
                new_runs += _build_split_runs(path, name, predictions, split_runs)
                break
    if mismatches and not new_runs:
        raise UserError(str(mismatches[0]))
    return new_runs


def build_builtin_runs(runs: Sequence[Run]) -> list[Run]:
    """Build report runs for the built-in model, by reading each run's `built_in.csv`.

    Training writes that file, with the built-in model's predictions for the run's test images. Runs
    without it are skipped.

    Args:
        runs: The runs of the report, including those of other external models.

    Returns:
        The runs to add, as from `build_external_runs`. There are none if a scores file has already
        added the built-in model.
    """
    if any(run.metrics["model"] == BUILTIN_MODEL_TITLE for run in runs):
        return []
    return build_external_runs(
        Path(BUILTIN_PREDICTIONS_FILE), BUILTIN_MODEL_TITLE, runs, read_builtin_predictions
    )


def read_builtin_predictions(run: Run) -> Predictions | None:
    """Read the built-in model's predictions from a run's `built_in.csv`.

    Args:
        run: A finished run.

    Returns:
        The predictions for the test images that the built-in model has not trained on, or None if
        the run stored none or the file can't be read.
    """
    if "built_in" in run.metrics:
        with suppress(UserError):  # the run was moved without that file
            return Predictions.read(run.directory / BUILTIN_PREDICTIONS_FILE)
    return None


def build_table_runs(path: Path, runs: Sequence[Run]) -> list[Run]:
    """Compare the predictions of another codebase with the runs whose test images they cover.

    Args:
        path: A table with the columns `image` and `prediction`, and optionally `p_<class>`.
        runs: The runs to compare it with.

    Returns:
        The runs to add, under the file's name.

    Raises:
        UserError: If the table is invalid, or lacks test images of every run.
    """
    table = read_columns(path, "image", "prediction")
    if len({row["image"] for row in table.rows.values()}) < len(table.rows):
        raise UserError(f"{path} lists an image twice. Keep one prediction for each.")
    return build_external_runs(path, path.stem, runs, partial(_parse_table_predictions, table))


def _get_split_key(run: Run) -> Hashable:
    """Return a key that is equal for runs with the same data, test images and folds."""
    return (run.metrics["data_digest"], *run.predictions.images, *run.predictions.folds)


def _build_split_runs(
    path: Path, name: str, predictions: AnyPredictions, split_runs: Sequence[Run]
) -> list[Run]:
    """Return the runs that an external model adds to the report for one split.

    The last is the model's own. If `predictions` omits test images, because the model trained on
    them, a copy of each of `split_runs` that is restricted to the remaining images precedes it.
    """
    overlap_count = len(split_runs[0].predictions.images) - len(predictions.images)
    restricted_runs = []
    if overlap_count:
        restricted_runs = [_restrict_run(run, predictions.images, name) for run in split_runs]
    reference_run = restricted_runs[0] if restricted_runs else split_runs[0]
    external_run = _make_external_run(path, name, predictions, reference_run)
    external_run.metrics["seen_images"] = overlap_count
    return [*restricted_runs, external_run]


def _make_external_run(
    path: Path, name: str, predictions: AnyPredictions, reference_run: Run
) -> Run:
    """Return a run with `predictions`, and with the dataset and the split of `reference_run`."""
    run = copy(reference_run)
    run.is_external = True
    run.directory = path
    run.name = path.name
    run.overrides = {}
    run.objective = None
    run.search = None
    run.search_trials = 0
    run.predictions = predictions
    run.thumbnails = []
    run.history = []
    run.settings = {
        key: value
        for key, value in reference_run.settings.items()
        if key.startswith(("data", "split"))
    }
    inherited_metrics = {
        key: value
        for key, value in reference_run.metrics.items()
        if key in _MODEL_INDEPENDENT_METRICS or key.startswith("constant_")
    }
    run.metrics = inherited_metrics | {"model": name} | _compute_metrics(predictions)
    return run


def _restrict_run(full_run: Run, images: np.ndarray, external_name: str) -> Run:
    """Return a copy of `full_run` that is scored on `images` alone, as a dataset of its own.

    That dataset's title ends in "new to `external_name`".
    """
    full_predictions = full_run.predictions
    run = copy(full_run)
    run.predictions = full_predictions.select_rows(np.isin(full_predictions.images, images))
    run.dataset_title += f", new to {external_name}"
    run.thumbnails = [thumbnail for thumbnail in full_run.thumbnails if thumbnail.image in images]
    custom_metrics = get_custom_metric_names(full_run.metrics)
    metrics = _drop_test_scores(full_run.metrics, custom_metrics)
    if "folds" in metrics:  # model selection still needs their validation scores
        metrics["folds"] = [
            _drop_test_scores(fold_metrics, custom_metrics) for fold_metrics in metrics["folds"]
        ]
    metrics["data_digest"] = compute_digest(metrics["data_digest"], images.tolist())
    metrics["test_images"] = len(images)
    metrics |= _compute_metrics(run.predictions)
    metrics |= run.predictions.compute_baseline_metrics(full_predictions.labels)
    run.metrics = metrics
    return run


def _drop_test_scores(metrics: dict[str, Any], custom_metrics: Sequence[str]) -> dict[str, Any]:
    """Return a copy of `metrics` without the entries that depend on all test images."""
    dropped_keys = {*_FULL_TEST_SET_METRICS, *custom_metrics}
    return {key: value for key, value in metrics.items() if key not in dropped_keys}


def _compute_metrics(predictions: AnyPredictions) -> dict[str, Any]:
    """Return the scores, their intervals and the confusion matrix, as in metrics.json."""
    return (
        {"intervals": compute_confidence_intervals(predictions)}
        | predictions.compute_metrics()
        | predictions.compute_class_details()
    )


def _parse_table_predictions(table: Records, run: Run) -> AnyPredictions:
    """Return the predictions in `table` for the run's test images, in the run's order.

    Raises `RunMismatchError` if a test image is missing, or a cell doesn't fit the run's labels.
    """
    reference = run.predictions
    test_images = reference.images.tolist()
    line_numbers = list(table.rows)
    table_images = [row["image"] for row in table.rows.values()]
    row_indices = dict(zip(test_images, match_names(test_images, table_images), strict=True))
    missing_images = [image for image, index in row_indices.items() if index is None]
    if missing_images:
        raise RunMismatchError(
            f"{table.path} must predict all of a run's test images. "
            f"It lacks {format_truncated_list(missing_images)}."
        )
    test_lines = [line_numbers[index] for index in row_indices.values() if index is not None]
    test_table = replace(table, rows={line: table.rows[line] for line in test_lines})
    try:
        if isinstance(reference, Predictions):
            return _parse_class_predictions(test_table, reference)
        ratings = np.array(test_table.parse_column("prediction", parse_number))
    except UserError as error:  # another run on these images may have the table's kind of label
        raise RunMismatchError(str(error)) from error
    return replace(reference, predicted=ratings)


def _parse_class_predictions(table: Records, reference: Predictions) -> Predictions:
    """Return a copy of `reference` with the predictions of `table`, whose rows are in its order.

    Without `p_<class>` columns, the probabilities are one-hot and `has_probabilities` is False.
    Raises `UserError` if a prediction is not a class, or not the most probable one.
    """
    index_by_name = {
        normalize_column_name(name): index for index, name in enumerate(reference.classes)
    }
    if tuple(reference.classes) == POLARITIES:
        index_by_name |= _POLARITY_ALIASES
    class_indices = table.parse_column(
        "prediction", lambda text: index_by_name.get(normalize_column_name(text).removesuffix(".0"))
    )
    one_hot = np.eye(len(reference.classes))[class_indices]
    probabilities = _parse_probabilities(table, reference.classes)
    if probabilities is None:
        return replace(reference, probabilities=one_hot, has_probabilities=False)
    predicted_probabilities = (probabilities * one_hot).sum(axis=1)
    inconsistent_rows = np.flatnonzero(predicted_probabilities < probabilities.max(axis=1))
    if len(inconsistent_rows):
        line_number = list(table.rows)[inconsistent_rows[0]]
        raise table.make_error(
            line_number, "the prediction isn't the likeliest class. Drop one of them."
        )
    return replace(reference, probabilities=probabilities + _TIE_BREAK_EPSILON * one_hot)


def _parse_probabilities(table: Records, classes: Sequence[str]) -> np.ndarray | None:
    """Return the `p_<class>` columns as an `(images, classes)` array, or None if there are none.

    Of two classes, one column suffices. With more, a missing column raises `UserError`.
    """
    columns = [normalize_column_name(f"p_{name}") for name in classes]
    provided_columns = [column for column in columns if column in table.columns]
    if not provided_columns:
        return None
    if len(columns) > 2 and len(provided_columns) < len(columns):
        column_list = format_truncated_list(columns, _MAX_LISTED_COLUMNS)
        raise UserError(f"{table.path} needs all of the columns {column_list}, or none.")
    values = {
        column: np.array(table.parse_column(column, parse_number)) for column in provided_columns
    }
    complement = 1 - values[provided_columns[0]]  # of two classes, one column suffices
    return np.transpose([values.get(column, complement) for column in columns])
