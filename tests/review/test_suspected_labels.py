"""`cois review` on the labels that a run's model disputes."""

import shutil

import pytest

from cois_lightning.cli import main
from tests.helpers.review import create_cli_client, put_answer
from tests.helpers.training import RunFiles


@pytest.fixture
def run(small_run, tmp_path):
    """A copy of a run that is undertrained, and so disputes some labels."""
    return RunFiles(shutil.copytree(small_run.directory, tmp_path / "run"))


def test_browse_screen_shows_list_with_images_and_labels(run, monkeypatch):
    predictions = run.read_table("predictions.csv")
    rows = run.read_table("suspected_labels.csv")
    expected_images = {row["image"] for row in predictions if row["label"] != row["prediction"]}
    assert {row["image"] for row in rows} == expected_images

    client = create_cli_client(monkeypatch, run.directory)
    cards = client.get("rows").json()["cards"]
    actual = [(card["image"], card["post"]["label"]) for card in cards]
    assert actual == [(row["image"], row["label"]) for row in rows]
    assert client.get("rows/0/cover").status_code == 200


def test_second_labels_follow_rank_and_are_not_offered_to_summarize(run, monkeypatch):
    client = create_cli_client(monkeypatch, run.directory / "suspected_labels.csv")
    rows = run.read_table("suspected_labels.csv")
    for item_index in range(len(rows)):
        assert put_answer(client, item_index, "positive").status_code == 200
    actual = [row["image"] for row in run.read_table("second_labels.csv")]
    assert actual == [row["image"] for row in rows]
    assert client.get("sample/commands").json() == {}


def test_directory_without_list_is_rejected(tmp_path, capsys):
    assert main(["review", str(tmp_path)]) == 2
    assert "has no suspected_labels.csv" in capsys.readouterr().err
