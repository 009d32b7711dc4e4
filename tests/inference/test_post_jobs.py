"""`cois predict` on posts with several images, in each format, and on changed or copied jobs."""

import errno
import gc
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

from cois_lightning import load
from cois_lightning.analysis.labeled_sample import LabelFileOptions, read_labeled_sample
from cois_lightning.analysis.scored_images import ScoredImages
from cois_lightning.cli import main
from cois_lightning.data.resolver.tables import read_image_table
from cois_lightning.errors import UserError
from cois_lightning.inference.predictor import Predictor
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.storage import parquet_batches
from cois_lightning.storage.table_writer import OutputBatch, write_table_with_columns
from tests.helpers.images import make_photo
from tests.helpers.predict import read_csv_rows, write_numbered_photos

POST_ID = 1700000000000000001
IMAGE_LISTS = [["1.png"], ["2.png", "3.png", "cut.png"], [], ["3.png", "gone.png", "1.png"]]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A working directory with `photos/`, and a `posts.csv` of the posts in `IMAGE_LISTS`."""
    directory = tmp_path / "project"
    write_numbered_photos(directory / "photos", 3)
    monkeypatch.chdir(directory)
    Path("photos/cut.png").write_text("no image")
    lines = (f"{POST_ID + index},{'|'.join(names)}\n" for index, names in enumerate(IMAGE_LISTS))
    Path("posts.csv").write_text("id,media\n" + "".join(lines))
    return directory


def test_post_outputs_are_the_means_over_its_images(multitask_model):
    output_args = ["--out", "s.csv", "--per-image", "i.csv"]
    assert main(["predict", "posts.csv", "--model", str(multitask_model), *output_args]) == 0

    posts = read_csv_rows("s.csv")
    assert [post["image_count"] for post in posts] == ["1", "2", "0", "2"]
    assert "can't be read" in posts[1]["error"]
    assert "gone.png is missing" in posts[3]["error"]
    predictor = load(multitask_model)
    for post, numbers in zip([posts[0], posts[1], posts[3]], [(1,), (2, 3), (3, 1)], strict=True):
        paths = [Path(f"photos/{number}.png") for number in numbers]
        actual_paths = ScoresReader(["s.csv"]).get_files(post["image"])
        assert [path.resolve() for path in actual_paths] == [path.resolve() for path in paths]
        outputs = pd.DataFrame(prediction.columns for prediction in predictor.predict(paths))
        means = outputs.mean(numeric_only=True)
        actual_means = [float(post[name]) for name in means.index]
        assert actual_means == pytest.approx(means.tolist(), abs=1e-5)
        sentiments = ["p_negative", "p_neutral", "p_positive"]
        assert f"p_{post['prediction']}" == means[sentiments].idxmax()
        assert f"p_{post['emotion']}" == means.filter(like="p_").drop(sentiments).idxmax()
    per_image = [
        (int(row["id"]) - POST_ID, Path(row["image"]).stem) for row in read_csv_rows("i.csv")
    ]
    assert per_image == [(0, "1"), (1, "2"), (1, "3"), (1, "cut"), (3, "3"), (3, "1")]


@pytest.mark.parametrize("input_suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("output_suffix", [".csv", ".jsonl", ".parquet"])
def test_table_formats_give_the_same_rows_and_exact_ids(cois_predict, input_suffix, output_suffix):
    ids = [POST_ID + index for index in range(4)]
    frame = pl.DataFrame({"id": ids, "media": IMAGE_LISTS, "user": [{"name": "=a"}] * 4})
    path = f"posts{input_suffix}"
    if input_suffix == ".jsonl":
        frame.write_ndjson(path)
    else:
        frame.write_parquet(path)
    assert cois_predict("posts.csv", "--out", "expected.csv") == 0
    for _ in range(2):
        assert cois_predict(path, "--out", f"s{output_suffix}") == 0
    columns = ["id", "image", "prediction", "image_count", "error"]
    actual = list(ScoresReader([f"s{output_suffix}"]).iter_rows(columns))
    expected = list(ScoresReader(["expected.csv"]).iter_rows(columns))
    assert actual == expected
    if output_suffix == ".csv":
        assert read_csv_rows("s.csv")[0]["user.name"] == "'=a"
    elif output_suffix == ".jsonl":
        assert pl.read_ndjson("s.jsonl").select(frame.columns).equals(frame)
    else:
        assert pl.read_parquet("s.parquet").select("id", "media").equals(frame.drop("user"))


def test_directory_job_resumes_from_parquet_output(cois_predict):
    assert cois_predict("photos/1.png", "--out", "s.parquet") == 0
    assert cois_predict("photos", "--out", "s.parquet") == 0
    assert cois_predict("photos", "--out", "s.csv") == 0
    actual = pl.read_parquet("s.parquet")
    expected = pl.read_csv("s.csv")
    assert actual.schema == expected.schema
    assert actual["score"].to_list()[:3] == pytest.approx(expected["score"].to_list()[:3], abs=1e-5)


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frame_list_column_matches_table_scores(cois_predict, small_run, library):
    cois_predict("posts.csv", "--out", "s.csv")
    actual = load(small_run.directory).predict(library.DataFrame({"media": IMAGE_LISTS}), "photos")
    expected = [float(row["score"] or "nan") for row in read_csv_rows("s.csv")]
    assert actual["score"].to_numpy() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert actual["image_count"].to_list() == [1, 2, 0, 2]


def test_data_frame_column_accepts_images_and_paths(small_run):
    image = Image.open("photos/2.png")
    frame = pd.DataFrame({"image": ["1.png", image, None, np.array(image)]})
    predictor = load(small_run.directory)
    first, second = predictor.predict(["1.png", "2.png"], root="photos")
    expected = [first.score, second.score, np.nan, second.score]
    actual = predictor.predict(frame, root="photos")["score"].to_numpy()
    assert actual == pytest.approx(expected, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("source", ["photos", "posts.csv"])
@pytest.mark.parametrize("is_released_metadata", [False, True])
def test_copied_project_resumes_without_scoring(
    cois_predict, monkeypatch, source, is_released_metadata
):
    cois_predict(source, "--out", "s.csv")
    expected = read_csv_rows("s.csv")
    if is_released_metadata:
        for path in Path().rglob(".*.cois"):
            metadata = json.loads(path.read_text())
            released_keys = metadata.keys() - {"output", "table_sha256"}
            path.write_text(json.dumps({key: metadata[key] for key in released_keys}))
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("../copy")
    monkeypatch.setattr(Predictor, "compute_logits", None)  # nothing is scored again
    assert cois_predict(source, "--out", "s.csv") == 0
    assert read_csv_rows("s.csv") == expected


def test_resume_from_another_directory_keeps_earlier_rows(cois_predict, monkeypatch):
    cois_predict("photos/1.png", "--out", "s.csv")
    Path("other/photos").mkdir(parents=True)
    make_photo(9, 60, 40).save("other/photos/1.png")
    earlier_path = Path("photos/1.png").absolute()
    monkeypatch.chdir("other")
    assert cois_predict("photos", "--out", "../s.csv") == 0
    actual = [Path(row["image"]) for row in read_csv_rows("../s.csv")]
    assert actual == [earlier_path, Path("photos/1.png")]


def test_updated_table_may_add_rows_but_not_remove_them(cois_predict, capsys):
    cois_predict("posts.csv", "--out", "s.csv")
    Path("posts.csv").write_text(Path("posts.csv").read_text() + "5,2.png\n")
    assert cois_predict("posts.csv", "--out", "s.csv") == 0
    expected = read_csv_rows("s.csv")
    assert len(expected) == 5
    Path("posts.csv").write_text("id,media\n6,2.png\n")
    assert cois_predict("posts.csv", "--out", "s.csv") == 2
    assert "no longer has" in capsys.readouterr().err
    assert read_csv_rows("s.csv") == expected


def test_table_modified_during_the_job_is_an_error(cois_predict, monkeypatch, capsys):
    compute_logits = Predictor.compute_logits

    def append_row(predictor, images):
        with Path("posts.csv").open("a") as file:
            file.write("5,2.png\n")
        return compute_logits(predictor, images)

    monkeypatch.setattr(Predictor, "compute_logits", append_row)
    assert cois_predict("posts.csv", "--out", "s.csv") == 2
    assert "changed while" in capsys.readouterr().err
    assert cois_predict("posts.csv", "--out", "s.csv") == 0
    assert len(read_csv_rows("s.csv")) == 5


def test_shard_with_wrong_root_fails(cois_predict):
    Path("empty").mkdir()
    assert cois_predict("posts.csv", "--root", "empty", "--shard", "1/2", "--out", "s.csv") == 2


@pytest.mark.parametrize("source", ["photos", "posts.csv"])
def test_animation_columns_are_in_every_shard(cois_predict, source):
    make_photo(1, 60, 40).save(
        "photos/gone.png", save_all=True, append_images=[make_photo(2, 60, 40)]
    )
    for number in (1, 2, 3):
        cois_predict(source, "--shard", f"{number}/3", "--out", f"s{number}.csv")
    assert cois_predict(source, "--out", "unsharded.csv") == 0
    headers = {path.read_text().partition("\n")[0] for path in Path().glob("[su]*.csv")}
    assert len(headers) == 1
    assert ScoresReader(["s?.csv"]).row_count == ScoresReader(["unsharded.csv"]).row_count


@pytest.mark.parametrize("source", ["photos", "posts.csv"])
@pytest.mark.parametrize("has_sidecars", [True, False])
def test_overlapping_shards_are_rejected(cois_predict, source, has_sidecars):
    for number in (1, 2):
        cois_predict(source, "--shard", f"{number}/2", "--out", f"s{number}.csv")
    cois_predict(source, "--out", "s.csv")
    if not has_sidecars:
        for path in list(Path().glob(".*.cois")):
            path.unlink()
    assert ScoresReader(["s?.csv"]).row_count == 4
    with pytest.raises(UserError, match="overlap"):
        ScoresReader(["s*.csv"])


def test_shards_of_different_tables_are_rejected(cois_predict):
    cois_predict("posts.csv", "--shard", "1/2", "--out", "s1.csv")
    Path("posts.csv").write_text(Path("posts.csv").read_text() + "5,2.png\n6,1.png\n")
    cois_predict("posts.csv", "--shard", "2/2", "--out", "s2.csv")
    with pytest.raises(UserError, match="different tables"):
        ScoresReader(["s?.csv"])


def test_detected_format_and_image_column_are_logged(cois_predict, capsys):
    cois_predict("posts.csv")
    messages = capsys.readouterr().err
    assert "posts.csv: comma-separated, encoding utf-8." in messages
    assert "images from the column media. Matched 3 of 4 rows: 3 by file name." in messages


def test_thumbnail_is_skipped_if_its_original_exists(cois_predict, capsys):
    for name in ("1_thumb.jpg", "2.png_thumb.jpg", "green_thumb.jpg"):
        make_photo(1, 30, 20).save(f"photos/{name}")
    assert cois_predict("photos", "--out", "s.csv") == 0
    actual = [Path(row["image"]).stem for row in read_csv_rows("s.csv")]
    assert actual == ["1", "2", "3", "cut", "green_thumb"]
    assert "Skipped 2" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_table_writer_raises_enospc_on_a_full_disk(suffix):
    table = read_image_table(Path("posts.csv"), None, None, None, has_labels=False)
    batch = OutputBatch(pl.Series([0]), pl.DataFrame({"score": [0.5]}))
    with Path("/dev/full").open("wb", buffering=0) as file, pytest.raises(OSError) as raised:
        write_table_with_columns(file, suffix, table, [batch])
    assert raised.value.errno == errno.ENOSPC


def test_large_table_spills_to_temporary_files_and_reports_enospc(
    cois_predict, monkeypatch, tmp_path, capsys
):
    def fail_write(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    cois_predict("posts.csv", "--out", "expected.csv")
    monkeypatch.setattr(parquet_batches, "_MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cois_predict("posts.csv", "--out", "s.csv") == 0
    assert read_csv_rows("s.csv") == read_csv_rows("expected.csv")
    gc.collect()
    assert not list(tmp_path.glob("cois-table-*"))
    monkeypatch.setattr(Path, "write_bytes", fail_write)
    assert cois_predict("posts.csv") == 2
    assert "TMPDIR" in capsys.readouterr().err


def test_leading_tilde_in_a_file_name_is_not_expanded(cois_predict):
    make_photo(1, 60, 40).save("~1.png")
    for _ in range(2):
        assert cois_predict("~1.png", "--out", "s.csv") == 0
    assert ScoresReader(["s.csv"]).resolve_image_path(read_csv_rows("s.csv")[0]["image"]).is_file()


@pytest.mark.parametrize("column", ["id", "media", "image"])
def test_label_matches_one_post_by_any_key_column(cois_predict, column):
    Path("posts.csv").write_text("id,media\n7,1.png\n8,2.png|3.png\n9,2.png|3.png\n10,3.png\n")
    cois_predict("posts.csv", "--out", "s.parquet")
    cells = {"id": ["7", "8"], "media": ["1.png", "2.png|3.png"], "image": ["1", "3.PNG 2.PNG"]}
    Path("labels.csv").write_text(
        f"{column},label\n{cells[column][0]},pos\n{cells[column][1]},neg\n"
    )
    posts = ScoredImages(ScoresReader(["s.parquet"]))
    labels = read_labeled_sample(LabelFileOptions(Path("labels.csv")), posts)
    assert posts.row_counts.tolist() == [1, 2, 1]
    assert labels.image_indices.tolist() == [0, 1]
    assert labels.values.tolist() == [[0, 1], [1, 0]]


def test_per_image_labels_for_post_scores_are_rejected(cois_predict):
    cois_predict("posts.csv", "--out", "s.csv")
    Path("labels.csv").write_text("image,label\n2.png,pos\n")
    posts = ScoredImages(ScoresReader(["s.csv"]))
    with pytest.raises(UserError, match="--per-image"):
        read_labeled_sample(LabelFileOptions(Path("labels.csv")), posts)


def test_data_frame_without_any_match_gets_error_rows(small_run):
    actual = load(small_run.directory).predict(pd.DataFrame({"image": ["gone.jpg"]}))
    assert actual["error"].to_list() == ["gone.jpg is missing."]


def test_binary_cells_are_hexadecimal_in_json_lines(cois_predict):
    pl.DataFrame({"media": ["1.png"], "md5": [b"\xff"]}).write_parquet("posts.parquet")
    assert cois_predict("posts.parquet", "--out", "s.jsonl") == 0
    assert json.loads(Path("s.jsonl").read_text())["md5"] == "ff"


def test_utf16_txt_file_is_read_as_a_table(cois_predict):
    Path("posts.txt").write_text("id\tmedia\n1\t2.png\n", "utf-16")
    assert cois_predict("posts.txt", "--out", "s.csv") == 0
    assert read_csv_rows("s.csv")[0]["image_count"] == "1"


def test_copied_project_with_absolute_paths_has_no_duplicate_rows(cois_predict, monkeypatch):
    cois_predict(str(Path("photos").absolute()), "--out", "s.csv")
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("../copy")
    assert cois_predict(str(Path("photos").absolute()), "--out", "s.csv") == 0
    actual = [Path(row["image"]).parent for row in read_csv_rows("s.csv")]
    assert actual == [Path.cwd() / "photos"] * 4
