"""The CSV files that `cois summarize` writes."""

from collections.abc import Iterator, Sequence

from cois_lightning.analysis.estimation import PrevalenceAnalysis
from cois_lightning.analysis.group_differences import compute_group_differences
from cois_lightning.evaluation.ppi import Estimate
from cois_lightning.storage.csv_writer import format_csv

_MAX_PAIR_COUNT = 5000

_Rows = Iterator[Sequence[object]]


def render_csv_files(analysis: PrevalenceAnalysis) -> dict[str, str]:
    """Render `summary.csv`, `means.csv` and `differences.csv`.

    Args:
        analysis: The estimates.

    Returns:
        Each file's text by its name.
    """
    return {
        file_name: format_csv(iter_rows(analysis)) for file_name, iter_rows in CSV_TABLES.items()
    }


def _iter_prevalence_rows(analysis: PrevalenceAnalysis) -> _Rows:
    """Yield the header of `summary.csv`, and a row per group and class."""
    yield "group", "class", "pictures", "labelled", "share", "low", "high", "model_share"
    for result in analysis.results:
        prevalence = result.prevalence
        counts = (result.row_count, result.labeled_count)
        for class_index, class_name in enumerate(analysis.label_mapping.classes):
            estimate_cells = _format_estimate(prevalence, class_index)
            model_cell = _format_number(result.model_prevalence[class_index])
            yield result.name, class_name, *counts, *estimate_cells, model_cell


def _iter_mean_rows(analysis: PrevalenceAnalysis) -> _Rows:
    """Yield the header of `means.csv`, and a row per group that has a mean rating or score."""
    yield "group", "pictures", "labelled", "mean", "low", "high", "model_score"
    for result in analysis.results:
        mean = result.mean
        if mean or result.model_score is not None:
            counts = (result.row_count, result.labeled_count)
            yield result.name, *counts, *_format_estimate(mean), _format_number(result.model_score)


def _iter_difference_rows(analysis: PrevalenceAnalysis) -> _Rows:
    """Yield the header of `differences.csv`, and a row per pair of groups and measure.

    The measures are each class's prevalence and the mean rating. Above `_MAX_PAIR_COUNT` pairs,
    each group is compared only with the largest.
    """
    yield "group", "minus", "measure", "class", "difference", "low", "high"
    for difference in compute_group_differences(analysis.results[1:], _MAX_PAIR_COUNT):
        pair = (difference.group, difference.reference_group)
        for class_index, class_name in enumerate(analysis.label_mapping.classes):
            yield *pair, "share", class_name, *_format_estimate(difference.prevalence, class_index)
        if difference.mean:
            yield *pair, "mean", "", *_format_estimate(difference.mean)


def _format_estimate(estimate: Estimate | None, class_index: int = 0) -> list[str]:
    """Format one class's `[value, low, high]`, or return three blanks if `estimate` is None."""
    if estimate is None:
        return ["", "", ""]
    return [_format_number(values[class_index]) for values in estimate]


def _format_number(value: float | None) -> str:
    """Format `value` with six decimals, or as a blank if it is None."""
    return "" if value is None else f"{value:z.6f}"


CSV_TABLES = {
    "summary.csv": _iter_prevalence_rows,
    "means.csv": _iter_mean_rows,
    "differences.csv": _iter_difference_rows,
}
"""The function that yields each file's rows, by file name."""
