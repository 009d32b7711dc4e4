"""Sweeps run each job in a child process, sequentially or in parallel."""

import json
import os
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import pytest

from cois_lightning.cli import main
from cois_lightning.tasks.losses import CrossEntropy
from tests.helpers.forkserver import share_forkserver_with_sweeps
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import start_cli, wait_for_exit
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles, train_run

JOBLIB_OVERRIDES = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
SWEEP_EXPERIMENT = """# @package _global_
defaults: [demo, _self_]
hydra: {mode: MULTIRUN, sweeper: {params: {seed: '3,4'}}}
"""


@pytest.fixture(autouse=True)
def shared_forkserver():
    """Make the sweeps in this process start their jobs from the tests' fork server."""
    with share_forkserver_with_sweeps():
        yield


def make_sweep_args(output_directory, *overrides):
    """Return the arguments after `cois train` that sweep over the small demo."""
    return ["-m", *SMALL_DEMO_OVERRIDES, f"out={output_directory}", *overrides]


def make_failing_loss(outcome):
    """Exit, raise or return a loss, as `outcome` says; always return if IS_LOSS_FIXED is set."""
    if "IS_LOSS_FIXED" not in os.environ:
        if outcome == "exit":
            os._exit(9)
        if outcome == "raise":
            raise RuntimeError("a bug")
    return CrossEntropy()


def make_gpu_recording_loss(votes, record_directory):
    """Record which GPU this process holds during one second, and return the default loss."""
    start_time = time.time()
    time.sleep(1)
    record = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "start": start_time, "end": time.time()}
    Path(record_directory, f"{os.getpid()}.json").write_text(json.dumps(record))
    return CrossEntropy(votes)


def test_repeated_sweep_runs_only_failed_jobs(tmp_path, monkeypatch, capsys):
    args = make_sweep_args(
        tmp_path,
        f"loss._target_={__name__}.make_failing_loss",
        "~loss.votes",
        "+loss.outcome=exit,raise,return",
        "model=transfer",
    )
    assert main(["train", *args]) == 2
    output = capsys.readouterr()
    assert "2 of 3 jobs failed" in output.err
    outcomes = [line for line in output.out.splitlines() if line.startswith(("done", "FAILED"))]
    assert outcomes == [
        "FAILED  loss.outcome=exit: The process ended with status 9. Out of memory?",
        "FAILED  loss.outcome=raise: RuntimeError('a bug')",
        "done    loss.outcome=return",
    ]

    metrics_path = tmp_path / "loss.outcome=return/metrics.json"
    modification_time = metrics_path.stat().st_mtime_ns
    monkeypatch.setenv("IS_LOSS_FIXED", "1")
    assert main(["train", *args]) == 0
    assert metrics_path.stat().st_mtime_ns == modification_time
    assert len(list(tmp_path.glob("*/metrics.json"))) == 3
    assert not list(tmp_path.glob("*/error.txt"))


def test_sweep_continues_after_failed_ddp_job(tmp_path, capsys):
    overrides = ("model=transfer", "trainer.devices=2", "recipe.optimizer=sgd")
    assert main(["train", *make_sweep_args(tmp_path, *overrides, "recipe.head_lr=1e38,0.01")]) == 2
    assert "Training diverged" in capsys.readouterr().out
    metrics = RunFiles(tmp_path / "recipe.head_lr=0.01").metrics
    assert metrics["processes"] == 2
    assert metrics["test_images"] == 8


def test_experiment_file_can_define_sweep(tmp_path, capsys):
    config_directory = tmp_path / "conf"
    (config_directory / "experiment").mkdir(parents=True)
    (config_directory / "experiment/seeds.yaml").write_text(SWEEP_EXPERIMENT)
    overrides = ("+experiment=seeds", *SMALL_DEMO_OVERRIDES[1:], "model=transfer")
    train_run(tmp_path / "out", base=(*overrides, "--config-dir", str(config_directory)))
    assert "done    seed=4" in capsys.readouterr().out
    for seed in (3, 4):
        assert RunFiles(tmp_path / f"out/seed={seed}").metrics["seeds"]["seed"] == seed


def test_parallel_jobs_share_cold_cache_and_train_one_detector(small_run, tmp_path):
    args = make_sweep_args(tmp_path / "out", *JOBLIB_OVERRIDES, "pooling=1x1,pyramid")
    process = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "run.py", *args],
        env=os.environ | {"COIS_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr

    global_run = RunFiles(tmp_path / "out/pooling=1x1")
    pyramid_run = RunFiles(tmp_path / "out/pooling=pyramid")
    history = global_run.read_table("history.csv") + pyramid_run.read_table("history.csv")
    assert [row["stage"] for row in history].count("detector") == 1
    expected = small_run.positive_probabilities
    assert pyramid_run.positive_probabilities == pytest.approx(expected, abs=1e-3)


def test_invalid_options_in_parallel_jobs_are_listed(tmp_path):
    args = make_sweep_args(tmp_path, *JOBLIB_OVERRIDES, "recipe.epochs=0,-1")
    status, output = wait_for_exit(start_cli("train", *args))
    assert status == 2, output
    assert output.count("FAILED") == 2
    assert "at least 1" in output


def test_concurrent_jobs_never_share_gpu(tmp_path):
    args = make_sweep_args(
        tmp_path / "out",
        f"loss._target_={__name__}.make_gpu_recording_loss",
        f"+loss.record_directory='{tmp_path}'",
        "hydra/launcher=gpus",
        "model=transfer",
        "seed=0,1,2,3",
    )
    status, output = wait_for_exit(start_cli("train", *args, CUDA_VISIBLE_DEVICES="5,7"))
    assert status == 0, output

    records = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(records) == 4
    assert {record["gpu"] for record in records} == {"5", "7"}
    records.sort(key=lambda record: record["start"])
    for earlier, later in combinations(records, 2):
        if earlier["gpu"] == later["gpu"]:
            assert earlier["end"] < later["start"]
