"""Train `best` on each dataset, and test it on the others: `python -m experiments.cross_dataset`.

The runs are written to runs/transfer, and the results to experiments/results/transfer.csv.
"""

import sys
from pathlib import Path

import numpy as np

from cois_lightning import cli
from cois_lightning.evaluation.predictions import Predictions
from cois_lightning.report.run_discovery import Run, find_runs
from cois_lightning.storage.csv_writer import write_csv_records
from experiments.studies import RESULTS_DIRECTORY, get_provenance

# The overrides map each dataset to a scale from negative to positive, the only one they all share.
_DATASET_OVERRIDES = {
    "you1269": [],
    "borth603": [],
    "fi": ["data.polarity=true"],
    "artphoto": ["data.polarity=true"],
    "mvsa": [],
    "gaped": [],
}
_TRAIN_ARGS = ["train", "int8=false", "+experiment=best", "split=holdout"]


def evaluate_transfer(train_dataset: str, output_directory: Path) -> dict[str, object]:
    """Train on one dataset, and evaluate the model on each of the others.

    Args:
        train_dataset: The name of the training dataset.
        output_directory: The parent of the run directories, which are named after the datasets.

    Returns:
        A row with one score per dataset, and the number of excluded duplicates of training images.
        The score on the training dataset's test split is in parentheses.

    Raises:
        SystemExit: If a command fails.
    """
    train_run = _run_command(_TRAIN_ARGS, train_dataset, output_directory)
    evaluate_args = ["evaluate", "--model", str(train_run.directory)]
    row: dict[str, object] = {"trained_on": f"`{train_dataset}`"}
    duplicate_count = 0
    for dataset in _DATASET_OVERRIDES:
        if dataset == train_dataset:
            row[dataset] = f"({_compute_score(train_run):.3f})"
            continue
        run = _run_command(evaluate_args, dataset, output_directory)
        row[dataset] = f"{_compute_score(run):.3f}"
        duplicate_count += run.metrics["seen_images"]
    return {**row, "copies_left_out": duplicate_count, **get_provenance(train_run)}


def _run_command(args: list[str], dataset: str, output_directory: Path) -> Run:
    """Run a `cois` command on `dataset`, and read the run that it writes."""
    run_directory = output_directory / dataset
    overrides = [f"data={dataset}", *_DATASET_OVERRIDES[dataset], f"out={run_directory}"]
    status = cli.main([*args, *overrides])
    if status:
        sys.exit(status)
    runs, _ = find_runs([run_directory])
    return runs[0]


def _compute_score(run: Run) -> float:
    """Return the AUC for two classes, and otherwise the correlation of scores and labels."""
    if "pearson" in run.metrics:
        return run.metrics["pearson"]
    if len(run.metrics["classes"]) == 2:
        return run.metrics["auc"]
    predictions = run.predictions
    assert isinstance(predictions, Predictions)
    expected_levels = predictions.probabilities @ np.arange(len(predictions.classes))
    return np.corrcoef(expected_levels, predictions.labels)[0, 1]


def main() -> None:
    """Write one row per training dataset."""
    rows = [evaluate_transfer(name, Path("runs", "transfer", name)) for name in _DATASET_OVERRIDES]
    write_csv_records(RESULTS_DIRECTORY / "transfer.csv", list(rows[0]), rows)


if __name__ == "__main__":
    main()
