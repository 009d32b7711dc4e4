"""Reports that compare trained runs with the built-in model, a scores file or a table."""

import csv
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

import cois_lightning
from cois_lightning.cli import main
from cois_lightning.training import builtin_baseline
from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.reports import report_external_table
from tests.helpers.training import TINY_ENCODER_OVERRIDES, RunFiles, train_run

PROBE_OVERRIDES = ("model=probe", "split=kfold", "split.folds=2", *TINY_ENCODER_OVERRIDES)
OVERLAP_COUNT = 10


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """The directory of the images in `warmths`."""
    return tmp_path_factory.mktemp("photos")


@pytest.fixture(scope="module")
def warmths(photo_directory):
    """The orange fraction of each of 40 images, by file name."""
    return write_tinted_images(photo_directory, 40)


@pytest.fixture(scope="module")
def builtin_stub(tmp_path_factory, photo_directory, warmths):
    """A three-class run in place of the built-in model, trained on 10 of the 40 and 30 others."""
    directory = tmp_path_factory.mktemp("builtin_stub")
    training_warmths = write_tinted_images(directory / "photos", 30, first=100)
    for name in list(warmths)[:OVERLAP_COUNT]:
        shutil.copy(photo_directory / name, directory / "photos")
        training_warmths[name] = warmths[name]
    classes = ("negative", "neutral", "positive")
    labels = {name: [classes[int(warmth * 2.99)]] for name, warmth in training_warmths.items()}
    data_overrides = write_rater_table(directory / "photos/labels.csv", labels)
    return train_run(directory / "stub", *data_overrides, "refit=true", base=PROBE_OVERRIDES)


@pytest.fixture(scope="module")
def class_run(tmp_path_factory, photo_directory, warmths, builtin_stub):
    """A run that tests on all 40 images, with the classes `good` and `bad`."""
    labels = {name: ["good" if warmth > 0.35 else "bad"] for name, warmth in warmths.items()}
    data_overrides = write_rater_table(photo_directory / "labels.csv", labels)
    directory = tmp_path_factory.mktemp("class_run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin_baseline, "BUILTIN_MODEL_DIRECTORY", builtin_stub.directory)
        patch.setattr(builtin_baseline, "_has_same_encoder", lambda *_: True)
        return train_run(directory, *data_overrides, "refit=true", base=PROBE_OVERRIDES)


@pytest.fixture(scope="module")
def rating_run(tmp_path_factory, photo_directory, warmths):
    """A run that tests on all 40 images, with ratings."""
    labels = {name: [warmth] for name, warmth in warmths.items()}
    data_overrides = write_rater_table(photo_directory / "ratings.csv", labels)
    return train_run(tmp_path_factory.mktemp("rating_run"), *data_overrides, base=PROBE_OVERRIDES)


def write_report(output_directory, *paths):
    """Run `cois report`, and return the rows of table.csv by method and dataset."""
    assert main(["report", *map(str, paths), "--out", str(output_directory)]) == 0
    rows = RunFiles(output_directory).read_table("table.csv")
    return {(row["method"], row["data"]): row for row in rows}


def write_scores(directory, photo_directory, run):
    """Score a table with reposts, a missing image and a column `prediction`; return the output."""
    image_paths = [*sorted(photo_directory.glob("*.png")) * 2, photo_directory / "missing.png"]
    table_path = directory / "posts.csv"
    with table_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("prediction", "image"))
        writer.writerows(("rain", path) for path in image_paths)
    scores_path = directory / "scores.csv"
    main(["predict", str(table_path), "--model", str(run.directory), "--out", str(scores_path)])
    return scores_path


def make_perfect_table(run):
    """Return the rows of a table that predicts the label of each test image of `run`."""
    rows = [(row["image"], row["label"]) for row in run.read_table("predictions.csv")]
    return [("image", "prediction"), *rows]


@pytest.mark.slow
def test_builtin_model_is_compared_on_images_outside_its_training_set(
    class_run, builtin_stub, photo_directory, warmths, tmp_path
):
    unseen_names = list(warmths)[OVERLAP_COUNT:]
    test_rows = [
        row for row in class_run.read_table("predictions.csv") if row["image"] in unseen_names
    ]
    labels = np.array([row["label"] for row in test_rows])
    folds = np.array([row["fold"] for row in test_rows])
    paths = [photo_directory / row["image"] for row in test_rows]
    negative, _, positive = cois_lightning.load(builtin_stub.directory).predict_proba(paths).T
    is_builtin_correct = labels == np.where(positive > negative, "good", "bad")
    is_run_correct = labels == [row["prediction"] for row in test_rows]

    rows = write_report(tmp_path, class_run.directory)
    subset = "labels.csv, new to the built-in model"
    correct_masks = {"probe with Tiny": is_run_correct, "the built-in model": is_builtin_correct}
    for method, is_correct in correct_masks.items():
        expected = np.mean([is_correct[folds == fold].mean() for fold in set(folds)])
        assert float(rows[method, subset]["accuracy"]) == pytest.approx(expected, abs=1e-6)
        assert "30 test images" in rows[method, subset]["split"]
    assert float(rows["the built-in model", subset]["seen_images"]) == OVERLAP_COUNT
    assert "40 test images" in rows["probe with Tiny", "labels.csv"]["split"]

    paired_table_name = "tables/labels-csv-new-to-the-built-in-model-paired.csv"
    (paired_row,) = RunFiles(tmp_path).read_table(paired_table_name)
    discordant_count = (is_run_correct != is_builtin_correct).sum()
    win_count = (is_run_correct & ~is_builtin_correct).sum()
    expected_p_value = binomtest(win_count, discordant_count).pvalue if discordant_count else 1
    assert float(paired_row["p"]) == pytest.approx(expected_p_value, abs=5e-4)


@pytest.mark.slow
def test_scores_file_matches_builtin_comparison(class_run, builtin_stub, photo_directory, tmp_path):
    scores_path = write_scores(tmp_path, photo_directory, builtin_stub)
    rows = write_report(tmp_path / "report", class_run.directory, scores_path)
    actual = rows["scores", "labels.csv, new to scores"]
    expected = rows["the built-in model", "labels.csv, new to the built-in model"]
    for column in ("accuracy", "seen_images", "split"):
        assert actual[column] == expected[column]


@pytest.mark.slow
def test_scores_of_model_trained_on_all_test_images_are_rejected(
    class_run, photo_directory, tmp_path, capsys
):
    paths = (class_run.directory, write_scores(tmp_path, photo_directory, class_run))
    assert main(["report", *map(str, paths), "--out", str(tmp_path / "report")]) == 2
    assert "trained on all of the run's test images" in capsys.readouterr().err


def test_run_with_different_encoder_skips_builtin_model(builtin_stub):
    assert "built_in" not in builtin_stub.metrics
    assert not (builtin_stub.directory / "built_in.csv").exists()


def test_table_of_ratings_is_compared_with_rating_run(rating_run, tmp_path):
    assert report_external_table(tmp_path, make_perfect_table(rating_run), rating_run) == 0
    row = RunFiles(tmp_path / "report").read_table("table.csv")[1]
    assert float(row["pearson"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("matching_run", "dataset", "metric"),
    [("class_run", "labels.csv", "accuracy"), ("rating_run", "ratings.csv", "pearson")],
)
def test_table_skips_run_with_same_images_and_other_label_type(
    class_run, rating_run, tmp_path, request, matching_run, dataset, metric
):
    table = make_perfect_table(request.getfixturevalue(matching_run))
    assert report_external_table(tmp_path, table, class_run, rating_run) == 0
    rows = RunFiles(tmp_path / "report").read_table("table.csv")
    (row,) = (row for row in rows if row["method"] == "external" and row["data"] == dataset)
    assert float(row[metric]) == pytest.approx(1)
    other_datasets = {"labels.csv", "ratings.csv"} - {dataset}
    methods = [row["method"] for row in rows if row["data"] in other_datasets]
    assert methods == ["probe with Tiny"]


def test_table_of_classes_is_rejected_if_every_run_has_ratings(
    class_run, rating_run, tmp_path, capsys
):
    assert report_external_table(tmp_path, make_perfect_table(class_run), rating_run) == 2
    assert "is not a valid prediction" in capsys.readouterr().err
