"""Progress bars that update rarely when standard error is redirected to a log file."""

import sys
from typing import Any

from tqdm import tqdm

_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_FILE_INTERVAL_SECONDS = 30
_MAX_INTERVAL_SECONDS = 60


def make_progress_bar(
    description: str, total: int, unit: str, show_progress: bool = True, **tqdm_options: Any
) -> tqdm:
    """Create a progress bar on standard error.

    Args:
        description: The text before the bar.
        total: The number of units. The bar is disabled if it is 0.
        unit: The name of one unit, such as `image`.
        show_progress: Whether to display the bar.
        **tqdm_options: Further arguments of `tqdm`, such as `iterable` or `delay`.

    Returns:
        The progress bar.
    """
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not (show_progress and total),
        dynamic_ncols=True,
        mininterval=_TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_FILE_INTERVAL_SECONDS,
        maxinterval=_MAX_INTERVAL_SECONDS,
        smoothing=0.05,
        **tqdm_options,
    )
