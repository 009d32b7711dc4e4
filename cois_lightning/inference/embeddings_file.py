"""Write and read the output file of `cois embed`. This module does not import torch.

A hidden JSON sidecar in the same directory has these keys:

| Key | Value |
|---|---|
| `model` | The digest of the model |
| `text_weights` | The digest of the matching text encoder's weights, or null if there is none |
| `cwd` | The directory from which relative image paths start |
| `written` | The SHA-256 of the file's latest versions |
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.inference.score_files.columns import COLUMN_PREFIX
from cois_lightning.inference.score_files.metadata import get_sidecar_path
from cois_lightning.storage.atomic import write_atomically
from cois_lightning.storage.csv_writer import format_csv
from cois_lightning.storage.digests import compute_file_sha256
from cois_lightning.storage.json_files import read_json, write_json
from cois_lightning.storage.table_reader.table import Table
from cois_lightning.storage.table_writer import OutputBatch, write_table_with_columns

ROWS_PER_BATCH = 4096
"""The number of embeddings that are converted at a time."""

_SIDECAR_KIND = "embed"


def make_embedding_series(vectors: np.ndarray) -> pl.Series:
    """Convert vectors to the column `embedding`.

    Args:
        vectors: `(rows, width)`, in float32.

    Returns:
        A list of floats for each row, or null for a row that is NaN.
    """
    lists = pl.Series("embedding", vectors).arr.to_list()
    is_present = pl.Series(~np.isnan(vectors[:, 0]))
    return pl.select(embedding=pl.when(is_present).then(lists)).to_series()


class EmbeddingsWriter:
    """Writes an embeddings file atomically, and replaces only an unedited earlier one.

    Args:
        path: A .parquet, .jsonl or .csv file.

    Raises:
        UserError: If `path` exists, and is not as this class wrote it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._verify_existing_file()

    def write(
        self, batches: Iterable[OutputBatch], table: Table | None, metadata: dict[str, Any]
    ) -> None:
        """Write the file and its sidecar. If `batches` raises, both are unchanged.

        Args:
            batches: At least one batch of output columns.
            table: The user's table that they extend, or None to write them alone.
            metadata: The sidecar's `model`, `text_weights` and `cwd`.

        Raises:
            UserError: If the file can't be written, or was created or edited in the meantime.
        """
        suffix = self.path.suffix.lower()
        if suffix == ".csv":
            batches = map(_format_lists_as_json, batches)
        try:
            with write_atomically(self.path) as temp_path:
                with temp_path.open("wb") as file:
                    if suffix == ".csv" and table is None:
                        _write_csv(file, batches)
                    else:
                        write_table_with_columns(file, suffix, table, batches)
                # The earlier hash is retained, in case the process is killed before the rename.
                hashes = [*self._verify_existing_file(), compute_file_sha256(temp_path)]
                sidecar_path = get_sidecar_path(self.path, _SIDECAR_KIND)
                write_json(sidecar_path, metadata | {"written": hashes})
        except OSError as error:
            raise UserError(f"Can't write {self.path}: {error.strerror}.") from error

    def _verify_existing_file(self) -> list[str]:
        """Return a list with the existing file's SHA-256, if any. Raise if it is the user's."""
        if not self.path.exists():
            return []
        expected_hashes = _read_sidecar(self.path).get("written")
        if expected_hashes and self.path.is_file():
            sha256 = compute_file_sha256(self.path)
            if sha256 in expected_hashes:
                return [sha256]
        raise UserError(f"{self.path} exists, and isn't as cois embed left it. Name another --out.")


class EmbeddingsReader:
    """The `image` and `embedding` columns of a Parquet file. Only its schema is read at first.

    Args:
        path: The file.

    Attributes:
        path: The file.
        metadata: Its sidecar, which is empty if the file was copied without it.

    Raises:
        UserError: If the file is not Parquet, or lacks one of the two columns.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = _read_sidecar(path)
        remedy = "Name the .parquet file that `cois embed` wrote."
        try:
            rows = pl.scan_parquet(path.resolve(strict=True), glob=False)
            schema = rows.collect_schema()
        except (OSError, pl.exceptions.PolarsError) as error:
            raise UserError(f"{path} is not a readable Parquet file. {remedy}") from error
        image_name = _find_output_column(schema, "image")
        embedding_name = _find_output_column(schema, "embedding")
        embedding_type = schema.get(embedding_name)
        is_list = isinstance(embedding_type, pl.List | pl.Array) and embedding_type.inner.is_float()
        if schema.get(image_name) != pl.String or not is_list:
            raise UserError(f"{path} lacks the columns image and embedding. {remedy}")
        self._image_column = rows.select(image_name)
        self._embedding_column = rows.select(pl.col(embedding_name).cast(pl.List(pl.Float32)))

    def read_images(self) -> pl.Series:
        """Return each row's `image` cell, which is null for a row without an embedding."""
        has_embedding = self._embedding_lengths.is_not_null()
        images = self._image_column.collect().to_series()
        return pl.select(pl.when(has_embedding).then(images)).to_series()

    def read_width(self) -> int:
        """Return the number of dimensions.

        Raises:
            UserError: If the embeddings differ in length, or there is none.
        """
        lengths = self._embedding_lengths.drop_nulls().unique().sort().to_list()
        if len(lengths) != 1 or not lengths[0]:
            raise UserError(
                f"The embeddings in {self.path} have the lengths {lengths}, but must all have one "
                "length. Run `cois embed` again."
            )
        return lengths[0]

    def iter_vectors(self, row_indices: np.ndarray) -> Iterator[np.ndarray]:
        """Read embeddings, holding one batch in memory.

        Args:
            row_indices: Ascending indices of rows that have an embedding. An index may repeat.

        Yields:
            The vector at each index, `(width,)`.
        """
        width = self.read_width()
        start = 0
        for batch in self._embedding_column.collect_batches(chunk_size=ROWS_PER_BATCH):
            first, last = np.searchsorted(row_indices, [start, start + batch.height])
            lists = batch.to_series().gather(row_indices[first:last] - start)
            yield from lists.list.to_array(width).to_numpy()
            start += batch.height

    @cached_property
    def _embedding_lengths(self) -> pl.Series:
        """The length of each row's embedding, or null."""
        lengths = self._embedding_column.select(pl.first().list.len())
        return lengths.collect(engine="streaming").to_series()


def _find_output_column(schema: pl.Schema, name: str) -> str:
    """Return the column `name` with the most prefixes, which is the appended one, or else ""."""
    matches = [column for column in schema if re.fullmatch(f"({COLUMN_PREFIX})*{name}", column)]
    return max(matches, key=len, default="")


def _read_sidecar(path: Path) -> dict[str, Any]:
    """Return the sidecar of an embeddings file, which is empty if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return read_json(get_sidecar_path(path, _SIDECAR_KIND))
    return {}


def _format_lists_as_json(batch: OutputBatch) -> OutputBatch:
    """Convert a batch's embeddings to JSON text, since CSV has no lists."""
    numbers = pl.col(pl.List(pl.Float32)).cast(pl.List(pl.String)).list.join(",")
    appended = batch.appended.with_columns(("[" + numbers + "]").name.keep())
    return OutputBatch(batch.row_indices, appended)


def _write_csv(file: BinaryIO, batches: Iterable[OutputBatch]) -> None:
    """Write the output columns of `batches` alone, with a header."""
    for batch_index, batch in enumerate(batches):
        header = [batch.appended.columns] if batch_index == 0 else []
        file.write(format_csv([*header, *batch.appended.iter_rows()]).encode())
