"""`cois review`: argument validation, startup and shutdown."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from cois_lightning.cli import main
from tests.helpers.review import make_scored_rows, start_review_server, write_scores


@pytest.fixture
def scores_path(tmp_path, monkeypatch):
    """The file scored.csv, in the working directory."""
    monkeypatch.chdir(tmp_path)
    return write_scores(tmp_path / "scored.csv", make_scored_rows(3))


def test_server_listens_on_loopback_and_exits_cleanly_on_sigint(tmp_path):
    rows = make_scored_rows(4)
    first_shard = write_scores(tmp_path / "0.csv", rows[:2])
    second_shard = write_scores(tmp_path / "1.csv", rows[2:])
    with start_review_server(first_shard, second_shard) as (process, url):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[0-9a-f]{32}/", url)
        assert httpx.get(f"{url}about", trust_env=False).json()["rows"] == 4
        if sys.platform != "win32":
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=30)
            assert "Traceback" not in output
    assert {path.name for path in tmp_path.iterdir()} == {"0.csv", "1.csv", "photos"}


def test_review_app_imports_no_heavy_library():
    script = """
import sys
import cois_lightning.cli, cois_lightning.review.server, cois_lightning.review.app
assert not {"torch", "av", "scipy", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("missing.csv", "isn't a file"),
        ("empty.csv", "no rows"),
        ("scored.csv --port 70000", "another --port"),
        ("scored.csv --sample 0", "at least 1"),
        ("scored.csv --model missing", "not a directory"),
        ("scored.csv --labels scored.csv", "holds the scores"),
        ("scored.csv --labels labels.xlsx", ".csv file"),
        ("scored.csv --labels empty.csv", "image and label"),
        ("scored.csv --classes one", "two or more"),
        ("scored.csv --classes calm,Calm", "different"),
        ("scored.csv --classes yes,no,n/a", "read as no label"),
    ],
)
def test_invalid_argument_is_rejected_before_serving(
    scores_path, capsys, arguments, expected_message
):
    Path("empty.csv").write_text("image,prediction\n")
    assert main(["review", *arguments.split()]) == 2
    assert expected_message in capsys.readouterr().err


def test_port_in_use_is_rejected(scores_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert main(["review", str(scores_path), "--port", str(port)]) == 2
    assert "another --port" in capsys.readouterr().err
