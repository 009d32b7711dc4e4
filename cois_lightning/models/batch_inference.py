"""The batched inference loop that training, evaluation and prediction share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from cois_lightning.features import Column
from cois_lightning.runtime.distributed import DistributedContext
from cois_lightning.runtime.hardware import Hardware
from cois_lightning.runtime.out_of_memory import AdaptiveBatcher
from cois_lightning.structures import Batch

BatchFunction = Callable[[Batch], Batch]
"""A function from a batch of inputs to a batch of outputs, with one row per image in each."""


class FeatureProvider(Protocol):
    """A provider of the values of sources, from the feature cache or from pixels in memory."""

    def populate_cache(self, columns: Iterable[Column], rows: Tensor) -> None:
        """Make the values of `columns` available for the images with the indices `rows`."""

    def read_batch(self, columns: dict[str, Any], rows: Tensor) -> Batch:
        """Return the values of `columns`, by name, for the images with the indices `rows`."""


@dataclass(frozen=True)
class BatchRunner:
    """A callable that applies a function to any number of images, in batches and across ranks.

    Attributes:
        provider: Provides the values of the sources.
        sources: The available sources, by their names in a batch.
        hardware: The device, precision and batch size.
        ranks: The distributed processes that share the batches.
        batchers: A batcher for each tuple of source names. It retains the batch size to which an
            out-of-memory error reduced it.
    """

    provider: FeatureProvider
    sources: Mapping[str, Column]
    hardware: Hardware
    ranks: DistributedContext = field(default_factory=DistributedContext)
    batchers: dict[tuple[str, ...], AdaptiveBatcher] = field(default_factory=dict)

    @torch.no_grad()
    def __call__(
        self,
        function: BatchFunction,
        source_names: Iterable[str],
        rows: Tensor,
        batch_size_factor: int = 1,
    ) -> Batch:
        """Apply `function` to the images, without gradients. Every rank must make the same call.

        Args:
            function: Maps a batch of the sources' values to a batch of outputs.
            source_names: The keys of `sources` that `function` reads.
            rows: Indices of the images, `(images,)`.
            batch_size_factor: Multiplies the batch size, for a function that needs little memory.

        Returns:
            The outputs for all of `rows`, in order and on the CPU, on every rank.
        """
        sources = {name: self.sources[name] for name in source_names}
        batch_size = self.hardware.batch_size * batch_size_factor
        batcher = self.batchers.setdefault(tuple(sources), AdaptiveBatcher(batch_size))
        self.provider.populate_cache(sources.values(), rows)

        def run_batch(batch_rows: Tensor) -> Batch:
            """Apply `function` to one batch, and move its outputs to the CPU."""
            with self.hardware.autocast():
                outputs = function(self.provider.read_batch(sources, batch_rows))
            return {name: values.cpu() for name, values in outputs.items()}

        # Ranks take entire batches, so that each image is computed as in a single process.
        indexed_batches = list(enumerate(rows.split(batch_size)))
        local_outputs = {}
        for batch_index, batch_rows in indexed_batches[self.ranks.rank :: self.ranks.world_size]:
            # The batcher splits a batch that doesn't fit in memory, so there can be many outputs.
            local_outputs[batch_index] = list(batcher.map(run_batch, batch_rows))

        outputs_by_index: dict[int, list[Batch]] = {}
        for rank_outputs in self.ranks.gather(local_outputs):
            outputs_by_index |= rank_outputs
        batches = [batch for index in sorted(outputs_by_index) for batch in outputs_by_index[index]]
        return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
