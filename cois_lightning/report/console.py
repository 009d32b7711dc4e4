"""Print results and tables in the terminal. `rich` is imported on first use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cois_lightning.errors import format_count, format_truncated_list
from cois_lightning.evaluation.objective import Objective
from cois_lightning.report.metric_specs import (
    DETECTOR_METRIC_TITLES,
    DISTRIBUTION_METRIC_TITLES,
    METRIC_TITLES,
    get_custom_metric_names,
    get_metric_title,
)
from cois_lightning.report.table_model import ReportTable

_AGREEMENT_TITLES = {"model": "alpha, model with raters", "raters": "alpha, raters with each other"}


def print_results(metrics: Mapping[str, Any]) -> None:
    """Print a run's test and validation scores, followed by their caveats.

    Args:
        metrics: The content of `metrics.json`.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table

    validation_header = "" if metrics.get("saved_model") else "validation"
    table = Table("", "test", "95% interval", validation_header, box=box.SIMPLE)
    for row in _make_score_rows(metrics):
        table.add_row(*row)

    dataset_title = metrics.get("data_title", metrics["data"])
    heading = f"{metrics['model']} on {dataset_title}, {metrics['test_images']} test images"
    if metrics["fold_count"] > 1:
        heading += f" in {metrics['fold_count']} folds"
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"\n{heading}")
    console.print(table)
    for caveat in _make_caveats(metrics):
        console.print(caveat)


def format_objective(objective: Objective, metrics: Mapping[str, Any]) -> str:
    """Format the objective of a run, as in "validation log loss 0.4312".

    Args:
        objective: The objective, which must be defined for the run.
        metrics: The content of `metrics.json`.

    Returns:
        The metric's title and value.
    """
    title = get_metric_title(objective.resolve_metric(metrics))
    return f"validation {title} {objective.get_value(metrics):.4f}"


def print_table(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """Print rows as a table, and their errors below it.

    Args:
        columns: The names of the columns. One that has no value in any row is omitted.
        rows: The values by column. A row whose `error` is set is printed as that error alone.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    errors = [row["error"] for row in rows if row["error"]]
    valid_rows = [row for row in rows if not row["error"]]
    used_columns = [
        name for name in columns if any(row.get(name) is not None for row in valid_rows)
    ]
    table = Table(*(Column(name, overflow="fold") for name in used_columns), box=box.SIMPLE)
    for row in valid_rows:
        table.add_row(*(_format_cell(row.get(name)) for name in used_columns))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table, *map(_format_cell, errors), sep="\n")


def print_report_table(table: ReportTable) -> None:
    """Print a table of a report or a summary.

    Args:
        table: The table. Its title and its notes are not printed.
    """
    headers = [*table.labels, *table.columns]
    rows = []
    for row in table.rows:
        texts = [str(cell) for cell in (*row.labels, *row.cells)]
        rows.append({"error": None} | dict(zip(headers, texts, strict=True)))
    print_table(headers, rows)


def _make_score_rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yield the title, test score, interval and validation score of each metric of a run.

    Rows of rater agreement, which have only a title and a value, and of the detector's metrics
    follow.
    """
    for name in (*METRIC_TITLES, *DISTRIBUTION_METRIC_TITLES, *get_custom_metric_names(metrics)):
        if name in metrics:
            title = get_metric_title(name)
            interval = " to ".join(map(_format_number, metrics["intervals"].get(name) or []))
            validation_score = metrics.get("validation", {}).get(name)
            yield title, _format_number(metrics[name]), interval, _format_number(validation_score)
    for name, title in _AGREEMENT_TITLES.items():
        alpha = metrics.get("agreement", {}).get(name)
        if alpha is not None:
            yield title, _format_number(alpha)
    detector_metrics = metrics.get("detector", {})
    for name, title in DETECTOR_METRIC_TITLES.items():
        test_text = _format_number(detector_metrics.get("test", {}).get(name))
        validation_text = _format_number(detector_metrics.get("validation", {}).get(name))
        if test_text or validation_text:
            yield f"detector {title}", test_text, "", validation_text


def _make_caveats(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yield the sentences that a reader needs to interpret a run's scores."""
    if saved_model := metrics.get("saved_model"):
        yield f"The model was trained on {saved_model['trained_on']}."
    if overlap_count := metrics.get("seen_images"):
        yield (
            f"Excluded {format_count(overlap_count, 'image')} that it trained on, or "
            "near-duplicates: left_out.csv."
        )
    if metrics.get("unchecked_training_images"):
        yield "The model has no hashes of its training images, so they may be among these."
    if leaked_count := metrics["leaked_test_images"]:
        subject = format_count(leaked_count, "test image has", "test images have")
        yield f"{subject} a duplicate among the training images."
    if absent_classes := metrics.get("absent_classes"):
        class_list = format_truncated_list(absent_classes)
        yield f"No test image is {class_list}, so means over classes are undefined."
        yield "split=kfold tests every image."
    if metrics["random_weights"]:
        yield "Random weights: these scores say nothing about the method."
    if metrics.get("debug"):
        yield "A debug run: these scores say nothing about the method, and reports exclude them."
    if metrics["shuffled_labels"]:
        yield "The labels were shuffled, as a control."


def _format_cell(value: str | float | None) -> str:
    """Format a number or None as `_format_number` does, and unprintable text as its `repr`."""
    if not isinstance(value, str):
        return _format_number(value)
    return value if value.isprintable() else repr(value)


def _format_number(value: float | None) -> str:
    """Format a number with three decimals, and None as an empty string."""
    return "" if value is None else f"{value:.3f}"
