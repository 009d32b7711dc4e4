"""Fixtures of the summary tests."""

import pytest

from tests.helpers.summaries import ScoredPosts


@pytest.fixture
def posts(tmp_path, monkeypatch):
    """A `ScoredPosts` in an otherwise empty working directory."""
    monkeypatch.chdir(tmp_path)
    return ScoredPosts()
