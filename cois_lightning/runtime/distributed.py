"""A process's rank in a distributed run, and collective operations between the ranks."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process among the processes of one run.

    The default is a single process, which needs no process group. Otherwise every rank must call
    the same methods in the same order.

    Attributes:
        rank: The global rank of this process.
        world_size: The number of processes on all nodes.
        local_world_size: The number of processes on each node.
    """

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1

    @property
    def is_global_zero(self) -> bool:
        """Whether this process has global rank 0, and so writes the run's files."""
        return self.rank == 0

    @property
    def local_rank(self) -> int:
        """The rank of this process on its node."""
        return self.rank % self.local_world_size

    def barrier(self) -> None:
        """Wait until every rank has reached this call."""
        if self.world_size > 1:
            dist.barrier()

    def gather[Value](self, value: Value) -> list[Value]:
        """Return the picklable `value` of every rank, in rank order, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast[Value](self, value: Value) -> Value:
        """Return the picklable `value` of rank 0, on every rank."""
        return self.gather(value)[0]

    def is_shared_directory(self, directory: Path) -> bool:
        """Test whether a directory is on a file system that all ranks share.

        Args:
            directory: This rank's path to the directory. Rank 0 creates it if it is missing.

        Returns:
            Whether every rank sees a file that rank 0 writes there.
        """
        marker_name = self.broadcast(f".{uuid.uuid4().hex[:12]}.partial")
        marker_path = directory / marker_name
        if self.is_global_zero:
            directory.mkdir(parents=True, exist_ok=True)
            marker_path.touch()
        self.barrier()
        is_shared = all(self.gather(marker_path.exists()))
        if self.is_global_zero:
            marker_path.unlink()
        return is_shared
