"""How a report groups runs into rows, selects among settings and compares with a baseline."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from cois_lightning.cli import main
from cois_lightning.evaluation.predictions import Predictions
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.reports import FOLD_SIZE, compute_accuracy, get_correct_mask, make_predictions
from tests.helpers.training import RunFiles


def test_seeds_are_pooled_without_narrowing_interval(builder):
    runs = [make_predictions(1, seed) for seed in range(3)]
    for run, seed_key in zip(runs, ("seed", "split.seed", "detector.seed"), strict=True):
        builder.add_run(seed_key, run, {seed_key: 7})
    (row,) = builder.write_report()
    assert row["seeds"] == "3"
    assert row["settings_tried"] == "1"
    accuracy = float(row["accuracy"])
    assert accuracy == pytest.approx(np.mean([compute_accuracy(run) for run in runs]), abs=1e-5)
    single_run_interval = binomtest(round(200 * accuracy), 200).proportion_ci(method="wilson")
    actual_interval = [float(row["accuracy_low"]), float(row["accuracy_high"])]
    assert actual_interval == pytest.approx(single_run_interval, abs=0.005)


def test_settings_are_selected_by_validation_accuracy(builder):
    selected = make_predictions(1)
    builder.add_run("best_on_test", make_predictions(3), {"recipe.lr": 0.1}, validation=0.6)
    builder.add_run("best_on_validation", selected, {"recipe.lr": 0.2}, validation=0.7)
    (row,) = builder.write_report()
    assert row["settings"] == "recipe.lr=0.2"
    assert row["settings_tried"] == "2"
    assert float(row["accuracy"]) == pytest.approx(compute_accuracy(selected), abs=1e-5)
    ablation_rows = builder.page.tables["ablation"][1:]
    assert [cells[0] for cells in ablation_rows] == ["recipe.lr=0.1", "recipe.lr=0.2 picked"]


def test_settings_are_selected_per_fold(builder):
    first = make_predictions(3)
    second = make_predictions(0, seed=1)
    builder.add_run("a", first, {"recipe.lr": 0.1}, validation=[0.9, 0.6])
    builder.add_run("b", second, {"recipe.lr": 0.2}, validation=[0.6, 0.7])
    (row,) = builder.write_report()
    fold_accuracies = [
        get_correct_mask(first)[:FOLD_SIZE].mean(),
        get_correct_mask(second)[FOLD_SIZE:].mean(),
    ]
    assert float(row["accuracy"]) == pytest.approx(np.mean(fold_accuracies), abs=1e-5)
    assert row["settings"] == "by fold (recipe.lr=0.1 in 1, recipe.lr=0.2 in 1)"
    assert float(row["validation_accuracy"]) == pytest.approx(0.8)


def test_runs_with_different_custom_code_are_not_pooled(builder):
    custom_loss = {"loss._target_": "custom.Focal"}
    builder.add_run("a", make_predictions(1), custom_loss, own_code="1" * 64)
    builder.add_run("b", make_predictions(3), custom_loss | {"seed": 1}, own_code="2" * 64)
    actual = [(row["method"][-11:], row["seeds"]) for row in builder.write_report()]
    assert actual == [("code 111111", "1"), ("code 222222", "1")]


def test_controls_and_different_methods_have_separate_rows(builder):
    detector = {"name": "faster_rcnn"}
    builder.add_run("a", make_predictions(3), validation=0.9, random_weights=True)
    builder.add_run(
        "b", make_predictions(0), validation=0.9, shuffled_labels=True, data_digest="shuffled"
    )
    builder.add_run("c", make_predictions(1), trained_layers=[], detector=detector)
    builder.add_run("d", make_predictions(2), trained_layers=["fc6", "fc7"], detector=detector)
    builder.add_run("e", make_predictions(2), {"loss._target_": "custom.Focal"})
    rows = builder.write_report()
    suffixes = [row["method"].removeprefix("cois with Tiny") for row in rows]
    assert suffixes == ["", "", ", custom.Focal", ", random weights", ", shuffled labels"]
    assert [row["trained_layers"] for row in rows[:2]] == ["head only", "fc6, fc7 and head"]
    assert {row["data"] for row in rows} == {"demo"}
    assert {row["seeds"] for row in rows} == {"1"}
    assert {row["settings_tried"] for row in rows} == {"1"}
    assert "fine-tuned" not in builder.page.html


def test_datasets_with_same_name_are_separated_by_content_and_split(builder):
    small = {"data.images": 200}
    large = {"data.images": 300}
    builder.add_run("a", make_predictions(1), small)
    builder.add_run("b", make_predictions(1), large, data_digest="other")
    builder.add_run("c", make_predictions(2), large | {"split.test": 0.5}, data_digest="other")
    builder.add_run("d", make_predictions(2), small | {"split.file": "a/split.csv"}, model="again")
    builder.add_run("e", make_predictions(2, first_index=9), small | {"split.file": "custom.csv"})
    assert [(row["data"], row["method"]) for row in builder.write_report()] == [
        ("demo (data.images=200, holdout)", "cois with Tiny"),
        ("demo (data.images=200, holdout)", "again"),
        ("demo (data.images=200, file)", "cois with Tiny"),
        ("demo (data.images=300, split.test=0.2)", "cois with Tiny"),
        ("demo (data.images=300, split.test=0.5)", "cois with Tiny"),
    ]


def test_baseline_is_compared_only_on_identical_test_images(builder):
    candidate = make_predictions(2)
    baseline = make_predictions(1, seed=1)
    builder.add_run("a", candidate, model="candidate")
    builder.add_run("b", baseline, model="plain")
    builder.add_run("c", make_predictions(2, first_index=50), model="shifted")
    builder.write_report("--baseline", "plain")
    _, compared_row, rejected_row = builder.page.tables["paired"]
    difference = compute_accuracy(candidate) - compute_accuracy(baseline)
    assert compared_row[2].startswith(f"{100 * difference:+.1f} [")
    assert rejected_row[0] == "shifted"
    assert rejected_row[1].startswith("Rejected.")


def test_baseline_can_be_run_directory(builder):
    builder.add_run("a", make_predictions(1, seed=1), model="plain")
    directory = builder.add_run("b", make_predictions(2), model="candidate")
    builder.write_report("--baseline", directory)
    assert "Paired tests against candidate" in builder.page.html


def test_misspelled_baseline_is_rejected_with_suggestion(builder, capsys):
    builder.add_run("a", make_predictions(1), model="plain")
    assert builder.run_command("--baseline", "plian") == 2
    assert "Did you mean 'plain'?" in capsys.readouterr().err


def test_published_results_and_leakage_note_match_dataset(builder):
    settings = {"data._alias_": "twitter1", "data.agree": 5}
    builder.add_run("a", make_predictions(1), settings, data="you882", leaked_test_images=17)
    published_rows = {row["method"]: row for row in builder.write_report()[1:]}
    assert published_rows["COIS"]["accuracy"] == "0.7581"
    assert published_rows["SentiBank"]["accuracy"] == "0.6663"
    assert all(row["source"].startswith("quoted from") for row in published_rows.values())
    for file_name in ("report.html", "table.md", "table.tex"):
        text = builder.output.read_text(file_name)
        assert "COIS (quoted from" in text
        assert "75.81" in text
        assert "78.90" not in text
        assert "17 test images have a duplicate" in text
        assert "majority class" in text
        assert "twitter1" not in text


def test_format_1_run_has_no_degenerate_interval(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "released/format1", tmp_path / "run")
    predictions = Predictions.read(directory / "predictions.csv")
    perfect = replace(predictions, probabilities=np.eye(2)[predictions.labels])
    perfect.write(directory / "predictions.csv")
    metrics = RunFiles(directory).metrics | perfect.compute_metrics()
    metrics["intervals"] |= {"auc": [1 - 2e-16, 1 + 2e-16], "macro_f1": [1.0, 1.0]}
    (directory / "metrics.json").write_text(json.dumps(metrics))
    assert main(["report", str(directory), "--out", str(tmp_path / "report")]) == 0
    (row,) = RunFiles(tmp_path / "report").read_table("table.csv")
    assert (row["auc"], row["auc_low"], row["auc_high"]) == ("1.0", "", "")
    assert float(row["macro_f1_low"]) < 0.9
