"""Divide the images or table rows of a prediction job among shards."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from cois_lightning.errors import UserError


class Shard(NamedTuple):
    """One shard of a job.

    Attributes:
        number: The shard's number, from 1 to `shard_count`.
        shard_count: The number of shards in the job.
    """

    number: int = 1
    shard_count: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        """Parse the value of `--shard`.

        Args:
            text: `K/N`. Shard 0 is shard N, so that a job array may count from 0 or from 1.

        Returns:
            The shard.

        Raises:
            UserError: If `text` has another form, or K exceeds N.
        """
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", text.strip())
        if not match or int(match[1]) > int(match[2]):
            raise UserError(f"--shard is {text}, and must be like 2/8, for the second of eight.")
        number = int(match[1])
        shard_count = int(match[2])
        return cls(number or shard_count, shard_count)

    def contains_image(self, path: str) -> bool:
        """Test whether an image file belongs to this shard.

        Only the file name is hashed, so the assignment is stable when files are added or the
        directory is spelled differently.

        Args:
            path: The image's path.

        Returns:
            True for exactly one of the job's shards.
        """
        name_hash = xxh3_64_intdigest(os.fsencode(Path(path).name))
        return name_hash % self.shard_count == self.number - 1

    def get_row_range(self, row_count: int) -> range:
        """Return this shard's contiguous rows of a table.

        Args:
            row_count: The number of rows in the full table.

        Returns:
            The row indices.
        """
        start = (self.number - 1) * row_count // self.shard_count
        stop = self.number * row_count // self.shard_count
        return range(start, stop)


UNSHARDED = Shard()
"""The only shard of a job that is not divided."""
