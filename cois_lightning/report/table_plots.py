"""Derive plots from the tables of a report or a summary."""

from collections.abc import Sequence

from cois_lightning.report.figures import (
    PRIMARY_STYLE,
    SECONDARY_STYLE,
    ConfusionPlot,
    Interval,
    IntervalPlot,
    IntervalSeries,
    SeriesStyle,
)
from cois_lightning.report.table_model import ReportTable

_ESTIMATE_LENGTH = 3  # the value and its two bounds


def build_interval_plot(
    table: ReportTable,
    title: str,
    axis_title: str,
    series_names: tuple[str, str],
    style: SeriesStyle = PRIMARY_STYLE,
    reference: float | None = None,
    row_colors: Sequence[str] = (),
) -> IntervalPlot:
    """Build the forest plot of each row's `estimate`.

    Args:
        table: A table with a `metric`. Accuracies and prevalences are plotted in percent.
        title: The plot's caption.
        axis_title: The quantity and its unit.
        series_names: The legend's names of the estimates, and of the rows' second values.
        style: The appearance of the estimates.
        reference: A value to mark with a dashed line.
        row_colors: The color of each row's estimate, in place of the style's.

    Returns:
        A plot with a row for each row of the table.
    """
    scale = 100 if table.metric.endswith(("accuracy", "share")) else 1
    estimates = []
    second_values = []
    row_labels = []
    for row in table.rows:
        values = [scale * value for value in row.estimate]
        has_estimate = len(values) >= _ESTIMATE_LENGTH
        estimates.append(Interval(*values[:_ESTIMATE_LENGTH]) if has_estimate else None)
        has_second_value = len(values) in (1, _ESTIMATE_LENGTH + 1)
        second_values.append(Interval(values[-1]) if has_second_value else None)
        label = row.labels[0]
        remark = label.note if values else "no estimate"
        row_labels.append(f"{label.text} ({remark})" if remark else label.text)
    series = [
        IntervalSeries(series_names[0], estimates, style, row_colors),
        IntervalSeries(series_names[1], second_values, SECONDARY_STYLE),
    ]
    required_values = [0] if table.metric == "share" else []
    return IntervalPlot(title, axis_title, row_labels, series, reference, required_values)


def build_confusion_plot(table: ReportTable) -> ConfusionPlot:
    """Build the heatmap of a confusion matrix.

    Args:
        table: Counts, with a row for each label class and a column for each predicted class.

    Returns:
        The plot, under the table's title.
    """
    label_classes = [row.labels[0].text for row in table.rows]
    counts = [[float(cell.text) for cell in row.cells] for row in table.rows]
    return ConfusionPlot(table.title, label_classes, table.columns, counts)
