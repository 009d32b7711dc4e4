"""Batch samplers, and the torch dataset that reads the batches which they describe."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from cois_lightning.cache.store import FeatureDirectory
from cois_lightning.data.augment import Augmentation
from cois_lightning.features import ImageFile
from cois_lightning.runtime.distributed import DistributedContext
from cois_lightning.structures import Batch


class BatchIndices(NamedTuple):
    """The key by which a sampler requests one batch from a `BatchDataset`.

    Attributes:
        indices: `(batch,)` dataset indices.
        epoch: The epoch, which seeds the augmentation, or None for an evaluation batch.
    """

    indices: np.ndarray
    epoch: int | None


@dataclass
class TrainBatchSampler(DistributedSampler[BatchIndices]):
    """Shuffles the training images by seed and epoch, and shards each batch across the ranks.

    It is a `DistributedSampler` so that Lightning does not shard it again.

    Attributes:
        indices: The dataset indices of the training images.
        batch_size: The maximum global batch size, whatever the number of ranks.
        seed: The run's seed.
        get_epoch: Returns the current epoch.
        ranks: The distributed context of this process.
    """

    indices: np.ndarray
    batch_size: int
    seed: int
    get_epoch: Callable[[], int]
    ranks: DistributedContext

    def __len__(self) -> int:
        """Return the number of batches per epoch."""
        return math.ceil(len(self.indices) / self.batch_size)

    def __iter__(self) -> Iterator[BatchIndices]:
        """Yield this rank's shard of each batch of the current epoch."""
        epoch = self.get_epoch()
        world_size = self.ranks.world_size
        shuffled_indices = np.random.default_rng((self.seed, epoch)).permutation(self.indices)
        # Batches of nearly equal size avoid a last batch of one image.
        for batch in np.array_split(shuffled_indices, len(self)):
            padded_batch = np.resize(batch, max(len(batch), world_size))  # no rank gets nothing
            yield BatchIndices(padded_batch[self.ranks.rank :: world_size], epoch)


@dataclass
class EvalBatchSampler(DistributedSampler[BatchIndices]):
    """Assigns entire evaluation batches to the ranks, so that results match a single process's.

    Batches are repeated until every rank has equally many. The caller that gathers the results
    must drop the repeats.

    Attributes:
        indices: The dataset indices of the images to evaluate.
        batch_size: The number of images per batch.
        ranks: The distributed context of this process.
    """

    indices: np.ndarray
    batch_size: int
    ranks: DistributedContext

    def __len__(self) -> int:
        """Return the number of batches of each rank."""
        return math.ceil(len(self.indices) / (self.batch_size * self.ranks.world_size))

    def __iter__(self) -> Iterator[BatchIndices]:
        """Yield the batches of this rank."""
        starts = range(0, len(self.indices), self.batch_size)
        world_size = self.ranks.world_size
        for batch_index in range(self.ranks.rank, len(self) * world_size, world_size):
            start = starts[batch_index % len(starts)]
            yield BatchIndices(self.indices[start : start + self.batch_size], epoch=None)


@dataclass
class BatchDataset(Dataset[Batch]):
    """A torch dataset whose items are entire batches, read from tensors or the feature cache.

    Attributes:
        columns: For each key of a batch, a tensor with one row per image, or a cache directory.
        files: The file of each image, by dataset index.
        augmentation: The augmentation whose per-image transforms apply to training batches.
        seed: The run's seed.
    """

    columns: Mapping[str, Tensor | FeatureDirectory]
    files: Sequence[ImageFile]
    augmentation: Augmentation
    seed: int

    @property
    def is_streaming(self) -> bool:
        """Whether any column is read from disk for each batch."""
        return any(isinstance(column, FeatureDirectory) for column in self.columns.values())

    def __getitem__(self, request: BatchIndices) -> Batch:
        """Return `index` and the requested rows of every column, augmented if for training."""
        indices = torch.from_numpy(request.indices.copy())
        batch = {"index": indices}
        for name, column in self.columns.items():
            if isinstance(column, FeatureDirectory):
                batch[name] = column.read([self.files[index] for index in request.indices])
            else:
                batch[name] = column.index_select(0, indices.to(column.device, non_blocking=True))
        if request.epoch is None:
            return batch
        return self.augmentation.transform_images(batch, self.seed, request.epoch)
