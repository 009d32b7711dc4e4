"""An online W&B run continues after its training process is terminated and resumed."""

import json

from tests.helpers.processes import make_pause_overrides, start_cli, wait_for_exit, wait_until
from tests.helpers.training import SMALL_DEMO_OVERRIDES
from tests.helpers.wandb_runs import MOCK_API_KEY, serve_mock_wandb


def test_resumed_run_keeps_its_id_and_logs_every_epoch_once(tmp_path):
    pid_path = tmp_path / "pid"
    run_directory = tmp_path / "run"
    overrides = (*SMALL_DEMO_OVERRIDES, *make_pause_overrides(pid_path), "logger=online")
    args = ("train", *overrides, f"out={run_directory}")
    with serve_mock_wandb() as server:
        environment = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": MOCK_API_KEY}
        process = start_cli(*args, **environment)
        wait_until(pid_path.exists, process)
        process.terminate()
        assert wait_for_exit(process)[0] != 0
        status, output = wait_for_exit(start_cli(*args, **environment))
    assert status == 0, output
    assert "leaked" not in output  # Triton's warning at exit about objects in gc.freeze()

    streams = [request for request in server.requests if request["path"].endswith("file_stream")]
    run_id = json.loads((run_directory / ".hydra/run.json").read_text())["id"]
    assert {request["path"] for request in streams} == {f"/files/lab/cois/{run_id}/file_stream"}
    chunks = [request.get("files", {}).get("wandb-history.jsonl", {}) for request in streams]
    history = [json.loads(line) for chunk in chunks for line in chunk.get("content", [])]
    assert [row["epoch"] for row in history if "train/loss" in row] == list(range(1, 9))
