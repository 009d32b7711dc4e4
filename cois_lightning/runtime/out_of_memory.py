"""Detect out-of-memory errors, and recover from them by reducing the batch size."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cois_lightning.errors import UserError

OUT_OF_MEMORY_MESSAGE = (
    "The device has too little memory for the model and one image. Stop other programs on it, or "
    "use the CPU: --device cpu or, in training, trainer.accelerator=cpu."
)
"""The error message for a batch of one image that runs out of memory."""

# MPS, cuDNN and cuBLAS raise a plain RuntimeError.
_OUT_OF_MEMORY_PATTERN = re.compile("out of memory|ALLOC_FAILED|can't allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed memory allocation, on any backend."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return _OUT_OF_MEMORY_PATTERN.search(str(error)) is not None


@contextmanager
def translate_out_of_memory_error(message: str) -> Iterator[None]:
    """Convert an out-of-memory error into a `UserError`, as a context manager or a decorator.

    Args:
        message: The message of the `UserError`.

    Raises:
        UserError: If the block runs out of memory. Other errors propagate unchanged.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(message) from error


class AdaptiveBatcher:
    """Runs inference in batches, and permanently halves the batch size on running out of memory.

    Attributes:
        batch_size: The current batch size.
    """

    def __init__(self, initial_batch_size: int) -> None:
        """Start with batches of `initial_batch_size` items."""
        self.batch_size = initial_batch_size

    def map[Result](self, function: Callable[[Any], Result], items: Any) -> Iterator[Result]:
        """Apply `function` to consecutive slices of `items`.

        Args:
            function: Takes one slice. If it runs out of memory, it is retried on a smaller one.
            items: A sequence or tensor.

        Yields:
            The result for each slice, in order.

        Raises:
            UserError: If a single item runs out of memory.
        """
        start = 0
        while start < len(items):
            batch = items[start : start + self.batch_size]
            try:
                result = function(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise UserError(OUT_OF_MEMORY_MESSAGE) from error
                self.batch_size = len(batch) // 2
            else:
                start += len(batch)
                yield result
