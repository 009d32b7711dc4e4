"""The embeddings of a scores file's rows, from the feature cache or from `cois embed`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.inference.embeddings import average_embeddings
from cois_lightning.inference.embeddings_file import EmbeddingsReader
from cois_lightning.inference.score_files.image_cell import parse_image_cell
from cois_lightning.review.background_task import Progress, ProgressCallback
from cois_lightning.review.model_loader import ModelLoader
from cois_lightning.review.scores_table import ScoresTable
from cois_lightning.storage.text import restore_surrogates

EMBED_REMEDY = (
    "Run `cois embed` on the input of `cois predict`, and restart with --embeddings and its file."
)
"""How the user supplies missing embeddings."""

_NO_VECTOR = -1
_POSTS_PER_CHUNK = 256
_READ_MESSAGE = "Reading embeddings"


@dataclass(frozen=True)
class EmbeddingIndex:
    """One vector for each distinct scored `image` cell. A search compares with all of them.

    Attributes:
        vectors: Unit vectors in float32, `(posts, width)`. A missing embedding is NaN.
        vector_indices: Each row's index into `vectors`, or -1 if it has no embedding, `(rows,)`.
        missing_count: The number of rows that have scores but no embedding.
    """

    vectors: np.ndarray
    vector_indices: np.ndarray
    missing_count: int

    def get_vector(self, row_index: int) -> np.ndarray | None:
        """Return a row's `(width,)` embedding, or None if it has none or is out of range."""
        if not 0 <= row_index < len(self.vector_indices):
            return None
        vector_index = self.vector_indices[row_index]
        return None if vector_index == _NO_VECTOR else self.vectors[vector_index]

    def compute_similarities(self, query: np.ndarray) -> np.ndarray:
        """Compute each row's cosine similarity with a query.

        Args:
            query: A unit vector, `(width,)`.

        Returns:
            `(rows,)`, with NaN for a row that has no embedding.
        """
        similarities = (self.vectors @ query.astype(np.float32))[self.vector_indices]
        similarities[self.vector_indices == _NO_VECTOR] = np.nan
        return similarities


def load_index_from_cache(
    table: ScoresTable, model: ModelLoader, report_progress: ProgressCallback
) -> EmbeddingIndex:
    """Read the embeddings that prediction has cached. Each file is read, to compute its digest.

    Args:
        table: The scores.
        model: The model whose cached embeddings are read.
        report_progress: Receives the number of posts that have been looked up.

    Returns:
        The index. A post has a vector only if all its images are cached.

    Raises:
        UserError: If the model can't be loaded, or no embedding is cached.
    """
    report_progress(Progress("Loading the model"))
    with model.acquire_predictor() as predictor:
        from cois_lightning.inference.embedder import Embedder

        embedder = Embedder(predictor)
    if not embedder.is_cacheable:
        raise UserError(
            f"The encoder of the model {predictor.saved_model.name} was trained, so its embeddings "
            f"aren't cached. {EMBED_REMEDY}"
        )
    cells = _list_scored_cells(table)

    def iter_indexed_vectors() -> Iterator[tuple[int, np.ndarray]]:
        """Yield a post's index with the vector of each of its images."""
        for chunk in batched(enumerate(cells), _POSTS_PER_CHUNK, strict=False):
            report_progress(Progress(_READ_MESSAGE, chunk[0][0], len(cells)))
            pairs = [
                (index, path) for index, cell in chunk for path in table.scores.get_files(cell)
            ]
            post_indices, paths = zip(*pairs, strict=True)
            with model.acquire_predictor():
                vectors = embedder.read_cached_embeddings(paths)
            yield from zip(post_indices, vectors, strict=True)

    index = _build_index(
        table, cells, average_embeddings(iter_indexed_vectors(), len(cells), embedder.width)
    )
    if index is None:
        raise UserError(
            "No image of this table has a cached embedding. They may have been scored on another "
            f"device or with --no-cache, or the cache was cleared. {EMBED_REMEDY}"
        )
    return index


def load_index_from_file(
    table: ScoresTable, file: EmbeddingsReader, report_progress: ProgressCallback
) -> EmbeddingIndex:
    """Read the embeddings that `cois embed` wrote. This needs no model.

    Args:
        table: The scores.
        file: The embeddings, of the posts or of their single images.
        report_progress: Receives the number of embeddings that have been read.

    Returns:
        The index.

    Raises:
        UserError: If the file is invalid, or has none of the table's images.
    """
    report_progress(Progress(_READ_MESSAGE))
    width = file.read_width()
    cells = _list_scored_cells(table)
    pairs = np.array(sorted(_match_file_rows(table, cells, file)), np.int64).reshape(-1, 2)

    def iter_indexed_vectors() -> Iterator[tuple[int, np.ndarray]]:
        """Yield a post's index with each of its vectors, in the order of the file."""
        for pair_index, vector in enumerate(file.iter_vectors(pairs[:, 0])):
            if pair_index % _POSTS_PER_CHUNK == 0:
                report_progress(Progress(_READ_MESSAGE, pair_index, len(pairs)))
            yield pairs[pair_index, 1], vector

    index = _build_index(
        table, cells, average_embeddings(iter_indexed_vectors(), len(cells), width)
    )
    if index is None:
        raise UserError(f"{file.path} has none of this table's images. {EMBED_REMEDY}")
    return index


def _list_scored_cells(table: ScoresTable) -> list[str]:
    """Return the distinct `image` cells of the rows that have scores."""
    return pl.concat(table.iter_scored_images()).unique(maintain_order=True).to_list()


def _match_file_rows(
    table: ScoresTable, cells: Sequence[str], file: EmbeddingsReader
) -> Iterator[tuple[int, int]]:
    """Yield pairs of a row index of `file` and the index into `cells` of a post that it belongs to.

    A post matches a row with an equal cell, or else a row for each of its files, by absolute path.
    """
    rows_by_cell = {cell: row for row, cell in enumerate(file.read_images()) if cell is not None}
    unmatched_indices = []
    for post_index, cell in enumerate(cells):
        if cell in rows_by_cell:
            yield rows_by_cell[cell], post_index
        else:
            unmatched_indices.append(post_index)
    if not unmatched_indices:
        return
    directory = Path(file.metadata.get("cwd", file.path.parent))
    rows_by_path = {
        os.path.realpath(directory / restore_surrogates(cell)): row
        for cell, row in rows_by_cell.items()
        if parse_image_cell(cell) == [cell]
    }
    for post_index in unmatched_indices:
        paths = [os.path.realpath(path) for path in table.scores.get_files(cells[post_index])]
        if all(path in rows_by_path for path in paths):
            yield from ((rows_by_path[path], post_index) for path in paths)


def _build_index(
    table: ScoresTable, cells: Sequence[str], vectors: np.ndarray
) -> EmbeddingIndex | None:
    """Map the table's rows to `vectors`, one for each of `cells`. Return None if all are NaN."""
    present_indices = np.flatnonzero(~np.isnan(vectors[:, 0]))
    if not len(present_indices):
        return None
    present_cells = pl.Series(cells, dtype=pl.String).gather(present_indices)
    row_cells = table.image_column.cells.str.strip_chars()
    vector_indices = row_cells.replace_strict(
        present_cells, pl.Series(present_indices), default=_NO_VECTOR, return_dtype=pl.Int64
    ).to_numpy()
    is_scored = (table.prediction_column.cells != "").to_numpy()
    missing_count = int((is_scored & (vector_indices == _NO_VECTOR)).sum())
    return EmbeddingIndex(vectors, np.where(is_scored, vector_indices, _NO_VECTOR), missing_count)
