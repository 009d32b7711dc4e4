"""Rank a table's rows by the similarity of their images to a phrase, or to another row's image."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cois_lightning.errors import UserError
from cois_lightning.inference.embeddings_file import EmbeddingsReader
from cois_lightning.review.background_task import BackgroundTask, Progress, ProgressCallback
from cois_lightning.review.embedding_index import (
    EMBED_REMEDY,
    EmbeddingIndex,
    load_index_from_cache,
    load_index_from_file,
)
from cois_lightning.review.model_loader import ModelLoader
from cois_lightning.review.scores_table import ScoresTable

_MAX_CACHED_QUERIES = 8  # so that paging and filtering don't repeat a search


class SearchResult(NamedTuple):
    """The similarity of every row to one query.

    Attributes:
        similarities: Cosine similarities, `(rows,)`, with NaN for a row that has no embedding.
        caveat: A warning that scored rows lack embeddings, or "" if none does.
    """

    similarities: np.ndarray
    caveat: str

    def rank_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return those of `row_indices` that have an embedding, the most similar first."""
        candidates = row_indices[~np.isnan(self.similarities[row_indices])]
        return candidates[np.argsort(-self.similarities[candidates], kind="stable")]


class ImageSearch:
    """Searches the images of one table. What a search needs is loaded at the first one.

    Args:
        table: The scores.
        model: Provides the text encoder, and identifies the cached embeddings.
        embeddings_file: The embeddings to use instead of the cached ones, from `--embeddings`.
    """

    def __init__(
        self, table: ScoresTable, model: ModelLoader, embeddings_file: EmbeddingsReader | None
    ) -> None:
        self._table = table
        self._model = model
        self._embeddings_file = embeddings_file
        self._index = BackgroundTask(self._load_index)
        self._text_encoder = BackgroundTask(self._load_text_encoder)
        self._get_result = lru_cache(_MAX_CACHED_QUERIES)(self._compute_result)

    def search(self, query: str | int) -> SearchResult:
        """Compare every row with a query.

        Args:
            query: A phrase, or the index of the row whose images are the query.

        Returns:
            The similarities.

        Raises:
            TaskPendingError: While the model or the embeddings are loading.
            UserError: If there are no embeddings, the queried row has none, or a phrase has no
                matching text encoder.
        """
        return self._get_result(query)

    def _compute_result(self, query: str | int) -> SearchResult:
        """Compute the result of `search`, without the cache."""
        vector: np.ndarray | None
        if isinstance(query, str):
            # The text encoder comes first, since its absence is reported sooner.
            embed_text = self._text_encoder.get_result()
            index = self._index.get_result()
            vector = embed_text(query)
            self._check_width(len(vector), index)
        else:
            index = self._index.get_result()
            vector = index.get_vector(query)
        if vector is None:
            raise UserError(f"Row {int(query) + 1:,} has no embedding. {EMBED_REMEDY}")
        caveat = ""
        if index.missing_count:
            caveat = (
                f"The search omits scored rows without an embedding: {index.missing_count:,}. "
                f"{EMBED_REMEDY}"
            )
        return SearchResult(index.compute_similarities(vector), caveat)

    def _load_index(self, report_progress: ProgressCallback) -> EmbeddingIndex:
        """Load the embeddings from the file if there is one, and otherwise from the cache."""
        if self._embeddings_file:
            return load_index_from_file(self._table, self._embeddings_file, report_progress)
        return load_index_from_cache(self._table, self._model, report_progress)

    def _load_text_encoder(self, report_progress: ProgressCallback) -> Callable[[str], np.ndarray]:
        """Load the model's text encoder, and check that it belongs to the file's embeddings."""
        report_progress(Progress("Loading the model"))
        with self._model.acquire_predictor() as predictor:
            from cois_lightning.inference.embedder import Embedder

            embedder = Embedder(predictor)
        report_progress(Progress("Loading the text encoder"))
        embed_text = embedder.load_text_encoder()
        file = self._embeddings_file
        if file and file.metadata and file.metadata["text_weights"] != embedder.text_weights_digest:
            raise self._make_mismatch_error()
        embed_text("a photo")  # reads the memory-mapped weights, which would delay the first search
        return embed_text

    def _check_width(self, text_width: int, index: EmbeddingIndex) -> None:
        """Raise if the embeddings don't have `text_width` dimensions, as a file's may not."""
        if text_width != index.vectors.shape[1]:
            raise self._make_mismatch_error()

    def _make_mismatch_error(self) -> UserError:
        """Create the error for an embeddings file that the text encoder doesn't match."""
        assert self._embeddings_file
        return UserError(
            f"{self._embeddings_file.path} has the embeddings of another encoder than this "
            "model's, so a phrase can't be compared with them. Give `cois embed` and `cois review` "
            "the same --model."
        )
