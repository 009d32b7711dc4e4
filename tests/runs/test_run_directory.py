"""Training overwrites neither a finished run nor a user's files."""

import pytest
from pytorch_lightning import Trainer

from cois_lightning.storage.atomic import remove_path
from tests.helpers.training import train_run


def write_user_file(path):
    """Write a file that no run has created."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("user data")


def test_finished_run_is_never_modified(small_run, train_expecting_error, monkeypatch):
    paths = [path for path in small_run.directory.rglob("*.*") if path.is_file()]
    expected = {path: path.read_bytes() for path in paths}
    monkeypatch.setattr(Trainer, "fit", None)

    train_run(small_run.directory)
    message = train_expecting_error("seed=1", f"out={small_run.directory}")
    assert "finished run with different settings" in message
    assert {path: path.read_bytes() for path in paths} == expected


def test_directory_with_user_predictions_is_rejected(tmp_path, train_expecting_error):
    write_user_file(tmp_path / "predictions.csv")
    assert "already holds a predictions.csv" in train_expecting_error(f"out={tmp_path}")


@pytest.mark.slow
def test_user_files_in_failed_run_directory_are_preserved(tmp_path, train_expecting_error):
    run_directory = tmp_path / "rejected"  # the out= of train_expecting_error
    message = train_expecting_error("model=transfer", "recipe.head_lr=1e38", "recipe.optimizer=sgd")
    assert "diverged" in message

    for name in ("model/notes.txt", "metrics.json", "split.csv"):
        write_user_file(run_directory / name)
        assert "already holds" in train_expecting_error("model=transfer")
        assert (run_directory / name).read_text() == "user data"
        remove_path(run_directory / name.partition("/")[0])

    checkpoint_path = run_directory / "checkpoints/user.ckpt"
    write_user_file(checkpoint_path)
    assert train_run(run_directory, "model=transfer").metrics
    assert checkpoint_path.read_text() == "user data"
