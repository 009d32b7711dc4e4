"""Callbacks, loggers, Trainer flags, debug runs and custom tasks in `cois train`."""

import csv
import re
import sys

import pytest
import torch
import yaml

from cois_lightning.cli import main
from cois_lightning.config.flatten import flatten_config
from cois_lightning.report.run_discovery import find_runs
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.tasks.classifier import ClassifierTask, TransferTask
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.training import CPU_OVERRIDES, SMALL_DEMO_OVERRIDES, train_run
from tests.helpers.tutorials import write_tutorial_files
from tests.helpers.wandb_runs import OfflineRun

pytestmark = pytest.mark.slow
LR_MONITOR = "+callbacks.lr._target_=pytorch_lightning.callbacks.LearningRateMonitor"
PROFILER = "+trainer.profiler._target_=pytorch_lightning.profilers.SimpleProfiler"


def read_settings(run):
    """Return the settings that a report shows for `run`."""
    return flatten_config(yaml.safe_load(run.read_text(".hydra/config.yaml")), ["classifier"])


def test_observers_write_their_output_and_leave_run_unchanged(uninterrupted_run, tmp_path, caplog):
    overrides = ("model=transfer", "recipe.epochs=8")
    observers = (
        "logger=csv",
        "+logger.extra.events._target_=pytorch_lightning.loggers.TensorBoardLogger",
        "callbacks=checkpoint",
        "+trainer.num_sanity_val_steps=1",
        LR_MONITOR,
        PROFILER,
    )
    run = train_run(tmp_path, *overrides, *observers)
    assert "FIT Profiler Report" in caplog.text
    assert float(run.read_table("history.csv")[0]["lr-AdamW/pg1"]) == pytest.approx(0.003)
    assert list(tmp_path.glob("logs/classifier1/**/events.out.tfevents*"))
    assert list(tmp_path.glob("logs/classifier1/**/*.ckpt"))
    rows = csv.DictReader(run.read_text("logs/classifier1/csv/version_0/metrics.csv").splitlines())
    logged_losses = [row["val/loss"] for row in rows if row["val/loss"]]
    assert logged_losses == [row["val/loss"] for row in run.read_table("history.csv")]

    assert run.read_text("predictions.csv") == uninterrupted_run.read_text("predictions.csv")
    assert read_settings(run) == read_settings(uninterrupted_run)
    assert run.metrics["own_code"] is None
    train_run(tmp_path, *overrides)  # the directory already holds this run


@pytest.mark.parametrize("choice", ["fast_dev_run", "overfit"])
def test_debug_run_is_excluded_from_reports(choice, tmp_path):
    run = train_run(tmp_path, f"debug={choice}")
    assert run.metrics["debug"]
    runs, (failed_run,) = find_runs([tmp_path])
    assert runs == []
    assert "debug run" in failed_run.cause


def test_checkpoint_without_callback_state_resumes_patience(tmp_path, monkeypatch):
    """A checkpoint of 0.1.0 has the best epoch and the history, and no other callback's state."""
    overrides = (
        *("model=transfer", "recipe.epochs=8", "recipe.patience=3", "checkpoint_minutes=0"),
        *("recipe.train_from=none", "recipe.head_lr=0"),  # so the first epoch remains the best
    )
    training_step = ClassifierTask.training_step

    def interrupt_third_epoch(task, batch, batch_index):
        if task.current_epoch == 2:
            raise KeyboardInterrupt
        return training_step(task, batch, batch_index)

    with monkeypatch.context() as patch:
        patch.setattr(ClassifierTask, "training_step", interrupt_third_epoch)
        assert main(["train", *SMALL_DEMO_OVERRIDES, *overrides, f"out={tmp_path}"]) == 130
    path = tmp_path / "checkpoints/classifier1.ckpt"
    checkpoint = torch.load(path)
    assert not any(name.endswith("0.weight") for name in checkpoint["state_dict"])
    checkpoint["callbacks"] = {"Progress": checkpoint["callbacks"]["Progress"]}
    del checkpoint["state_dict"]["_extra_state"], checkpoint["hyper_parameters"]
    torch.save(checkpoint, path)

    run = train_run(tmp_path, *overrides)
    assert [row["epoch"] for row in run.read_table("history.csv")] == ["1", "2", "3", "4"]
    assert run.metrics["folds"][0]["epoch"] == 1


def test_tutorial_task_has_options_and_its_logs_are_recorded(
    tmp_path, monkeypatch, train_expecting_error
):
    """The tutorial's sweep, as two single runs, since each job of a sweep imports torch again."""
    page = write_tutorial_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "center", raising=False)
    commands = re.search(r"## 5\. .*?```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    arguments = " ".join(commands[0].split()[5:-1])
    base = ("--config-dir", "choices", *CPU_OVERRIDES)
    runs = [
        train_run(f"center_study/{name}", *overrides.split(), base=base)
        for name, overrides in (
            ("low", arguments.replace("0.1,1.0", "0.1")),
            ("high", arguments.replace("0.1,1.0", "1.0") + " logger=offline"),
        )
    ]
    low_row, high_row = (run.read_table("history.csv")[0] for run in runs)
    # The first epoch is one step, in which every center is 0 and every feature has length 1.
    assert float(low_row["train/center_loss"]) == pytest.approx(1)
    assert float(high_row["train/loss"]) - float(low_row["train/loss"]) == pytest.approx(0.9)
    assert any("train/center_loss" in row for row in OfflineRun(runs[1]).history)
    assert read_settings(runs[1])["model.task_options.center_weight"] == 1
    assert read_settings(runs[1])["callbacks.early_stopping.patience"] == 3

    assert main(commands[1].split()[1:]) == 0
    assert "center.CenterLossTask" in (tmp_path / "center_report/table.csv").read_text()
    low_overrides = arguments.replace("0.1,1.0", "0.1").split()
    message = train_expecting_error(
        *low_overrides, "callbacks.early_stopping.patience=1", "out=center_study/low", base=base
    )
    assert "with different settings." in message
    message = train_expecting_error(
        *low_overrides, "+model.task_options.center_wieght=1", base=base
    )
    assert "Did you mean 'center_weight'?" in message


def test_weighted_loss_of_manual_trains_and_its_checkpoint_loads(tmp_path):
    page = (REPOSITORY_ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    (tmp_path / "loss").mkdir()
    (tmp_path / "loss/weighted.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    )
    overrides = ("model=transfer", "loss=weighted", "callbacks=checkpoint", "recipe.epochs=1")
    run = train_run(tmp_path / "run", *overrides, "--config-dir", str(tmp_path))

    (path,) = run.directory.glob("logs/**/*.ckpt")
    model = SavedModel(run.directory).build_model()
    loss = torch.nn.CrossEntropyLoss(weight=torch.ones(2))
    task = TransferTask.load_from_checkpoint(path, model=model, loss=loss)
    assert task.criterion.loss.weight.tolist() == [3, 1]


def test_missing_monitored_metric_is_a_user_error(train_expecting_error):
    overrides = ("callbacks=early_stopping", "callbacks.early_stopping.monitor=val/los")
    assert "`val/loss`" in train_expecting_error("model=transfer", *overrides)
