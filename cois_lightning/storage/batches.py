"""Process a long series in batches, since each string operation allocates a copy of its input."""

from collections.abc import Callable, Iterator

import polars as pl

_BATCH_SIZE = 25_000


def iter_batches(series: pl.Series) -> Iterator[pl.Series]:
    """Split a series into consecutive slices, without copying it.

    Args:
        series: The series to split.

    Yields:
        Slices of a fixed maximum length. An empty series has one empty slice.
    """
    for start in range(0, max(len(series), 1), _BATCH_SIZE):
        yield series.slice(start, _BATCH_SIZE)


def map_batches(function: Callable[[pl.Series], pl.Series], series: pl.Series) -> pl.Series:
    """Apply an element-wise function to a series, one batch at a time.

    Args:
        function: Maps a slice of `series` to a series of the same length.
        series: The input.

    Returns:
        The concatenated results.
    """
    return pl.concat(map(function, iter_batches(series)), rechunk=True)
