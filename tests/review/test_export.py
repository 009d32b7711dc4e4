"""Exports of some rows, and the format that changes no cell."""

import json

import pytest

from tests.helpers.review import create_client, export_rows, make_scored_rows, write_scores

ROWS = make_scored_rows(20)


@pytest.fixture
def client(tmp_path):
    """A client of the app that serves `ROWS`."""
    return create_client(write_scores(tmp_path / "scored.csv", ROWS))


def export_records(client):
    """Return the objects of the JSON Lines export."""
    return list(map(json.loads, client.get("export?format=jsonl").text.splitlines()))


def test_limit_exports_leading_rows_of_view(client):
    actual = export_rows(client, sort=0, order="descending", limit=10)
    assert [row["id"] for row in actual] == [row["id"] for row in ROWS[:9:-1]]


def test_selected_rows_are_exported_once_in_given_order(client):
    actual = export_rows(client, rows="7.2.7.19")
    assert [row["id"] for row in actual] == [ROWS[index]["id"] for index in (7, 2, 19)]


@pytest.mark.parametrize("query", ["rows=20", "rows=-1", "limit=-1", "format=xlsx"])
def test_invalid_export_is_rejected(client, query):
    assert client.get(f"export?{query}").status_code == 400


@pytest.mark.parametrize(("table_name", "expected"), [("a.csv", "'@bo'"), ("a.xlsx", "@bo'")])
def test_json_export_removes_only_escapes_that_predict_added(tmp_path, table_name, expected):
    row = {"account": "@news24", "text": "'@bo'", "image": "'=a.png", "prediction": "x"}
    scores_path = write_scores(tmp_path / "scored.csv", [row])
    (tmp_path / ".scored.csv.cois").write_text(json.dumps({"table": table_name}))
    actual = export_records(create_client(scores_path))
    assert actual == [row | {"text": expected, "image": "=a.png"}]


def test_json_export_keeps_cells_of_repeated_columns(tmp_path):
    (tmp_path / "scored.csv").write_text("a,a,a_,image,prediction\n1,2,3,b.png,x\n")
    actual = export_records(create_client(tmp_path / "scored.csv"))
    assert actual == [{"a": "1", "a__": "2", "a_": "3", "image": "b.png", "prediction": "x"}]
