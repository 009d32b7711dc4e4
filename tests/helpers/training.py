"""Train small runs in the test's process, and read their files."""

import csv
import json
from pathlib import Path

import numpy as np

from cois_lightning.cli import main

CPU_OVERRIDES = (
    "trainer.accelerator=cpu",
    "trainer.precision=32",
    "loader.workers=0",
    "logger=none",
)
SMALL_DEMO_OVERRIDES = (
    "+experiment=demo",
    "data.images=40",
    "encoder.size=64",
    "encoder.channels=16",
    "recipe.epochs=2",
    "recipe.detector.epochs=1",
    *CPU_OVERRIDES,
)
TINY_ENCODER_OVERRIDES = (
    "encoder=tiny",
    "encoder.size=32",
    "encoder.channels=64",
    "recipe=quick",
    *CPU_OVERRIDES,
)


class RunFiles:
    """The files in the output directory of a run, or of another command."""

    def __init__(self, directory):
        self.directory = Path(directory)

    @property
    def metrics(self):
        """The content of metrics.json."""
        return json.loads(self.read_text("metrics.json"))

    @property
    def positive_probabilities(self):
        """The column p_positive of predictions.csv."""
        return read_prediction_column(self, "p_positive")

    def read_text(self, file_name):
        """Return the text of a file in the directory."""
        return (self.directory / file_name).read_text(encoding="utf-8")

    def read_table(self, file_name):
        """Return the rows of a CSV file in the directory, as dictionaries."""
        return list(csv.DictReader(self.read_text(file_name).splitlines()))


def read_prediction_column(run, column_name):
    """Return a numeric column of a run's predictions.csv."""
    return np.array([float(row[column_name]) for row in run.read_table("predictions.csv")])


def train_run(output_directory, *overrides, base=SMALL_DEMO_OVERRIDES):
    """Run `cois train` with `base` and `overrides`, and assert that it succeeds."""
    assert main(["train", *base, *overrides, f"out={output_directory}"]) == 0
    return RunFiles(output_directory)
