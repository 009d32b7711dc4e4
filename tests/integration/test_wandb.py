"""What runs log to W&B, and the workspace that `cois dashboard` creates for it."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers.training import train_run
from tests.helpers.wandb_runs import MOCK_API_KEY, OfflineRun, serve_mock_wandb


@pytest.fixture
def wandb_server():
    """A mock W&B server that has received no requests."""
    with serve_mock_wandb() as server:
        yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with `logger=offline` and WANDB_MODE=online; `requests` has what it sent."""
    overrides = ("cache=false", "seed=3", "logger.group=study", "logger.name=third")
    with serve_mock_wandb() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_BASE_URL", server.url)
        run = train_run(tmp_path_factory.mktemp("run"), "logger=offline", *overrides)
    run.requests = server.requests
    return run


def run_dashboard_command(server, working_directory, *args, **environment):
    """Run `cois dashboard` against `server`, in a child process without standard input."""
    server_environment = {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false"}
    return subprocess.run(
        [sys.executable, "-m", "cois_lightning", "dashboard", *args],
        env=os.environ | server_environment | environment,
        cwd=working_directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def collect_result_keys(summary):
    """Return the keys of the top-level test and validation metrics in `summary`."""
    return {key for key in summary if re.fullmatch(r"(test|validation)/\w+", key)}


def collect_logged_keys(offline_run):
    """Return every name by which a workspace can refer to a value that `offline_run` logged."""
    keys = {"run:displayName", *offline_run.summary}
    keys |= {f"summary:{key}" for key in offline_run.summary}
    keys |= {f"config:{key}.value" for key in offline_run.config}
    keys |= {f"{key}.value" for key in offline_run.config}
    keys |= {key.partition(".")[0] for row in offline_run.history for key in row}
    return keys


def collect_displayed_keys(spec_json):
    """Return the names of the logged values that a view's specification refers to."""
    spec = json.loads(spec_json)["section"]
    keys = {*spec["runSets"][0]["runFeed"]["columnPinned"], *re.findall(r"test/\w+", spec_json)}
    for section in spec["panelBankConfig"]["sections"]:
        for panel in section["panels"]:
            config = panel["config"]
            keys |= {*config.get("metrics", []), config.get("xAxis"), config.get("groupBy")}
            keys |= {column["accessor"] for column in config.get("columns", [])}
    return keys - {None, "None"}


def test_run_has_configured_group_and_name(run):
    record = OfflineRun(run).record
    assert record.run_group == "study"
    assert record.display_name == "third"


def test_logged_config_is_flat(run):
    config = {key: value for key, value in OfflineRun(run).config.items() if key != "_wandb"}
    assert not any(isinstance(value, dict | list) for value in config.values())
    expected = {"model": "cois", "data": "demo", "seed": 3, "pooling/grids": "[3, 2, 1]"}
    assert config.items() >= expected.items()


@pytest.mark.slow
def test_different_methods_log_same_result_keys(run, tmp_path):
    probe = OfflineRun(train_run(tmp_path / "probe", "logger=offline", "model=probe"))
    assert "pooling/grids" not in probe.config
    expected = collect_result_keys(OfflineRun(run).summary)
    assert expected > {"test/auc", "validation/auc"}
    assert collect_result_keys(probe.summary) == expected


def test_offline_logger_overrides_online_environment(run):
    assert run.requests == []


def test_logged_metrics_match_run_files(run):
    offline_run = OfflineRun(run)
    assert offline_run.summary["test/accuracy"] == run.metrics["accuracy"]
    losses = [
        row.get("train/loss") or row.get("detector/train/loss") for row in offline_run.history
    ]
    expected_losses = [float(row["train/loss"]) for row in run.read_table("history.csv")]
    assert list(filter(None, losses)) == expected_losses


def test_logged_media_match_run_files(run):
    (media_directory,) = run.directory.glob("wandb/offline-run-*/files/media")
    (confusion_path,) = media_directory.rglob("confusion*.json")
    counts = [row[2] for row in json.loads(confusion_path.read_text())["data"]]
    assert counts == [count for row in run.metrics["confusion"] for count in row]
    assert len(list(media_directory.rglob("*.png"))) == 8
    box_paths = media_directory.rglob("*.boxes2D.json")
    box_count = sum(len(json.loads(path.read_text())["box_data"]) for path in box_paths)
    assert box_count == len(run.read_table("regions.csv"))
    assert box_count > 0


@pytest.mark.slow
def test_dashboard_displays_only_logged_keys(run, wandb_server, tmp_path):
    result = run_dashboard_command(wandb_server, tmp_path, WANDB_API_KEY=MOCK_API_KEY)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"{wandb_server.url}/lab/cois?nw=")
    (view_request,) = (
        request for request in wandb_server.requests if "upsertView" in request["query"]
    )
    spec_json = view_request["variables"]["spec"]
    sections = json.loads(spec_json)["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == [
        "Comparison",
        "Curves",
        "Ablation",
        "Predictions",
        "Hidden Panels",  # added by W&B
    ]
    keys = collect_displayed_keys(spec_json)
    assert keys >= {"test/samples", "test/confusion_table", "pooling/grids.value", "val/loss"}
    assert keys <= collect_logged_keys(OfflineRun(run))


@pytest.mark.slow
def test_dashboard_without_login_fails_without_prompt_or_request(wandb_server, tmp_path):
    result = run_dashboard_command(wandb_server, tmp_path)
    assert result.returncode == 2
    assert wandb_server.requests == []
    assert "wandb login" in result.stderr


@pytest.mark.slow
def test_dashboard_reports_server_error_without_traceback(wandb_server, tmp_path):
    args = ("--project", "other")
    result = run_dashboard_command(wandb_server, tmp_path, *args, WANDB_API_KEY=MOCK_API_KEY)
    assert result.returncode == 2
    assert "project not found" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("run")  # which starts the W&B service
def test_relative_run_directory_is_logged_after_working_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_run("relative", "logger=offline", "model=transfer", "recipe.epochs=1")
    assert len(list(tmp_path.glob("relative/wandb/offline-run-*/*.wandb"))) == 1
