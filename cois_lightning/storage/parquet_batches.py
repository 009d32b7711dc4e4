"""Buffer a large DataFrame in bounded memory."""

import io
import shutil
import tempfile
import weakref
from pathlib import Path

import polars as pl

_MAX_MEMORY_BYTES = 2**24


class ParquetBatches:
    """Batches of rows as compressed Parquet: in memory while small, and then in temporary files.

    The files are readable by their owner alone. They are deleted with this object, so it must
    outlive the frames that `scan` returns.
    """

    def __init__(self) -> None:
        self._contents: list[bytes] = []
        self._paths: list[Path] = []
        self._directory: Path | None = None

    def append(self, batch: pl.DataFrame) -> None:
        """Append the rows of `batch`, spilling to temporary files beyond the memory limit."""
        buffer = io.BytesIO()
        batch.write_parquet(buffer, compression="lz4", statistics=False)
        self._contents.append(buffer.getvalue())
        if self._directory is None and sum(map(len, self._contents)) > _MAX_MEMORY_BYTES:
            self._directory = Path(tempfile.mkdtemp(prefix="cois-table-"))
            weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)
        if self._directory is not None:
            for content in self._contents:
                self._paths.append(self._directory / f"{len(self._paths)}.parquet")
                self._paths[-1].write_bytes(content)
            self._contents.clear()

    def scan(self, schema: pl.Schema | None = None) -> pl.LazyFrame:
        """Scan all rows lazily.

        Args:
            schema: The columns of the result. With it, a batch may lack columns, which are null.

        Returns:
            The rows, in the order in which they were appended.
        """
        sources = self._paths or self._contents
        return pl.scan_parquet(sources, schema=schema, missing_columns="insert", glob=False)
