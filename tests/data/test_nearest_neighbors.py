"""The exact and the approximate nearest-neighbor search."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch.nn.functional import normalize

from cois_lightning.data.duplicates import nearest_neighbors
from cois_lightning.data.duplicates.nearest_neighbors import find_nearest_pairs


def rotate_randomly(vectors, cosine):
    """Return a random unit vector for each of `vectors`, with cosine similarity `cosine` to it."""
    noise = torch.randn_like(vectors)
    orthogonal = normalize(noise - (noise * vectors).sum(1, keepdim=True) * vectors)
    return cosine * vectors + (1 - cosine**2) ** 0.5 * orthogonal


@pytest.mark.parametrize("vector_count", [1, 3, 1200])
def test_exact_search_matches_scikit_learn(vector_count):
    torch.manual_seed(vector_count)
    vectors = normalize(torch.randn(vector_count, 6))
    reference = NearestNeighbors(n_neighbors=min(4, vector_count)).fit(vectors)
    _, neighbor_indices = reference.kneighbors(vectors)
    expected = {
        tuple(sorted((index, neighbor)))
        for index, *neighbors in neighbor_indices.tolist()
        for neighbor in neighbors
    }
    assert set(map(tuple, find_nearest_pairs(vectors, 3).tolist())) == expected


@pytest.mark.parametrize(
    ("cosine", "min_recall"), [pytest.param(0.97, 1, marks=pytest.mark.slow), (0.901, 0.99)]
)
def test_tree_search_recalls_near_duplicates(monkeypatch, cosine, min_recall):
    # Small leaves make the trees of 4,000 vectors as deep as those of 100,000.
    monkeypatch.setattr(nearest_neighbors, "_MAX_LEAF_SIZE", 32)
    monkeypatch.setattr(nearest_neighbors, "MAX_EXACT_SEARCH_SIZE", 0)
    torch.manual_seed(0)
    originals = normalize(torch.randn(2000, 144))
    pairs = find_nearest_pairs(torch.cat([originals, rotate_randomly(originals, cosine)]), 3)
    recalled_count = (np.diff(pairs) == 2000).sum()
    assert recalled_count >= 2000 * min_recall
    assert len(pairs) >= 4000 * 3 / 2
