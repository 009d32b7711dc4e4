"""Simulate a scored table with known labels, and run `cois summarize` on it."""

import csv
from pathlib import Path

import numpy as np
from scipy.special import softmax

from cois_lightning.cli import main
from tests.helpers.pages import ParsedPage
from tests.helpers.training import RunFiles

CLASSES = np.array(["negative", "neutral", "positive"])
POST_COUNT = 1200
LABELS_ARGS = ("--labels", "labels.csv")


def make_population(prevalences=(0.25, 0.2, 0.55), margin=1.2, image_count=3000, seed=0):
    """Return the probabilities of a model with a uniform prior, and the one-hot labels."""
    rng = np.random.default_rng(seed)
    class_count = len(prevalences)
    labels = np.eye(class_count)[rng.choice(class_count, image_count, p=prevalences)]
    logits = 1.5 * (margin * labels + rng.normal(size=labels.shape))
    return softmax(logits, axis=1), labels


def write_csv(path, rows, encoding="utf-8", delimiter=","):
    """Write `rows`, the first of which is the header."""
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def parse_column(rows, column_name):
    """Return a column of CSV rows as an array of floats."""
    return np.array([float(row[column_name]) for row in rows])


class ScoredPosts:
    """The table scored.csv in the working directory, with its ground truth.

    Attributes:
        probabilities: The model's outputs, `(posts, classes)`.
        labels: The true class indices, `(posts,)`.
        permutation: The row indices in random order, so that any prefix is a random sample.
        columns: The table's values, by column name.
        output: The files of the latest summary.
    """

    def __init__(self):
        rng = np.random.default_rng(1)
        probabilities, one_hot_labels = make_population(image_count=POST_COUNT)
        self.probabilities = probabilities.round(6)
        self.labels = one_hot_labels.argmax(axis=1)
        self.permutation = rng.permutation(POST_COUNT)
        self.columns = {
            "post_id": [f"p{7 * index}" for index in range(POST_COUNT)],
            "account": rng.choice(["ann", "bo", "cy"], POST_COUNT, p=[0.6, 0.38, 0.02]),
            "posted": np.datetime64("2024-01-01") + np.sort(rng.integers(0, 90, POST_COUNT)),
            "image": [f"photos/{index}.jpg" for index in range(POST_COUNT)],
            "prediction": CLASSES[probabilities.argmax(axis=1)],
            "score": (self.probabilities @ [-1, 0, 1]).round(6),
            **{f"p_{name}": self.probabilities[:, index] for index, name in enumerate(CLASSES)},
            "error": [""] * POST_COUNT,
        }
        self.output = RunFiles("out")
        self.write_table()

    @property
    def page(self):
        """The parsed summary.html of the latest summary."""
        return ParsedPage(self.output.read_text("summary.html"))

    @property
    def html(self):
        """The source of that page, with each run of whitespace as one space."""
        return " ".join(self.output.read_text("summary.html").split())

    def get_rows(self):
        """Return `columns` as rows."""
        return list(zip(*self.columns.values(), strict=True))

    def write_table(self, rows=None, file_name="scored.csv", **csv_options):
        """Write the header and `rows`, which default to those of `columns`."""
        write_csv(file_name, [self.columns, *(rows or self.get_rows())], **csv_options)

    def set_column(self, name, values):
        """Make `values` the first column, and write the table."""
        self.columns = {name: None} | self.columns | {name: values}
        self.write_table()

    def write_labels(self, indices, class_names=CLASSES):
        """Write the true labels of `indices` to labels.csv, and return the options that read it."""
        rows = [(f"photos/{index}.jpg", class_names[self.labels[index]]) for index in indices]
        write_csv("labels.csv", [("image", "label"), *rows])
        return LABELS_ARGS

    def summarize(self, *args, score_paths=("scored.csv",)):
        """Run `cois summarize`, assert that it succeeds, and return the rows of summary.csv."""
        assert main(["summarize", *score_paths, *args, "--out", "out"]) == 0
        return self.output.read_table("summary.csv")

    def summarize_expecting_error(self, capsys, *args):
        """Run `cois summarize`, assert exit status 2, and return the error message."""
        capsys.readouterr()
        assert main(["summarize", "scored.csv", *args, "--out", "out"]) == 2
        return capsys.readouterr().err.partition("Error: ")[2]
