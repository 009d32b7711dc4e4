"""The text, account and date on cards, and the text on the label screen."""

import pytest

from tests.helpers.review import create_cli_client, write_scores

ROW = {
    "title": "A title",
    "Full Text": "A text " * 40,
    "author.username": "@news24",
    "createdAt": "2024-05-31",
    "image": "a.png",
    "prediction": "cat",
    "score": "",
    "p_cat": 1,
    "p_dog": 0,
}


@pytest.fixture
def scores_path(tmp_path):
    """A scores file of `ROW`."""
    return write_scores(tmp_path / "scored.csv", [ROW])


def test_card_has_truncated_post_and_label_screen_has_full_text(scores_path, monkeypatch):
    client = create_cli_client(monkeypatch, scores_path)
    expected = {"text": ROW["Full Text"][:200], "account": "@news24", "date": "2024-05-31"}
    assert client.get("rows").json()["cards"][0]["post"] == expected
    assert client.get("sample/0/text").json() == ROW["Full Text"]


def test_option_overrides_inferred_column(scores_path, monkeypatch):
    client = create_cli_client(monkeypatch, scores_path, "--text-column", "title")
    assert client.get("sample/0/text").json() == "A title"
