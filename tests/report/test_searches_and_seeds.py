"""How a report shows a search, custom metrics, and means and deviations over seeds."""

import numpy as np
import pytest

from cois_lightning.evaluation.objective import Objective
from cois_lightning.report.metric_specs import DISTRIBUTION_METRIC_TITLES
from cois_lightning.runs.search_record import SearchRecord
from cois_lightning.storage.json_files import read_json, write_json
from tests.helpers.reports import compute_accuracy, make_predictions

CUSTOM_METRICS = {"my_kappa": {"higher_is_better": True}}


def add_run_with_losses(builder, name, predictions, settings, fold_losses):
    """Add a run whose validation accuracy rises with its log loss in each of two folds."""
    folds = [
        {"fold": fold, "epoch": 1, "validation": {"log_loss": loss, "accuracy": loss}}
        for fold, loss in enumerate(fold_losses, 1)
    ]
    mean_loss = np.mean(fold_losses)
    validation = {"log_loss": mean_loss, "accuracy": mean_loss}
    directory = builder.add_run(name, predictions, settings, folds=folds, fold_count=2)
    metrics = read_json(directory / "metrics.json")
    write_json(directory / "metrics.json", metrics | {"validation": validation})


def add_search(builder, selected_losses):
    """Add two trials of a search of five. `recipe.lr=2` has the lower test accuracy."""
    add_run_with_losses(builder, "search/a", make_predictions(3), {"recipe.lr": 1}, [0.5, 0.5])
    add_run_with_losses(builder, "search/b", make_predictions(1), {"recipe.lr": 2}, selected_losses)
    trials = dict.fromkeys("abcde", True) | {"failed": False}
    SearchRecord(builder.runs_directory / "search", Objective(), trials).write()


def test_search_is_reported_by_its_objective_without_other_test_scores(builder):
    add_search(builder, [0.4, 0.4])
    (row,) = builder.write_report()
    assert row["settings"] == "recipe.lr=2"
    assert (row["settings_tried"], row["search_trials"]) == ("5", "5")
    assert builder.page.tables["trials"][1:] == [
        ["recipe.lr=2 picked", "0.400", "40.0"],
        ["recipe.lr=1", "0.500", "50.0"],
    ]
    for file_name in ("report.html", "table.md", "table.tex", "tables/demo-scores.tex"):
        assert "validation log loss in a search of 5 trials" in builder.output.read_text(file_name)
    assert not {"ablation", "paired"} & builder.page.tables.keys()
    run_scores = [run_row["score"] for run_row in builder.output.read_table("tables/runs.csv")]
    assert run_scores == ["0.500", "0.400"]


def test_scores_row_omits_the_searched_settings_that_its_caption_states(builder):
    add_search(builder, [0.4, 0.4])
    builder.write_report()
    caption, _, body = builder.output.read_text("tables/demo-scores.tex").partition(r"\midrule")
    assert "recipe.lr=2" in caption
    assert "recipe.lr=2" not in body


def test_rerun_keeps_selection_and_counts_each_seed_once(builder):
    add_search(builder, [0.2, 0.6])
    seed_predictions = [make_predictions(1, seed) for seed in range(3)]
    for seed, predictions in enumerate(seed_predictions):
        settings = {"recipe.lr": 2, "seed": seed, "search_trials": 5}
        add_run_with_losses(builder, f"rerun/{seed}", predictions, settings, [0.9, 0.9])
    (row,) = builder.write_report()
    accuracies = list(map(compute_accuracy, seed_predictions))
    assert (row["settings"], row["seeds"], row["search_trials"]) == ("recipe.lr=2", "3", "5")
    assert float(row["accuracy"]) == pytest.approx(np.mean(accuracies), abs=1e-5)
    assert float(row["accuracy_sd_over_seeds"]) == pytest.approx(
        np.std(accuracies, ddof=1), abs=1e-5
    )
    assert "may be optimistic" in builder.output.read_text("table.md")


def test_rerun_alone_reports_trial_count(builder):
    builder.add_run("a", make_predictions(1), {"search_trials": 20})
    (row,) = builder.write_report()
    assert row["settings_tried"] == "20"
    assert "in a search of 20 trials" in builder.page.html


def test_every_format_has_mean_and_deviation_over_seeds(builder):
    for seed, value in enumerate((0.1, 0.2, 0.3)):
        scores = dict.fromkeys(("my_kappa", *DISTRIBUTION_METRIC_TITLES), value)
        settings = {"seed": seed, "metrics": {"my_kappa": {"_target_": f"custom.Kappa{seed}"}}}
        predictions = make_predictions(1, seed)
        builder.add_run(f"s{seed}", predictions, settings, custom_metrics=CUSTOM_METRICS, **scores)
    builder.add_run("without_metrics", make_predictions(2), model="older")
    row, older_row = builder.write_report()
    assert (row["my_kappa"], row["my_kappa_sd_over_seeds"]) == ("0.2", "0.1")
    assert (row["clark"], row["clark_sd_over_seeds"]) == ("0.2", "0.1")
    assert (older_row["my_kappa"], older_row["clark"]) == ("", "")
    assert builder.page.tables["distributions"][1:] == [
        [row["method"], "3", *["0.200 ± 0.100"] * 6]
    ]
    assert "0.200 ± 0.100" in builder.output.read_text("tables/demo-scores.md")
    assert r"0.200 $\pm$ 0.100" in builder.output.read_text("tables/demo-scores.tex")
    assert builder.output.read_table("tables/demo-scores.csv")[0]["my_kappa sd"] == "0.100"


def test_metric_that_only_some_selected_folds_have_is_omitted(builder):
    def make_folds(accuracies, **scores):
        return [
            {"fold": fold, "epoch": 1, "validation": {"accuracy": accuracy} | scores, **scores}
            for fold, accuracy in enumerate(accuracies, 1)
        ]

    newer_folds = make_folds([0.9, 0.1], clark=0.3)
    builder.add_run("a", make_predictions(1), {"recipe.lr": 1}, folds=newer_folds, clark=0.3)
    builder.add_run("b", make_predictions(2), {"recipe.lr": 2}, folds=make_folds([0.1, 0.9]))
    (row,) = builder.write_report()
    assert row["settings"].startswith("by fold")
    assert row["clark"] == ""
