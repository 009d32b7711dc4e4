"""The plots of a summary that show all classes together: over time, or by group."""

from collections.abc import Sequence
from datetime import date, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cois_lightning.analysis.date_parsing import PERIOD_FORMATTERS
from cois_lightning.analysis.estimation import GroupResult, PrevalenceAnalysis
from cois_lightning.evaluation.ppi import MIN_LABEL_COUNT
from cois_lightning.report.figures import (
    Axis,
    Interval,
    IntervalPlot,
    IntervalSeries,
    SeriesStyle,
    XYPlot,
    XYSeries,
)
from cois_lightning.report.figures.drawing import PAGE_WIDTH, Point

_MAX_PERIOD_COUNT = 400
_MAX_MARKED_PERIOD_COUNT = 60
_MAX_TICK_COUNT = 7
_TREND_ASPECT_RATIO = 0.36
_X_PADDING_FRACTION = 0.03
_DODGE_FRACTION = 0.018  # of the time axis, across which the error bars of one period are spread
_MAX_DODGE_PERIODS = 0.5
_ONE_DAY = timedelta(days=1)


class _Period(NamedTuple):
    """A group of `--by COLUMN:PERIOD`, with the ordinals of its first and its last day."""

    result: GroupResult
    first_day: int
    last_day: int


def build_group_plot(
    analysis: PrevalenceAnalysis,
    groups: Sequence[GroupResult],
    class_styles: dict[str, SeriesStyle],
    title: str,
) -> IntervalPlot:
    """Build the forest plot with a row for each group and a series for each class.

    Args:
        analysis: The estimates.
        groups: The groups to show.
        class_styles: The style of each class to show, which are the first of the analysis.
        title: The plot's caption.

    Returns:
        The plot of the estimates, or of the model's uncorrected values if no labels are used.
    """
    series = [
        IntervalSeries(name, [_get_prevalence(analysis, group, index) for group in groups], style)
        for index, (name, style) in enumerate(class_styles.items())
    ]
    row_labels = [
        f"{group.name} (too few labels)"
        if analysis.uses_labels and not group.has_estimates
        else group.name
        for group in groups
    ]
    axis_title = _get_prevalence_title(analysis)
    return IntervalPlot(title, axis_title, row_labels, series, required_values=[0])


def build_trend_plot(
    analysis: PrevalenceAnalysis, class_styles: dict[str, SeriesStyle], grouping_name: str
) -> tuple[XYPlot, str] | None:
    """Build the plot of each class's prevalence over time.

    A line joins only consecutive periods, so it is interrupted where one has no rows or estimate.

    Args:
        analysis: The estimates.
        class_styles: The style of each class to show, which are the first of the analysis.
        grouping_name: The title of the time axis, such as "month of posted".

    Returns:
        The plot and a note on the periods that it omits, or None unless the groups are at least two
        periods.
    """
    all_periods = _list_periods(analysis)
    if len(all_periods) < 2:
        return None
    periods = [_find_limits(*period) for period in all_periods[-_MAX_PERIOD_COUNT:]]
    day_span = periods[-1].first_day - periods[0].first_day
    period_length = periods[0].last_day - periods[0].first_day + 1
    dodge_width = min(_DODGE_FRACTION * day_span, _MAX_DODGE_PERIODS * period_length)
    has_gap = [False]
    has_gap += [later.first_day > earlier.last_day + 1 for earlier, later in pairwise(periods)]

    series = []
    y_values = [0.0]
    for class_index, (class_name, style) in enumerate(class_styles.items()):
        x_offset = dodge_width * ((class_index + 0.5) / len(class_styles) - 0.5)
        points: list[Point | None] = []
        intervals: dict[float, Sequence[float]] = {}
        for period, follows_gap in zip(periods, has_gap, strict=True):
            prevalence = _get_prevalence(analysis, period.result, class_index)
            if follows_gap or prevalence is None:
                points.append(None)
            if prevalence is None:
                continue
            x = period.first_day + (x_offset if prevalence.bounds else 0)
            points.append((x, prevalence.value))
            y_values += [prevalence.value, *prevalence.bounds]
            if prevalence.bounds:
                intervals[x] = prevalence.bounds
        series.append(XYSeries(class_name, points, style, intervals))

    plot = XYPlot(
        f"All classes by {grouping_name}",
        series,
        _build_time_axis(grouping_name[0].upper() + grouping_name[1:], periods),
        Axis.from_values(_get_prevalence_title(analysis), y_values),
        has_markers=len(periods) <= _MAX_MARKED_PERIOD_COUNT,
        width=PAGE_WIDTH,
        aspect_ratio=_TREND_ASPECT_RATIO,
    )
    notes = []
    if len(all_periods) > len(periods):
        notes.append(f"The plot has the last {len(periods)} of {len(all_periods):,} periods.")
    missing_count = sum(not period.result.has_estimates for period in periods)
    if analysis.uses_labels and missing_count:
        notes.append(
            f"Periods with fewer than {MIN_LABEL_COUNT} labels have no estimate: {missing_count} "
            f"of {len(periods)}. Label more images, or use a longer period."
        )
    if any(has_gap) and not plot.is_empty:
        notes.append("Lines are interrupted at periods without images.")
    return plot, " ".join(notes)


def _get_prevalence_title(analysis: PrevalenceAnalysis) -> str:
    """Return the title of an axis of prevalences, which says if they are uncorrected."""
    return "Prevalence (%), 95% interval" if analysis.uses_labels else "Model predictions (%)"


def _get_prevalence(
    analysis: PrevalenceAnalysis, result: GroupResult, class_index: int
) -> Interval | None:
    """Return a class's estimate in percent or, if no labels are used, its uncorrected value."""
    if analysis.uses_labels:
        estimate = result.prevalence
        return Interval(*(100 * np.array(estimate)[:, class_index]).tolist()) if estimate else None
    fraction = result.model_prevalence[class_index]
    return None if fraction is None else Interval(100 * fraction)


def _list_periods(analysis: PrevalenceAnalysis) -> list[tuple[GroupResult, date]]:
    """Return each group that is a period, with one of its dates, in chronological order."""
    groups = analysis.images.groups
    start_dates = groups.start_dates if groups else {}
    periods = [
        (result, start_dates[result.name])
        for result in analysis.results[1:]
        if result.name in start_dates
    ]
    return sorted(periods, key=lambda period: period[1])


def _find_limits(result: GroupResult, day: date) -> _Period:
    """Find the first and the last day of the period that `result` names, which contains `day`."""
    format_period = next(
        formatter for formatter in PERIOD_FORMATTERS.values() if formatter(day) == result.name
    )
    first_day = day
    while first_day > date.min and format_period(first_day - _ONE_DAY) == result.name:
        first_day -= _ONE_DAY
    last_day = day
    while last_day < date.max and format_period(last_day + _ONE_DAY) == result.name:
        last_day += _ONE_DAY
    return _Period(result, first_day.toordinal(), last_day.toordinal())


def _build_time_axis(title: str, periods: Sequence[_Period]) -> Axis:
    """Return an axis of day ordinals, with ticks at periods that are far enough apart."""
    first_day = periods[0].first_day
    last_day = periods[-1].first_day
    day_span = last_day - first_day
    ticks: list[tuple[float, str]] = []
    for period in periods:
        if not ticks or period.first_day - ticks[-1][0] >= day_span / _MAX_TICK_COUNT:
            ticks.append((period.first_day, period.result.name))
    padding = _X_PADDING_FRACTION * day_span
    return Axis(title, (first_day - padding, last_day + padding), ticks)
