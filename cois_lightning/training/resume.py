"""Check that an interrupted run's checkpoints were trained on the current folds."""

from collections.abc import Sequence
from pathlib import Path

from cois_lightning.data.splits import Fold, read_split
from cois_lightning.errors import UserError
from cois_lightning.runs.run_directory import RunDirectory


def check_checkpoint_folds(
    run_directory: RunDirectory, folds: Sequence[Fold], images: Sequence[str]
) -> None:
    """Check that the run's checkpoints, if it has any, belong to `folds`.

    The folds depend on the duplicate search, so the run's identity cannot include them.

    Args:
        run_directory: The directory of the run.
        folds: The final folds.
        images: The names of the dataset's images, by index.

    Raises:
        UserError: If the run has checkpoints, and its staged split.csv differs from `folds`.
    """
    path = run_directory.staging_directory / "split.csv"
    if (
        run_directory.has_checkpoints
        and path.exists()
        and not is_recorded_split(path, folds, images)
    ):
        raise UserError(
            f"{run_directory.path} holds an interrupted run with different folds. "
            "Choose another out=, or delete the directory."
        )


def is_recorded_split(path: Path, folds: Sequence[Fold], images: Sequence[str]) -> bool:
    """Compare a split.csv with `folds`.

    Args:
        path: The path of the file.
        folds: The expected folds.
        images: The names of the dataset's images, by index.

    Returns:
        Whether the file is readable, and lists exactly `folds`.
    """
    try:
        return _list_indices(read_split(path, images)) == _list_indices(folds)
    except UserError:
        return False


def _list_indices(folds: Sequence[Fold]) -> dict[int, list[list[int]]]:
    """Return the image indices in each split, by fold number."""
    return {fold.number: [indices.tolist() for indices in fold.splits.values()] for fold in folds}
