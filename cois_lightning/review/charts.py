"""Histograms for the browse screen. Each counts both all rows and the selected rows."""

import math
from typing import Any

import numpy as np

from cois_lightning.review.column import Column

_TARGET_BIN_COUNT = 20
_MAX_BAR_COUNT = 10
_NO_BIN = -1  # the bin index of a missing value
_BIN_WIDTH_FACTORS = (1, 2, 5, 10)  # a bin's width is one of these times a power of ten
_TOLERANCE = 1e-9


def compute_distribution(column: Column, selected_rows: np.ndarray) -> dict[str, Any]:
    """Compute a numeric column's histogram, or the counts of a text column's most frequent values.

    Args:
        column: The column to count.
        selected_rows: The indices of the rows that pass the filters.

    Returns:
        A JSON object in which `all` and `selected` have a row count for each bin. A numeric
        column also has the bin `edges`. A text column has the bars' `texts`, and the
        `omitted_count` of distinct values that have no bar.
    """
    if not column.is_numeric:
        return _count_frequent_texts(column, selected_rows)
    edges, bin_indices = _assign_bins(column.numbers)
    total_counts, selected_counts = _count_rows(bin_indices, selected_rows, len(edges) - 1)
    return {"edges": edges, "all": total_counts.tolist(), "selected": selected_counts.tolist()}


def compute_valence_arousal_histogram(
    valence: Column, arousal: Column, selected_rows: np.ndarray
) -> dict[str, Any]:
    """Compute the two-dimensional histogram of valence and arousal.

    Args:
        valence: The score column, on the x axis.
        arousal: The arousal column, on the y axis.
        selected_rows: The indices of the rows that pass the filters.

    Returns:
        A JSON object with the bin edges `x` and `y`, and the row counts `all` and `selected`.
        The counts are a grid of shape `(y bins, x bins)`, flattened from the lowest arousal.
    """
    x_edges, x_indices = _assign_bins(valence.numbers, include_down_to=-1)
    y_edges, y_indices = _assign_bins(arousal.numbers)
    x_bin_count = len(x_edges) - 1
    y_bin_count = len(y_edges) - 1
    is_missing = (x_indices == _NO_BIN) | (y_indices == _NO_BIN)
    bin_indices = np.where(is_missing, _NO_BIN, y_indices * x_bin_count + x_indices)
    total_counts, selected_counts = _count_rows(
        bin_indices, selected_rows, x_bin_count * y_bin_count
    )
    return {
        "x": x_edges,
        "y": y_edges,
        "all": total_counts.tolist(),
        "selected": selected_counts.tolist(),
    }


def _count_frequent_texts(column: Column, selected_rows: np.ndarray) -> dict[str, Any]:
    """Count the `_MAX_BAR_COUNT` values that are most frequent among `selected_rows`.

    Case is ignored. Returns the JSON object that `compute_distribution` describes for a text
    column, with the bars in descending order of their counts in all rows.
    """
    text_codes = column.text_ranks.fill_null(0).to_numpy()
    text_codes = text_codes - int(text_codes.min())
    distinct_count = int(text_codes.max()) + 1
    total_counts, selected_counts = _count_rows(text_codes, selected_rows, distinct_count)
    top_codes = np.lexsort((-total_counts, -selected_counts))[:_MAX_BAR_COUNT]
    # The order depends only on the totals, so that bars don't move when a filter changes.
    bar_codes = sorted(top_codes, key=lambda code: (-total_counts[code], code))
    first_rows = [int(np.argmax(text_codes == code)) for code in bar_codes]
    return {
        "texts": [column[row_index].strip() for row_index in first_rows],
        "omitted_count": distinct_count - len(bar_codes),
        "all": total_counts[bar_codes].tolist(),
        "selected": selected_counts[bar_codes].tolist(),
    }


def _count_rows(
    bin_indices: np.ndarray, selected_rows: np.ndarray, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of all rows, and of `selected_rows`, in each of `bin_count` bins."""

    def count_bins(indices: np.ndarray) -> np.ndarray:
        """Count the occurrences of each bin index, ignoring missing values."""
        return np.bincount(indices[indices >= 0], minlength=bin_count)

    return count_bins(bin_indices), count_bins(bin_indices[selected_rows])


def _assign_bins(
    values: np.ndarray, include_down_to: float = math.inf
) -> tuple[list[float], np.ndarray]:
    """Return bin edges that cover `values` and `include_down_to`, and each value's bin index.

    A NaN gets the index `_NO_BIN`. Values within [-1, 1] are binned over that entire range, or over
    [0, 1] if the minimum isn't negative.
    """
    is_present = ~np.isnan(values)
    minimum = float(values.min(initial=include_down_to, where=is_present))
    maximum = float(values.max(initial=-math.inf, where=is_present))
    if minimum >= -1 and maximum <= 1:  # a score or a probability is plotted on its full range
        minimum = -1 if minimum < 0 else 0
        maximum = 1
    edges = _compute_bin_edges(minimum, maximum)
    bin_indices = np.searchsorted(edges[1:-1], values, side="right")
    return edges, np.where(is_present, bin_indices, _NO_BIN)


def _compute_bin_edges(minimum: float, maximum: float) -> list[float]:
    """Return evenly spaced round numbers that enclose the range from `minimum` to `maximum`."""
    # Dividing before subtracting avoids an overflow.
    target_width = maximum / _TARGET_BIN_COUNT - minimum / _TARGET_BIN_COUNT
    target_width = max(target_width, abs(maximum) * _TOLERANCE)
    decimals = -math.floor(math.log10(target_width))
    mantissa = target_width * 10.0**decimals
    width_factor = next(factor for factor in _BIN_WIDTH_FACTORS if factor >= mantissa - _TOLERANCE)
    bin_width = width_factor / 10.0**decimals
    first_multiple = math.floor(minimum / bin_width)
    last_multiple = max(math.ceil(maximum / bin_width), first_multiple + 1)
    # Adding 0.0 turns -0.0 into 0.0.
    return [
        round(multiple * bin_width, decimals) + 0.0
        for multiple in range(first_multiple, last_multiple + 1)
    ]
