"""The assignment of training and evaluation batches to ranks."""

import numpy as np
import pytest

from cois_lightning.data.samplers import EvalBatchSampler, TrainBatchSampler
from cois_lightning.runtime.distributed import DistributedContext


@pytest.mark.parametrize("image_count", [1, 5, 33, 64])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("is_training", [True, False])
def test_ranks_get_equal_batch_counts_and_cover_every_image(image_count, world_size, is_training):
    indices = np.arange(image_count) * 2
    shards = []
    for rank in range(world_size):
        context = DistributedContext(rank, world_size, world_size)
        if is_training:
            shards.append(list(TrainBatchSampler(indices, 8, 0, lambda: 3, context)))
        else:
            shards.append(list(EvalBatchSampler(indices, 8, context)))
    assert len({len(shard) for shard in shards}) == 1
    batches = [batch for shard in shards for batch in shard]
    assert all(len(batch.indices) > 0 for batch in batches)
    assert {index for batch in batches for index in batch.indices} == set(indices)
