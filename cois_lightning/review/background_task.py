"""Compute a value once in a background thread, while requests poll for its progress."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

_WAIT_TIMEOUT_SECONDS = 0.3


class Progress(NamedTuple):
    """The state of a running task.

    Attributes:
        message: The current step, for the user.
        completed_count: The number of items that the step has processed.
        total_count: Its number of items, or 0 if that is unknown.
    """

    message: str
    completed_count: int = 0
    total_count: int = 0


type ProgressCallback = Callable[[Progress], None]
"""A function through which a task reports its progress."""


class TaskPendingError(Exception):
    """The requested result is still being computed.

    Attributes:
        progress: The task's latest report.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress.message)
        self.progress = progress


class BackgroundTask[Result]:
    """A computation that starts at the first request for its result. It is thread-safe.

    Args:
        function: Computes the result, and reports its progress to the callback that it receives.
    """

    def __init__(self, function: Callable[[ProgressCallback], Result]) -> None:
        self._function = function
        self._future: Future[Result] | None = None
        self._progress = Progress("Starting")
        self._lock = threading.Lock()

    def get_result(self) -> Result:
        """Start the task if necessary, and wait briefly for its result.

        If the task has failed, this raises its exception, and the next call starts it again.

        Returns:
            The function's result.

        Raises:
            TaskPendingError: If the task is still running.
        """
        with self._lock:
            if self._future is None:
                self._future = Future()
                # Unlike an executor's thread, a daemon thread doesn't delay the exit after Ctrl-C.
                threading.Thread(
                    target=self._run_function, args=[self._future], daemon=True
                ).start()
            future = self._future
        if not wait([future], _WAIT_TIMEOUT_SECONDS).done:
            raise TaskPendingError(self._progress)
        with self._lock:
            if future.exception() and self._future is future:
                self._future = None
        return future.result()

    def _run_function(self, future: Future[Result]) -> None:
        """Call the function, and store its result or its exception in `future`."""
        try:
            future.set_result(self._function(self._set_progress))
        except Exception as error:
            future.set_exception(error)

    def _set_progress(self, progress: Progress) -> None:
        """Record the task's latest report."""
        self._progress = progress
