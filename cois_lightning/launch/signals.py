"""Handle SIGTERM, and terminate all processes of a run when one of them ends."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

_SIGNAL_EXIT_STATUS_BASE = 128
_TERMINATION_TIMEOUT_SECONDS = 5
_REQUEUE_TIMEOUT_SECONDS = 3600  # the longest notice that a scheduler gives before preemption


def exit_on_sigterm() -> None:
    """Exit with status 143 on SIGTERM. Lightning would exit with 0, as if the run had finished."""

    def handle_sigterm(signal_number: int, _frame: FrameType | None) -> None:
        """Raise `SystemExit`, so that cleanup code runs."""
        sys.exit(_SIGNAL_EXIT_STATUS_BASE + signal_number)

    signal.signal(signal.SIGTERM, handle_sigterm)


def exit_with_parent() -> None:
    """Make this child process exit on SIGTERM, and when its parent dies.

    An orphan would keep using the run directory, which the next command needs.
    """

    def wait_for_parent(parent: BaseProcess) -> None:
        """Exit the process as soon as `parent` has ended."""
        parent.join()
        os._exit(1)

    exit_on_sigterm()
    parent = multiprocessing.parent_process()
    threading.Thread(target=wait_for_parent, args=[parent], daemon=True).start()


def terminate_processes(processes: Sequence[BaseProcess]) -> None:
    """Send SIGTERM to child processes, and kill those still running after five seconds.

    Files are written atomically, so a killed process leaves none truncated.

    Args:
        processes: The child processes. They may have ended already.
    """
    deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()


@contextmanager
def wait_for_requeue_on_sigterm() -> Iterator[None]:
    """Sleep at the end of the block if a SIGTERM handler ran during it and returned.

    This keeps a job that SLURM preempted from being reported as failed. Submitit's handler ignores
    SIGTERM, and expects the process to be alive when the job is requeued.
    """
    original_handler: Any = signal.getsignal(signal.SIGTERM)
    ignored_sigterm = False

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        """Call the original handler, and record that it did not exit."""
        nonlocal ignored_sigterm
        original_handler(signal_number, frame)
        ignored_sigterm = True

    if callable(original_handler):
        signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
        if ignored_sigterm:
            time.sleep(_REQUEUE_TIMEOUT_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, original_handler)
