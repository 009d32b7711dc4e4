"""Build run directories with synthetic predictions, and run `cois report` on them."""

import csv
import json
import shutil

import numpy as np
import yaml

from cois_lightning.cli import main
from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.predictions import POLARITIES, Predictions
from tests.helpers.pages import UNSAFE_TEXT, ParsedPage
from tests.helpers.training import RunFiles

FOLD_SIZE = 120


def make_predictions(margin, seed=0, image_count=200, classes=POLARITIES, first_index=0):
    """Return predictions from normal logits, with `margin` added to the logit of the label."""
    indices = np.arange(image_count)
    labels = indices % len(classes)
    logits = np.random.default_rng(seed).normal(size=(image_count, len(classes)))
    logits[indices, labels] += margin
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    images = np.array([f"{first_index + index}.jpg" for index in indices])
    folds = 1 + indices // FOLD_SIZE
    return Predictions(classes, images, folds, labels, probabilities.astype("f4"))


def get_correct_mask(predictions):
    """Return whether each row's predicted class is its label."""
    return predictions.predicted == predictions.labels


def compute_accuracy(predictions):
    """Return the mean of the folds' accuracies."""
    folds = predictions.split_by_fold().values()
    return np.mean([get_correct_mask(fold).mean() for fold in folds])


class ReportBuilder:
    """Copies of `template_run` with replaced predictions and settings, and their report."""

    def __init__(self, directory, template_run):
        self.runs_directory = directory / "runs"
        self.output = RunFiles(directory / "report")
        self.template_run = template_run

    @property
    def page(self):
        """The parsed report.html of the latest report."""
        return ParsedPage(self.output.read_text("report.html"))

    def add_run(self, name, predictions, settings=None, validation=0.5, **metric_overrides):
        """Write a run directory, and return its path.

        Args:
            name: The directory's name.
            predictions: The run's test predictions.
            settings: Values to replace in the config, by `key` or `section.key`.
            validation: The validation accuracy, or that of each of two folds.
            **metric_overrides: Entries to replace in metrics.json.
        """
        directory = self.runs_directory / name
        shutil.copytree(
            self.template_run.directory, directory, ignore=shutil.ignore_patterns("model")
        )
        predictions.write(directory / "predictions.csv")

        metrics = self.template_run.metrics
        metrics |= predictions.compute_metrics()
        metrics |= predictions.compute_class_details()
        metrics |= {
            "data_title": metric_overrides.get("data", "demo"),
            "intervals": compute_confidence_intervals(predictions),
            "validation": {"accuracy": np.mean(validation)},
            "folds": [
                {"fold": fold, "epoch": 1, "validation": {"accuracy": float(accuracy)}}
                for fold, accuracy in enumerate(np.resize(validation, 2), 1)
            ],
        }
        (directory / "metrics.json").write_text(json.dumps(metrics | metric_overrides))

        config = yaml.safe_load(self.template_run.read_text(".hydra/config.yaml"))
        for key, value in (settings or {}).items():
            section_name, _, option = key.rpartition(".")
            section = config[section_name] if section_name else config
            section[option] = value
        (directory / ".hydra/config.yaml").write_text(yaml.safe_dump(config))
        return directory

    def run_command(self, *args):
        """Run `cois report` on all runs, and return its exit status."""
        paths = (str(self.runs_directory), *map(str, args))
        return main(["report", *paths, "--out", str(self.output.directory)])

    def write_report(self, *args):
        """Run `cois report`, assert that it succeeds, and return the rows of table.csv."""
        assert self.run_command(*args) == 0
        return self.output.read_table("table.csv")


def write_sweep_report(directory, template_run):
    """Report on a sweep of two learning rates, and on a method whose name needs escaping."""
    builder = ReportBuilder(directory, template_run)
    builder.add_run("a", make_predictions(2), {"recipe.lr": 1}, validation=0.6)
    builder.add_run("b", make_predictions(1), {"recipe.lr": 2}, validation=0.7)
    builder.add_run("c", make_predictions(1, seed=1), model=UNSAFE_TEXT)
    builder.write_report("--baseline", "recipe.lr=2")
    return builder


def report_external_table(directory, rows, *runs):
    """Write `rows` to external.csv, and report on it and `runs` in `directory / "report"`.

    Returns:
        The exit status of `cois report`.
    """
    table_path = directory / "external.csv"
    with table_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    paths = [*(str(run.directory) for run in runs), str(table_path)]
    return main(["report", *paths, "--out", str(directory / "report")])
