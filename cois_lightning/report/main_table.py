"""The main table of a report: methods by datasets."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cois_lightning.errors import format_count, format_truncated_list
from cois_lightning.report.dataset_groups import DatasetGroup
from cois_lightning.report.method_identity import Method
from cois_lightning.report.metric_specs import MetricSpec, get_column_title, get_metric_title
from cois_lightning.report.published_results import PUBLISHED_RESULTS
from cois_lightning.report.table_model import Cell, ReportTable, Row
from cois_lightning.report.variants import Variant

_CHANCE_AUC = 0.5
_CONSTANT_BASELINE_METRICS = {
    "accuracy": "majority_accuracy",
    "mean_absolute_error": "constant_mean_absolute_error",
}


def build_main_table(datasets: Sequence[DatasetGroup]) -> ReportTable:
    """Build the table of each method's best variant on each dataset.

    Args:
        datasets: The groups of runs. Each gets a column for each of its two headline metrics.

    Returns:
        The table, with the measured methods, the constant baselines and the published results.
    """
    metric_specs = dict.fromkeys(dataset.metric_spec for dataset in datasets)
    rows = [
        *_make_measured_rows(datasets),
        *(_make_constant_baseline_row(datasets, metric_spec) for metric_spec in metric_specs),
        *_make_published_rows(datasets),
    ]
    columns = [
        f"{dataset.title} {get_column_title(metric)}" for dataset, metric in _list_columns(datasets)
    ]
    notes = _make_notes(datasets, rows)
    return ReportTable("results", "", ["method", "trained layers"], columns, rows, notes)


def make_score_cell(variant: Variant | None, metric: str) -> Cell:
    """Format a variant's mean test score with its confidence interval.

    Args:
        variant: The variant, or None for a method that was not run on the dataset.
        metric: The name of a test metric.

    Returns:
        The cell, which is empty if there is no score.
    """
    if variant is None:
        return Cell()
    return Cell.from_metric(variant.compute_mean(metric), metric, variant.compute_interval(metric))


def describe_searches(dataset: DatasetGroup) -> Iterator[str]:
    """Yield a note for each method of `dataset` whose settings a search selected."""
    for method, variant in dataset.best_variants.items():
        trial_count = dataset.count_trials(method)
        if not trial_count:
            continue
        selection = (
            f"{variant.settings_label} was" if variant.settings_label else "the settings were"
        )
        # A rerun does not record the objective if that is a custom metric without a direction.
        title = _get_selection_title(dataset, method) if dataset.get_objective(method) else "score"
        note = (
            f"{method.title} on {dataset.title}: {selection} picked by validation {title} "
            f"in a search of {trial_count} trials"
        )
        variant_count = dataset.count_variants(method)
        note += f", among {variant_count} settings in all." if variant_count > trial_count else "."
        if variant.runs[0].metrics["fold_count"] > 1:
            note += (
                " The search used the validation images of all folds, which other folds test, so "
                "the scores may be optimistic."
            )
        yield note


def _list_columns(datasets: Sequence[DatasetGroup]) -> list[tuple[DatasetGroup, str]]:
    """Return the dataset and the metric of each numeric column."""
    return [
        (dataset, metric) for dataset in datasets for metric in dataset.metric_spec.headline_metrics
    ]


def _make_measured_rows(datasets: Sequence[DatasetGroup]) -> Iterator[Row]:
    """Yield a row for each method that was run, with the controls last."""
    methods = dict.fromkeys(method for dataset in datasets for method in dataset.best_variants)
    label_counts = Counter((method.title, method.trained_layers) for method in methods)
    for method in sorted(methods, key=lambda method: bool(method.controls)):
        cells = [
            make_score_cell(dataset.best_variants.get(method), metric)
            for dataset, metric in _list_columns(datasets)
        ]
        is_ambiguous = label_counts[method.title, method.trained_layers] > 1
        name = f"{method.title}, {method.encoder}" if is_ambiguous else method.title
        yield Row([Cell(name), Cell(method.trained_layers)], cells, method.row_kind)


def _make_constant_baseline_row(datasets: Sequence[DatasetGroup], metric_spec: MetricSpec) -> Row:
    """Return the row of the baseline that always predicts the majority class or the mean rating.

    Cells are empty for correlations, and for datasets with another `metric_spec`.
    """
    cells = []
    for dataset, metric in _list_columns(datasets):
        if dataset.metric_spec is not metric_spec:
            cells.append(Cell())
        elif metric == "auc":
            cells.append(Cell.from_metric(_CHANCE_AUC, metric))
        elif metric in _CONSTANT_BASELINE_METRICS:
            cells.append(_make_range_cell(dataset, _CONSTANT_BASELINE_METRICS[metric]))
        else:  # a constant has no correlation
            cells.append(Cell())
    return Row([Cell(metric_spec.constant_baseline_title), Cell()], cells, "majority")


def _make_range_cell(dataset: DatasetGroup, metric: str) -> Cell:
    """Format a constant baseline's `metric` as one value, or as "lowest to highest".

    It varies if the methods had different split seeds. Control runs count only if there are no
    others. The cell is empty if no method has the metric.
    """
    variants = list(dataset.best_variants.values())
    non_controls = [variant for variant in variants if not variant.method.controls]
    means = [variant.compute_mean(metric) for variant in non_controls or variants]
    scores = [score for score in means if score is not None]
    if not scores:
        return Cell()
    lowest = Cell.from_metric(min(scores), metric).text
    highest = Cell.from_metric(max(scores), metric).text
    return Cell(lowest if lowest == highest else f"{lowest} to {highest}")


def _make_published_rows(datasets: Sequence[DatasetGroup]) -> Iterator[Row]:
    """Yield a row for each published result that has a score on one of `datasets`."""
    for result in PUBLISHED_RESULTS:
        cells = []
        for dataset, metric in _list_columns(datasets):
            score = result.get_score(dataset.runs[0]) if metric == result.metric else None
            cells.append(Cell(score or ""))
        if any(cell.text for cell in cells):
            name = f"{result.method} (quoted from {result.source})"
            yield Row([Cell(name), Cell()], cells, "quoted")


def _make_notes(datasets: Sequence[DatasetGroup], rows: Sequence[Row]) -> list[str]:
    """Return the caveats that accompany the table in every format."""
    notes = ["Means over folds and seeds, with 95% intervals that more seeds don't narrow."]
    for dataset in datasets:
        notes.append(f"{dataset.title}: {dataset.protocol}.")
        notes += _describe_groups(dataset)
        notes += _describe_duplicates(dataset)
        notes += _describe_training_overlap(dataset)
        notes += _describe_absent_classes(dataset)
        notes += _describe_model_selection(dataset)
        notes += describe_searches(dataset)
    row_kinds = {row.kind for row in rows}
    if "control" in row_kinds:
        notes.append("Scores with random weights or shuffled labels say nothing about a method.")
    if "quoted" in row_kinds:
        notes.append("Quoted figures come from the papers' own splits, and weren't measured here.")
    return notes


def _describe_groups(dataset: DatasetGroup) -> Iterator[str]:
    """Yield notes on whether the intervals allow for groups of images."""
    stored_groups = [run.predictions.groups for run in dataset.runs]
    group_counts = [len(set(groups) - {""}) for groups in stored_groups if groups is not None]
    if group_counts:
        yield (
            f"{dataset.title}: intervals resample groups of images, of which the test set has "
            f"{min(group_counts):,}."
        )
    ungrouped_runs = [
        run.name
        for run in dataset.runs
        if run.settings.get("data.group_column") and run.predictions.groups is None
    ]
    if ungrouped_runs:
        yield (
            f"{dataset.title}: no groups are stored with {format_truncated_list(ungrouped_runs)}, "
            "so those intervals ignore data.group_column and may be too narrow. Train again, "
            "with a new out=, and report only that run."
        )


def _describe_duplicates(dataset: DatasetGroup) -> Iterator[str]:
    """Yield notes on duplicates between the training and the held-out images."""
    excluded_count = max(run.metrics.get("excluded_duplicates", 0) for run in dataset.runs)
    if excluded_count:
        subject = format_count(
            excluded_count,
            "duplicate of a held-out image was",
            "duplicates of held-out images were",
        )
        yield f"{dataset.title}: {subject} not trained on."
    leaked_count = max(run.metrics.get("leaked_test_images", 0) for run in dataset.runs)
    if leaked_count:
        subject = format_count(leaked_count, "test image has", "test images have")
        yield f"{dataset.title}: {subject} a duplicate among the training images."


def _describe_training_overlap(dataset: DatasetGroup) -> Iterator[str]:
    """Yield notes on the overlap of the test images with the training images of saved models."""
    metrics_by_method = {
        method: variant.runs[0].metrics for method, variant in dataset.best_variants.items()
    }
    for method, metrics in metrics_by_method.items():
        if count := metrics.get("seen_images"):
            subject = format_count(
                count, "image that it trained on is", "images that it trained on are"
            )
            yield f"{method.title} on {dataset.title}: {subject} excluded."
        if metrics.get("unchecked_training_images"):
            yield (
                f"{method.title} on {dataset.title}: the model has no hashes of its training "
                "images, so they may be among the test images."
            )
    for method, metrics in metrics_by_method.items():
        if count := metrics.get("hash_only_training_images"):
            verb = "was" if count == 1 else "were"
            yield (
                f"{method.title} on {dataset.title}: {count} of its training images {verb} not on "
                "disk, so crops of them may be among the test images."
            )


def _describe_absent_classes(dataset: DatasetGroup) -> Iterator[str]:
    """Yield a note if a class has no test image."""
    names = {name for run in dataset.runs for name in run.metrics.get("absent_classes", ())}
    if names:
        yield (
            f"{dataset.title}: a test split has no image of "
            f"{format_truncated_list(sorted(names))}, so its means over classes are undefined."
        )


def _describe_model_selection(dataset: DatasetGroup) -> Iterator[str]:
    """Yield a note for each method whose settings were selected from several, without a search."""
    for method, variant in dataset.best_variants.items():
        variant_count = dataset.count_variants(method)
        if variant_count > 1 and not dataset.count_trials(method):
            yield (
                f"{method.title} on {dataset.title}: {variant.settings_label} was picked from "
                f"{variant_count} settings, for each fold by its own validation "
                f"{_get_selection_title(dataset, method)}."
            )


def _get_selection_title(dataset: DatasetGroup, method: Method) -> str:
    """Return the title of the validation metric that selects the settings of `method`."""
    objective = dataset.get_objective(method)
    if objective is None:
        return get_metric_title(dataset.metric_spec.primary_metric)
    return get_metric_title(objective.resolve_metric(dataset.runs[0].metrics))
