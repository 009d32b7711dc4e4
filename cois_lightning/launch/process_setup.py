"""Process-wide settings. The command line and training apply them, and `load` does not."""

import atexit
import ctypes
import gc
import io
import logging
import platform
import sys
from contextlib import suppress
from functools import cache

_GC_THRESHOLD = 50_000
# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MALLOC_THRESHOLD_BYTES = 1024**3


def configure_logging(verbose: bool = True) -> None:
    """Send the package's log to standard error, which leaves standard output for results.

    Args:
        verbose: Whether to log at level INFO. Otherwise only errors are logged.
    """
    logger = logging.getLogger("cois_lightning")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False
    logger.setLevel(logging.INFO if verbose else logging.ERROR)


def use_utf8_in_pipes() -> None:
    """Use UTF-8 for redirected standard input and output, and escape what a terminal can't encode.

    On Windows a pipe defaults to the ANSI code page, which can't encode most non-ASCII file names.
    """
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(io.UnsupportedOperation):  # the stream has already been read from
                if stream.isatty():
                    stream.reconfigure(errors="backslashreplace")
                else:
                    stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def configure_memory_management() -> None:
    """Make garbage collection less frequent, and make glibc reuse large allocations."""
    # The libraries create a million objects, and collections slow their import.
    gc.set_threshold(_GC_THRESHOLD)
    # By default glibc unmaps each large tensor, and the page faults can halve a network's speed.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _MALLOC_THRESHOLD_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES)


@cache  # once per process; gc.get_freeze_count() would traverse every frozen object
def freeze_imported_objects() -> None:
    """Exclude all existing objects from garbage collection, which would take a second each time."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports its objects as leaks if they stay frozen


def skip_gc_at_exit() -> None:
    """Skip the garbage collection at interpreter exit, which takes up to a second."""
    atexit.register(_freeze_unless_triton_is_loaded)


def _freeze_unless_triton_is_loaded() -> None:
    """Freeze the garbage collector, unless Triton would then report its objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
