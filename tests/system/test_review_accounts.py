"""Other Unix accounts can share the labels, and can't obtain the page's token."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.review import (
    LABEL_FILE_NAMES,
    launch_with_fake_browser,
    make_scored_rows,
    read_label_rows,
    write_scores,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no Unix accounts")
requires_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can switch accounts"
)

STUDY_GID = 61000
ANA_UID = 61001
BO_UID = 61002
ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}

# Reads a JSON list of [user id, rater, item index, label], and records each as that account.
ANSWER_SCRIPT = f"""
import encodings.ascii, json, os, platform, sys
from pathlib import Path
from cois_lightning.errors import UserError
from cois_lightning.review.labeling_session import LabelingSession
from cois_lightning.review.scores_table import ScoresTable
from cois_lightning.inference.score_files.reader import ScoresReader

path = Path(sys.argv[1])
table = ScoresTable(ScoresReader([path]))
# Trigger the lazy imports as root, since other accounts may be unable to read the modules.
LabelingSession(table, Path(sys.argv[2])).record_answer("", 0, "neutral")
session = LabelingSession(table, path.with_name("labels.csv"))
os.umask(int(sys.argv[3]))
os.setgroups([{STUDY_GID}])
for user_id, *answer in json.load(sys.stdin):
    os.setresgid(user_id, user_id, 0)
    os.setresuid(user_id, user_id, 0)
    try:
        session.record_answer(*answer)
    except UserError as error:
        print(error)
    os.setresuid(0, 0, 0)
"""


@pytest.fixture
def shared_directory():
    """A directory of the study's group. Other accounts can't enter `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, 0, STUDY_GID)
        write_scores(Path(directory, "scored.csv"), make_scored_rows(10))
        yield Path(directory)


@pytest.fixture
def answer_recorder(shared_directory, tmp_path):
    """A function that records answers under their accounts, and returns the error messages."""

    def record_answers(*answers, umask=0o022):
        args = [shared_directory / "scored.csv", tmp_path / "labels.csv", str(umask)]
        result = subprocess.run(
            [sys.executable, "-c", ANSWER_SCRIPT, *args],
            input=json.dumps(answers),
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return record_answers


def create_file(path, content, user_id, mode):
    """Write a file that belongs to `user_id` and the study's group."""
    path.write_text(content)
    os.chown(path, user_id, STUDY_GID)
    path.chmod(mode)


@requires_root
@pytest.mark.parametrize(
    ("directory_mode", "umask"),
    [(0o2775, 0o022), (0o770, 0o027), (0o777, 0o002), (0o3770, 0o022), (0o1777, 0o022)],
)
def test_two_accounts_write_to_one_labels_file(
    shared_directory, answer_recorder, directory_mode, umask
):
    shared_directory.chmod(directory_mode)
    errors = answer_recorder(
        (ANA_UID, "Ana", 0, "neutral"),
        (BO_UID, "Bo", 0, "positive"),
        (ANA_UID, "Ana", 1, None),
        (BO_UID, "Bo", 0, "neutral", "positive"),
        (ANA_UID, "Ana", 2, "negative"),
        umask=umask,
    )
    assert errors == ""
    actual = [(row["rater"], row["label"]) for row in read_label_rows(shared_directory)]
    assert actual == [("Ana", "neutral"), ("Bo", "neutral"), ("Ana", "negative")]
    history = json.loads((shared_directory / ".labels.csv.review").read_text())
    assert list(history["steps"]["ana"].values()) == ["added", "skipped", "added"]


@requires_root
def test_owner_writable_files_are_updated_by_other_account(shared_directory, answer_recorder):
    shared_directory.chmod(0o2775)
    for file_name, content in zip(LABEL_FILE_NAMES, ("image,label\n", "{}", ""), strict=True):
        create_file(shared_directory / file_name, content, ANA_UID, 0o644)
    errors = answer_recorder((BO_UID, "Bo", 0, "neutral"), (ANA_UID, "Ana", 0, "neutral"))
    assert errors == ""
    assert len(read_label_rows(shared_directory)) == 2


@requires_root
@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "cause"),
    [(0o2775, 0o444, "read-only"), (0o3775, 0o644, "another account")],
)
def test_write_protected_file_is_left_unchanged(
    shared_directory, answer_recorder, directory_mode, file_mode, cause
):
    shared_directory.chmod(directory_mode)
    create_file(shared_directory / "labels.csv", "image,label\n", ANA_UID, file_mode)
    assert cause in answer_recorder((BO_UID, "Bo", 0, "neutral"))
    assert read_label_rows(shared_directory) == []


@requires_root
def test_second_account_cannot_resume_as_default_rater(shared_directory, answer_recorder):
    shared_directory.chmod(0o2775)
    errors = answer_recorder((ANA_UID, "", 0, "neutral"), (BO_UID, "", 1, "neutral"))
    assert "Choose your name" in errors
    assert len(read_label_rows(shared_directory)) == 1


@requires_root
def test_launch_url_is_invalid_for_other_account(tmp_path):
    script = f"""
import os, sys, httpx
client = httpx.Client(trust_env=False, timeout=60)
client.head(sys.argv[1], headers={{"connection": "close"}})  # imports lazy modules
os.setuid({BO_UID})
print(client.get(sys.argv[1]).status_code)
"""
    with launch_with_fake_browser(tmp_path) as (_, launch_url):
        output = subprocess.check_output([sys.executable, "-c", script, launch_url], timeout=120)
        assert int(output) == 403
        assert httpx.get(launch_url, trust_env=False, timeout=60).status_code == 303
