"""The tables below the main one: scores, paired tests, ablations, trials, confusion and others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cois_lightning.errors import UserError
from cois_lightning.evaluation.paired import compare_over_seeds
from cois_lightning.report.dataset_groups import DatasetGroup, describe_protocol
from cois_lightning.report.main_table import describe_searches, make_score_cell
from cois_lightning.report.method_identity import Method
from cois_lightning.report.metric_specs import (
    DETECTOR_METRIC_TITLES,
    DISTRIBUTION_METRIC_TITLES,
    METRIC_TITLES,
    get_column_title,
)
from cois_lightning.report.model_selection import rank_variants
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.table_model import Cell, ReportTable, Row
from cois_lightning.report.variants import Variant

_MAX_CONFUSION_CLASSES = 30  # a larger matrix is unreadable
_COMMIT_HASH_LENGTH = 40
_SHORT_COMMIT_HASH_LENGTH = 8
_SIGNIFICANCE_LEVEL = 0.05
_MIN_PRINTED_P_VALUE = 0.001
_P_VALUE_DECIMALS = 3


def build_dataset_tables(dataset: DatasetGroup, baseline: Variant | None) -> list[ReportTable]:
    """Build the tables of scores, rater agreement, paired tests, ablations and trials of a dataset.

    Args:
        dataset: The runs on that dataset.
        baseline: The variant that the others are tested against, or None to omit the tests.

    Returns:
        The tables that have any rows.
    """
    tables = [
        _build_scores_table(dataset),
        _build_distribution_table(dataset),
        _build_agreement_table(dataset),
    ]
    if baseline:
        tables.append(_build_paired_table(dataset, baseline))
    tables += [_build_ablation_table(dataset, family) for family in dataset.ablations]
    tables += _build_trial_tables(dataset)
    return [table for table in tables if table.rows]


def build_confusion_tables(dataset: DatasetGroup) -> list[ReportTable]:
    """Build a confusion matrix for each method, with counts averaged over its seeds.

    Args:
        dataset: The runs on one dataset.

    Returns:
        The matrices. There are none for ratings, or for more than 30 classes.
    """
    tables = []
    for variant in dataset.best_variants.values():
        classes = variant.runs[0].metrics.get("classes", [])
        if not 0 < len(classes) <= _MAX_CONFUSION_CLASSES:
            continue
        matrix = np.mean(variant.get_values("confusion"), axis=0).round(1)
        rows = [
            Row([Cell(class_name)], [Cell(f"{count:g}") for count in counts])
            for class_name, counts in zip(classes, matrix, strict=True)
        ]
        tables.append(ReportTable("confusion", variant.name, ["label \\ predicted"], classes, rows))
    return tables


def build_detector_table(datasets: Sequence[DatasetGroup]) -> ReportTable:
    """Build the table of the detectors' test scores.

    Args:
        datasets: Groups of runs that all have detector metrics.

    Returns:
        A table with a row for each method's best variant, and for each variant of a detector alone.
    """
    rows = [
        _make_detector_row(dataset, variant)
        for dataset in datasets
        for variant in dataset.variants
        if _has_detector_row(dataset, variant)
    ]
    columns = [f"test {title}" for title in DETECTOR_METRIC_TITLES.values()]
    return ReportTable("detectors", "Detectors", ["method", "data", "detector"], columns, rows)


def build_run_table(runs: Sequence[Run]) -> ReportTable:
    """Build the list of runs, with the provenance and the primary score of each.

    Args:
        runs: The runs, in the order of the rows.

    Returns:
        The table.
    """
    headers = ["folder", "method", "data", "seeds", "hardware", "commit"]
    return ReportTable("runs", "Runs", headers, ["score"], [_make_run_row(run) for run in runs])


def _has_detector_row(dataset: DatasetGroup, variant: Variant) -> bool:
    """Return whether `variant` is a detector alone, or represents its method's best variant.

    If the best variant combines the folds of several, the first of those represents it. Of the
    trials of a search for a detector alone, only the best has a row.
    """
    if not variant.runs[0].has_predictions:
        objective = dataset.get_objective(variant.method)
        if not (objective and variant.is_trial_only):
            return True
        return variant is rank_variants(dataset.get_variants(variant.method), objective)[0]
    best_variant = dataset.best_variants[variant.method]
    if best_variant.source_variants:
        return variant is best_variant.source_variants[0]
    return variant is best_variant


def _make_detector_row(dataset: DatasetGroup, variant: Variant) -> Row:
    """Return the origin and the test scores of a variant's detector."""
    detector = variant.runs[0].metrics["detector"]
    note = ""
    if "start" in detector:
        note = f"Starts from {detector['start']}. Its boxes are {detector['boxes']}."
    labels = [Cell(variant.name), Cell(dataset.title), Cell(detector["name"], note=note)]
    cells = [
        _make_mean_cell(variant, "detector", "test", metric) for metric in DETECTOR_METRIC_TITLES
    ]
    return Row(labels, cells, variant.method.row_kind)


def _make_run_row(run: Run) -> Row:
    """Return the row of one run in the list of runs."""
    metrics = run.metrics
    seeds = ", ".join(f"{name} {seed}" for name, seed in metrics.get("seeds", {}).items())
    commit = metrics.get("git_commit") or ""
    dirty_suffix = commit[_COMMIT_HASH_LENGTH:]
    labels = [
        Cell(run.name),
        Cell(metrics["model"]),
        Cell(run.dataset_title, note=describe_protocol(run)),
        Cell(seeds),
        Cell(metrics.get("hardware", "")),
        Cell(commit[:_SHORT_COMMIT_HASH_LENGTH] + dirty_suffix),
    ]
    metric = run.metric_spec.primary_metric
    score_cell = Cell.from_metric(metrics.get(metric), metric)
    if run.search:  # a list of the trials' test scores would invite selecting by them
        metric = run.search.objective.resolve_metric(metrics)
        score_cell = Cell.from_metric(run.search.objective.get_value(metrics), metric)
        score_cell = replace(score_cell, note=f"validation {get_column_title(metric)}")
    elif run.has_predictions:
        score_cell = replace(score_cell, note=get_column_title(metric))
    return Row(labels, [score_cell], Method.from_run(run).row_kind)


def _make_mean_cell(variant: Variant, *keys: str) -> Cell:
    """Format the metric at the path `keys` as its mean and standard deviation over the seeds."""
    metric = keys[-1]
    std = Cell.from_metric(variant.compute_std(*keys), metric).text
    return replace(Cell.from_metric(variant.compute_mean(*keys), metric), std=std)


def _make_score_notes(dataset: DatasetGroup) -> list[str]:
    """Return the notes that a table of means over seeds needs to stand alone."""
    notes = [f"{dataset.protocol}."]
    if any(variant.seed_count > 1 for variant in dataset.best_variants.values()):
        notes.append("Mean ± sample standard deviation over seeds.")
    return [*notes, *describe_searches(dataset)]


def _build_scores_table(dataset: DatasetGroup) -> ReportTable:
    """Return the test metrics of each method, and its primary metric on each subset."""
    primary_metric = dataset.metric_spec.primary_metric
    subsets = dataset.runs[0].metrics.get("subsets", {})
    metrics = [
        name
        for name in (*METRIC_TITLES, *dataset.custom_metrics)
        if any(name in run.metrics for run in dataset.runs)
    ]
    rows = []
    for variant in dataset.best_variants.values():
        cells = [Cell(str(variant.seed_count))]
        cells += [_make_mean_cell(variant, metric) for metric in metrics]
        cells += [_make_mean_cell(variant, "subsets", subset, primary_metric) for subset in subsets]
        encoder = variant.method.encoder
        name = _get_row_name(dataset, variant)
        label = Cell(name, note="" if encoder in name else encoder)
        rows.append(Row([label], cells, variant.method.row_kind))
    subset_columns = [f"{get_column_title(primary_metric)} on {subset}" for subset in subsets]
    columns = ["seeds", *map(get_column_title, metrics), *subset_columns]
    notes = _make_score_notes(dataset)
    return ReportTable("scores", "Scores", ["method"], columns, rows, notes, can_wrap=True)


def _get_row_name(dataset: DatasetGroup, variant: Variant) -> str:
    """Return the variant's name, without the settings of a search, which a note states."""
    return variant.method.title if dataset.count_trials(variant.method) else variant.name


def _build_distribution_table(dataset: DatasetGroup) -> ReportTable:
    """Return the measures of label-distribution learning, for each method that recorded them."""
    rows = []
    for variant in dataset.best_variants.values():
        cells = [_make_mean_cell(variant, metric) for metric in DISTRIBUTION_METRIC_TITLES]
        if any(cell.text for cell in cells):
            seed_cell = Cell(str(variant.seed_count))
            label = Cell(_get_row_name(dataset, variant))
            rows.append(Row([label], [seed_cell, *cells], variant.method.row_kind))
    note = (
        "The predicted distribution of each test image against that of its votes. Higher is better "
        "for cosine and intersection, and lower for the others."
    )
    columns = ["seeds", *DISTRIBUTION_METRIC_TITLES.values()]
    notes = [note, *_make_score_notes(dataset)]
    title = "Label-distribution learning"
    return ReportTable("distributions", title, ["method"], columns, rows, notes, can_wrap=True)


def _build_trial_tables(dataset: DatasetGroup) -> Iterator[ReportTable]:
    """Yield, for each method with a search, the validation scores of its trials, the best first."""
    for method, best_variant in dataset.best_variants.items():
        trials = [variant for variant in dataset.get_variants(method) if variant.trial_runs]
        objective = dataset.get_objective(method)
        if not (trials and objective):
            continue
        objective_metric = objective.resolve_metric(trials[0].runs[0].metrics)
        metrics = dict.fromkeys((objective_metric, dataset.metric_spec.primary_metric))
        rows = []
        for variant in rank_variants(trials, objective):
            is_selected = variant is best_variant or variant in best_variant.source_variants
            label = Cell(variant.settings_label, note="picked" if is_selected else "")
            trial = replace(variant, runs=variant.trial_runs)
            cells = [_make_mean_cell(trial, "validation", metric) for metric in metrics]
            rows.append(Row([label], cells, "picked" if is_selected else "measured"))
        columns = [f"validation {get_column_title(metric)}" for metric in metrics]
        note = "The best trial is first. Test scores are shown only for the selected settings."
        title = f"Trials of {method.title}"
        yield ReportTable("trials", title, ["settings"], columns, rows, [note])


def _build_agreement_table(dataset: DatasetGroup) -> ReportTable:
    """Build the table of Krippendorff's alpha: model with raters, and among the raters.

    It has a row for each method's best variant, or none if the dataset has no per-rater labels.
    """
    rows = []
    for variant in dataset.best_variants.values():
        if not variant.get_values("agreement"):
            continue
        level = variant.get_values("agreement", "level")[0]
        cells = [_make_mean_cell(variant, "agreement", key) for key in ("model", "raters")]
        rows.append(Row([Cell(variant.name), Cell(level)], cells, variant.method.row_kind))
    note = (
        "Krippendorff's alpha on the test images, where 1 is full agreement and 0 is chance. "
        "The model is paired with each single annotation, as raters are with each other."
    )
    columns = ["the model with the raters", "the raters with each other"]
    return ReportTable(
        "agreement", "Agreement with the raters", ["method", "level"], columns, rows, [note]
    )


def _build_paired_table(dataset: DatasetGroup, baseline: Variant) -> ReportTable:
    """Return a paired test of every other variant against `baseline`."""
    primary_metric, secondary_metric = dataset.metric_spec.paired_metrics
    variants = dict.fromkeys([*dataset.tested_variants, *dataset.best_variants.values()])
    rows = [
        _make_paired_row(variant, baseline, primary_metric, secondary_metric)
        for variant in variants
        if variant is not baseline
    ]
    note = (
        "Each row minus the baseline on the same test images, with 95% intervals. p is the exact "
        "test of accuracy, and is not corrected for the number of rows."
    )
    if any(run.predictions.groups is not None for run in dataset.runs):
        note += " Intervals and tests treat each group of images as one observation."
    title = f"Paired tests against {baseline.name}"
    columns = [get_column_title(primary_metric), "p", get_column_title(secondary_metric)]
    return ReportTable("paired", title, ["method"], columns, rows, [note], primary_metric)


def _make_paired_row(
    variant: Variant, baseline: Variant, primary_metric: str, secondary_metric: str
) -> Row:
    """Return the differences of `variant` from `baseline`, or why they cannot be compared."""
    labels = [Cell(variant.name)]
    try:
        comparison = compare_over_seeds(
            [run.predictions for run in variant.runs], [run.predictions for run in baseline.runs]
        )
    except UserError as error:
        return Row(labels, [Cell(note=f"Rejected. {error}"), Cell(), Cell()], "rejected")
    primary = comparison[primary_metric]
    secondary = comparison[secondary_metric]
    cells = [
        Cell.from_metric(primary["difference"], primary_metric, primary["interval"], "+"),
        _format_p_value(comparison["p_value"]),
        Cell.from_metric(secondary["difference"], secondary_metric, secondary["interval"], "+"),
    ]
    estimate = [primary["difference"], *primary["interval"]] if primary["interval"] else []
    return Row(labels, cells, variant.method.row_kind, estimate)


def _format_p_value(p_value: float | None) -> Cell:
    """Format `p_value` with three decimals, or more where those would round it to 0.05.

    Below 0.001 the text is "< 0.001", and None gives an empty cell.
    """
    if p_value is None:
        return Cell()
    if p_value < _MIN_PRINTED_P_VALUE:
        return Cell(f"< {_MIN_PRINTED_P_VALUE}")
    decimals = _P_VALUE_DECIMALS
    while p_value != _SIGNIFICANCE_LEVEL and round(p_value, decimals) == _SIGNIFICANCE_LEVEL:
        decimals += 1
    return Cell(f"{p_value:.{decimals}f}")


def _build_ablation_table(dataset: DatasetGroup, family: Sequence[Variant]) -> ReportTable:
    """Return the validation and test scores of all variants of one model."""
    metric = dataset.metric_spec.primary_metric
    rows = [_make_ablation_row(dataset, variant, metric) for variant in family]
    method = family[0].method
    title = f"Ablation of {', '.join((method.model, *method.controls))}"
    metric_title = get_column_title(metric)
    columns = [f"validation {metric_title}", f"test {metric_title}", "seeds"]
    note = "The validation score picks a method's settings. The test score has its 95% interval."
    return ReportTable(
        "ablation", title, ["settings", "trained layers"], columns, rows, [note], metric
    )


def _make_ablation_row(dataset: DatasetGroup, variant: Variant, metric: str) -> Row:
    """Return a variant's scores, marked if model selection chose it for any fold."""
    best_variant = dataset.best_variants[variant.method]
    is_best = variant is best_variant or variant in best_variant.source_variants
    is_selected = is_best and dataset.count_variants(variant.method) > 1
    labels = [
        Cell(variant.settings_label, note="picked" if is_selected else ""),
        Cell(variant.method.trained_layers),
    ]
    validation_score = variant.compute_mean("validation", metric)
    cells = [
        Cell.from_metric(validation_score, metric),
        make_score_cell(variant, metric),
        Cell(str(variant.seed_count)),
    ]
    estimate = []
    if bounds := variant.compute_interval(metric):
        values = (variant.compute_mean(metric), *bounds, validation_score)
        estimate = [value for value in values if value is not None]
    return Row(labels, cells, "picked" if is_selected else "measured", estimate)
