"""`cois train` reports a user's error in one message, without a traceback."""

import subprocess
import sys

import pytest
import torch

from cois_lightning.tasks.classifier import ClassifierTask

IMPORT_CHECK_SCRIPT = """
import sys
from cois_lightning.cli import main

statuses = [main(command.split()) for command in sys.argv[1:]]
print(statuses, *sys.modules)
"""


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("poling=1x1", "Did you mean 'pooling'?"),
        ("recipe.epoch=3", "Did you mean 'recipe.epochs'?"),
        ("pooling=piramid", "Did you mean 'pyramid'?"),
        ("+recipe.epoch=3", "epoch"),
        pytest.param(
            "+fusion.normalise=false", "Did you mean 'normalize'?", marks=pytest.mark.slow
        ),
        pytest.param(
            "+trainer.gradient_clip=1", "Did you mean 'gradient_clip_val'?", marks=pytest.mark.slow
        ),
        pytest.param("+trainer.limit_test_batches=1", "can't be changed", marks=pytest.mark.slow),
        ("+trainer.strategy=fsdp", "needs the full model"),
        ("+trainer.logger=false", "Use logger=csv"),
        ("+callbacks.stop.patience=2", "Add +callbacks.stop._target_=CLASS"),
        ("+callbacks.stop._target_=torch.nn.ReLU", "not a subclass"),
        ("+callbacks.stop._target_=pytorch_lightning.callbacks.EarlyStopping", "'monitor'"),
        ("recipe.epochs=many", "recipe.epochs"),
        ("recipe.epochs=0", "at least 1"),
        pytest.param("split.val=half", "val", marks=pytest.mark.slow),
        pytest.param("recipe.train_from=fc9", "conv1, conv2", marks=pytest.mark.slow),
        pytest.param("trainer.precision=8", "Unknown precision", marks=pytest.mark.slow),
        pytest.param("trainer.devices=[0,1]", "CUDA_VISIBLE_DEVICES", marks=pytest.mark.slow),
        pytest.param(
            "split.file=C:\\My (old) runs\\split.csv",
            "C:\\My (old) runs\\split.csv",
            marks=pytest.mark.slow,
        ),
        pytest.param("detector.boxes=nowhere", "nowhere are missing", marks=pytest.mark.slow),
        pytest.param("detector.init=nowhere", "holds no saved model", marks=pytest.mark.slow),
        pytest.param(
            "detector=detr", "Can't get the weights facebook/detr-resnet-50", marks=pytest.mark.slow
        ),
        ("logger=online", "wandb login"),
        ("seed=1,2", "multirun"),
        ("seed", "seed"),
    ],
)
def test_invalid_override_is_rejected_before_run_directory_is_created(
    train_expecting_error, tmp_path, monkeypatch, override, expected_message
):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert expected_message in train_expecting_error(override)
    assert not (tmp_path / "rejected").exists()


def test_misspelled_key_in_experiment_file_is_rejected(train_expecting_error, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/custom.yaml").write_text("# @package _global_\nrecipe: {epoch: 3}\n")
    message = train_expecting_error("+experiment=custom", "--config-dir", str(tmp_path), base=[])
    assert "epoch" in message


def test_out_of_memory_error_names_batch_size(train_expecting_error, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ClassifierTask, "compute_loss", raise_out_of_memory)
    assert "recipe.batch_size" in train_expecting_error("model=transfer")


def test_help_and_rejected_commands_do_not_import_torch():
    commands = [
        "train --help",
        "train sed=1",
        "train data=table data.labels=nowhere.csv",
        "data check data=folder data.root=nowhere",
        "predict . --model nowhere",
        "evaluate data=demo --model nowhere",
        "report nowhere",
    ]
    args = [sys.executable, "-c", IMPORT_CHECK_SCRIPT, *commands]
    output = subprocess.check_output(args, text=True)
    assert "  2x2   " in output
    assert "[0, 2, 2, 2, 2, 2, 2]" in output
    assert "hydra" in output.split()
    assert "torch" not in output.split()
