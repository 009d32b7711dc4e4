"""Measure test-time augmentation by a horizontal flip: `python -m experiments.flip_tta RUN`.

RUN is a holdout run on FI, such as runs/fi_parts/fi/best. A random sample of its test images is
flipped and scored again. The results are written to experiments/results/mirror.csv.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ImageOps

from cois_lightning import load
from cois_lightning.data.datasets.fi import load_fi
from cois_lightning.data.image_io import read_image
from cois_lightning.evaluation.confidence_intervals import compute_wilson_interval
from cois_lightning.evaluation.paired import paired
from cois_lightning.evaluation.predictions import Predictions
from cois_lightning.report.run_discovery import Run, find_runs
from cois_lightning.storage.csv_writer import write_csv_records
from experiments.studies import RESULTS_DIRECTORY, get_provenance


def compare_views(run: Run, image_root: Path, image_count: int) -> list[dict[str, object]]:
    """Score a sample of a run's test images in their original and flipped orientation.

    Args:
        run: A holdout run of a classifier.
        image_root: The root directory of the run's dataset.
        image_count: The size of the sample.

    Returns:
        Rows for the original images, the flipped images and the mean of both probabilities.
    """
    assert isinstance(run.predictions, Predictions)
    indices = np.random.default_rng(0).permutation(len(run.predictions.labels))[:image_count]
    original = run.predictions.select_rows(indices)
    flipped_images = (ImageOps.mirror(read_image(image_root / name)) for name in original.images)
    flipped_probabilities = load(run.directory).predict_proba(flipped_images)
    mean_probabilities = (original.probabilities + flipped_probabilities) / 2
    views = {
        "As it is": original,
        "Mirrored": replace(original, probabilities=flipped_probabilities),
        "The mean of both": replace(original, probabilities=mean_probabilities),
    }
    return [
        {"view": title, **_compute_metrics(predictions, original), **get_provenance(run)}
        for title, predictions in views.items()
    ]


def _compute_metrics(predictions: Predictions, baseline: Predictions) -> dict[str, float]:
    """Return the accuracy of `predictions` and its gain over `baseline`, with their intervals."""
    accuracy = predictions.compute_metrics()["accuracy"]
    image_count = len(predictions.labels)
    metrics = {"pictures": image_count, "accuracy": accuracy}
    metrics |= predictions.compute_baseline_metrics(predictions.labels)
    low, high = compute_wilson_interval(accuracy, image_count)
    metrics |= {"accuracy_low": low, "accuracy_high": high}
    if predictions is not baseline:
        gain = paired(predictions, baseline)["accuracy"]
        metrics["accuracy_gain"] = gain["difference"]
        metrics["accuracy_gain_low"], metrics["accuracy_gain_high"] = gain["interval"]
    return {name: round(value, 4) for name, value in metrics.items()}


def main() -> None:
    """Compare the views for the run that the command line names, and write the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run directory")
    parser.add_argument(
        "--pictures", type=int, default=1500, dest="image_count", help="the size of the sample"
    )
    args = parser.parse_args()
    (run,), _ = find_runs([args.run])
    rows = compare_views(run, load_fi().root, args.image_count)
    columns = list(rows[-1])  # the first row has no gain columns
    write_csv_records(RESULTS_DIRECTORY / "mirror.csv", columns, rows)


if __name__ == "__main__":
    main()
