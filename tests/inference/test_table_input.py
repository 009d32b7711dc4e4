"""Prediction for tables and data frames, for animations, and in shards."""

import csv
import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

from cois_lightning import load
from cois_lightning.inference.score_files.reader import ScoresReader, parse_number_column
from tests.helpers.images import make_photo
from tests.helpers.predict import read_csv_rows, write_numbered_photos

POSTS = [
    ["id", "text", "Photo", "Score"],
    ["007", ' @ana "hé", a\r\nb; c ', "1.png", "12"],
    ["8", "=1+1", "", "3"],
    ["9", "moved", "C:\\Old\\PICS\\2.PNG", ""],
    ["10", "gone", "nowhere.png", "1e3"],
    ["11", "again", "1.png", "-4"],
    ["12", "broken", "cut.png", "0"],
    ["13", "linked", "https://example.org/media/3.png?name=large", "5"],
]
OUTPUT_COLUMNS = [
    *("image", "prediction", "cois_score", "p_negative", "p_positive"),
    *("image_count", "error"),
]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A working directory whose `pics/` has three images and the unreadable `cut.png`."""
    monkeypatch.chdir(tmp_path)
    write_numbered_photos("pics", 3)
    Path("pics/cut.png").write_text("no image")
    return tmp_path


def write_cells(path, rows, separator=",", encoding="utf-8"):
    """Write a list of rows as delimited text."""
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)


def read_cells(path):
    """Return the header and the rows of a CSV file, as lists."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def predict_scores(run, images):
    """Return the scores that the model of `run` gives to `images`."""
    return [prediction.score for prediction in load(run.directory).predict(images)]


@pytest.mark.parametrize(
    ("separator", "encoding", "title_rows"),
    [
        (",", "utf-8", []),
        (";", "cp1252", [["Photos"], []]),
        ("\t", "utf-16", []),
        (",", "utf-8-sig", []),
    ],
)
def test_output_preserves_every_input_cell(
    cois_predict, small_run, separator, encoding, title_rows
):
    write_cells("posts.csv", [*title_rows, *POSTS, [""] * 4], separator, encoding)
    encoding_args = ["--encoding", encoding] if encoding == "cp1252" else []

    assert cois_predict("posts.csv", "--root", "pics", "--out", "s.csv", *encoding_args) == 0

    cells = read_cells("s.csv")
    assert [row[:4] for row in cells] == POSTS
    assert cells[0][4:] == OUTPUT_COLUMNS

    rows = read_csv_rows("s.csv")
    actual_scores = [float(row["cois_score"]) for row in rows if row["cois_score"]]
    expected_scores = predict_scores(small_run, [f"pics/{number}.png" for number in (1, 2, 1, 3)])
    assert actual_scores == pytest.approx(expected_scores, abs=1e-5)
    no_image_error, missing_error, decode_error = (
        row["error"] for row in rows if not row["cois_score"]
    )
    assert "names no image" in no_image_error
    assert "missing" in missing_error
    assert "can't be read" in decode_error

    shutil.copy("s.csv", "without_sidecar.csv")
    for scores_path in ("s.csv", "without_sidecar.csv"):
        reader = ScoresReader([scores_path])
        assert reader.find_output_column("score") == "cois_score"
        assert reader.classes == ["negative", "positive"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]
)
def test_shards_of_a_table_preserve_arbitrary_text(cois_predict, seed):
    rng = random.Random(seed)

    def generate_text():
        return "".join(rng.choices(" ,;\"'\n\r\t=é😀a", k=rng.randrange(8)))

    header = ["a b", "image", ""]
    rows = [[generate_text(), str(rng.randrange(5)), generate_text()] for _ in range(9)]
    write_cells("pics/posts.csv", [header, *rows])

    for index in range(3):
        shard_args = ("--shard", f"{index}/3", "--out", f"shard{index}.csv")
        assert cois_predict("pics/posts.csv", *shard_args) == 0

    reader = ScoresReader(["shard?.csv"])
    assert reader.columns[:3] == header
    assert [list(row[:3]) for row in reader.iter_rows()] == rows
    assert reader.find_output_column("image") == "cois_image"
    assert not reader.caveats
    assert ScoresReader(["shard1.csv"]).caveats


def test_shards_partition_a_directory(cois_predict):
    for number in range(1, 5):
        cois_predict("pics", "--shard", f"{number}/4", "--out", f"shard{number}.jsonl")

    lines = [line for path in Path().glob("shard*") for line in path.read_text().splitlines()]
    images = [json.loads(line)["image"] for line in lines]
    assert sorted(filter(None, images)) == sorted(map(str, Path("pics").iterdir()))
    assert len(list(ScoresReader(["shard?.jsonl"]).iter_rows())) == 4


def test_output_of_another_shard_is_not_overwritten(cois_predict):
    cois_predict("pics", "--shard", "1/4", "--out", "shard1.jsonl")
    assert cois_predict("pics", "--shard", "2/4", "--out", "shard1.jsonl") == 2


def test_shard_number_above_the_count_is_rejected(cois_predict):
    assert cois_predict("pics", "--shard", "5/4") == 2


def test_workbook_text_is_escaped_against_formulas(cois_predict, capsys):
    workbook = openpyxl.Workbook()
    for row in (["post", "note", "media"], [1, "=A1", "2.png"], [2, "fine", None]):
        workbook.active.append(row)
    workbook.active["B2"].data_type = "s"
    workbook.save("posts.xlsx")
    capsys.readouterr()

    assert cois_predict("posts.xlsx") == 0

    _, scored_row, error_row = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert scored_row[:4] == ["1", "'=A1", "2.png", str(Path("pics/2.png"))]
    assert error_row[-1]


def test_input_table_is_not_overwritten(cois_predict):
    write_cells("posts.csv", POSTS)
    assert cois_predict("posts.csv", "--out", "posts.csv") == 2
    assert read_cells("posts.csv") == POSTS


def test_output_is_overwritten_only_by_the_same_job(cois_predict):
    write_cells("posts.csv", POSTS)
    write_cells("other.csv", POSTS[:2])
    for _ in range(2):
        assert cois_predict("posts.csv", "--out", "s.csv") == 0
    assert cois_predict("other.csv", "--out", "s.csv") == 2
    assert cois_predict("pics", "--out", "s.csv") == 2


def test_edited_output_is_not_overwritten(cois_predict):
    write_cells("posts.csv", POSTS)
    assert cois_predict("posts.csv", "--out", "s.csv") == 0
    edited_cells = [*read_cells("s.csv"), ["my note"]]
    write_cells("s.csv", edited_cells)

    assert cois_predict("posts.csv", "--out", "s.csv") == 2

    assert read_cells("s.csv") == edited_cells


def test_ambiguous_image_column_must_be_specified(cois_predict, capsys):
    write_cells("posts.csv", [["front", "back"], ["1.png", "2.png"]])
    assert cois_predict("posts.csv") == 2
    assert "--image-column" in capsys.readouterr().err

    assert cois_predict("posts.csv", "--image-column", "Back") == 0
    assert "2.png,p" in capsys.readouterr().out


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frame_is_copied_and_gains_the_output_columns(small_run, library):
    frame = library.DataFrame({"file": ["2.png", None, "1.png"], "score": [5, 6, 7]})
    if library is pd:
        frame.index = [9, 9, 2]

    actual = load(small_run.directory).predict(frame, root="pics")

    assert type(actual) is type(frame)
    assert list(actual.columns) == ["file", "score", *OUTPUT_COLUMNS]
    assert actual[["file", "score"]].equals(frame)
    assert len(frame.columns) == 2
    second_score, first_score = predict_scores(small_run, ["pics/2.png", "pics/1.png"])
    expected_scores = [second_score, np.nan, first_score]
    assert actual["cois_score"].to_numpy() == pytest.approx(expected_scores, nan_ok=True)
    assert "names no image" in actual["error"].to_list()[1]


def test_animation_row_has_the_mean_and_extremes_of_its_frames(cois_predict, small_run):
    assert cois_predict("pics", "--out", "s.csv") == 0
    assert "frames" not in read_cells("s.csv")[0]

    frames = [make_photo(seed, 60, 40) for seed in range(4)]
    frames[0].save(
        "pics/a.webp", save_all=True, append_images=frames[1:], duration=500, lossless=True
    )
    Path("pics/cut.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    frame_scores = predict_scores(small_run, frames)
    frame_seconds = [0.25, 0.75, 1.25, 1.75]
    expected = {
        "score": np.mean(frame_scores),
        "frames": 4,
        "score_low": min(frame_scores),
        "low_at": frame_seconds[np.argmin(frame_scores)],
        "score_high": max(frame_scores),
        "high_at": frame_seconds[np.argmax(frame_scores)],
    }

    for _ in range(2):  # the second job keeps the row, and still writes the timeline
        assert cois_predict("pics", "--out", "s.csv", "--timeline", "t.csv") == 0
        rows = {Path(row["image"]).name: row for row in read_csv_rows("s.csv")}
        actual = parse_number_column([rows["a.webp"][column] for column in expected])
        assert actual == pytest.approx(list(expected.values()), abs=1e-5)
        assert rows["cut.mp4"]["error"]
        assert rows["1.png"]["score"]
        assert not rows["1.png"]["frames"]
        timeline_scores = parse_number_column([row[3] for row in read_cells("t.csv")[1:]])
        assert timeline_scores == pytest.approx(frame_scores, abs=1e-5)
    assert not Path(".s.csv.dropped").exists()
