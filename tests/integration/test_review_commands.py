"""The commands that the label screen offers after the last item run as they are printed."""

import shlex
import sys

import httpx
import pytest

from cois_lightning.cli import main
from tests.helpers.review import (
    CLASSES,
    create_client,
    make_scored_rows,
    put_answer,
    start_review_server,
    write_scores,
)
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="shlex splits POSIX commands")

MIXED_CLASSES = ["-1", "1", "unsure"]
NUMERIC_CLASSES = ["0", "50", "51"]


def split_args(command):
    """Return the arguments of a command that starts with `cois` or `python -m cois_lightning`."""
    args = shlex.split(command)
    return args[1:] if args[0] == "cois" else args[3:]


def label_sample(directory, labels, population_size=30, **settings):
    """Record `labels` for a sample of that size, and return the commands that are then offered."""
    directory.mkdir(exist_ok=True)
    rows = make_scored_rows(population_size)
    scores_path = write_scores(directory / "scored.csv", rows, with_images=True)
    client = create_client(scores_path, sample_size=len(labels), **settings)
    for index, label in enumerate(labels):
        put_answer(client, index, label)
    return client.get("sample/commands").json()


@pytest.fixture
def study_directory(tmp_path, monkeypatch):
    """A directory whose name needs quoting, and that isn't the working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "Ana's study, $HOME (2)"


@pytest.mark.parametrize(
    "classes",
    [
        CLASSES,
        pytest.param(MIXED_CLASSES, marks=pytest.mark.slow),
        pytest.param(NUMERIC_CLASSES, marks=pytest.mark.slow),
    ],
)
def test_summarize_command_succeeds(study_directory, classes, tmp_path):
    commands = label_sample(study_directory, classes * 8, classes=classes)
    assert main(split_args(commands["summarize"])) == 0
    assert (tmp_path / "summary/summary.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("classes", [CLASSES, MIXED_CLASSES])
def test_train_command_succeeds_with_minimum_label_count(study_directory, classes, tmp_path):
    labels = [classes[0]] * 5 + [classes[2]] * 15
    commands = label_sample(study_directory, labels, classes=classes)
    args = split_args(commands["train"])
    # The demo's model replaces the pretrained one, which a test can't download.
    args.remove("+experiment=best")
    overrides = [override for override in SMALL_DEMO_OVERRIDES if not override.startswith("data.")]
    assert main([*args, *overrides, "model=transfer", "split=kfold", "out=run"]) == 0
    assert len(RunFiles(tmp_path / "run").read_table("predictions.csv")) == 20


def test_review_command_resumes_with_larger_sample(study_directory):
    labels = ["-1", "1"] * 10
    commands = label_sample(study_directory, labels, classes=["-1", "1"], seed=3)
    _, *review_args = split_args(commands["review"])
    with start_review_server(*review_args) as (_, url):
        progress = httpx.get(f"{url}sample", trust_env=False, timeout=60).json()
    assert progress["sample"] == 30
    assert list(progress["answers"].values()) == labels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["neutral"] * 4, {"summarize"}),
        (["neutral", "positive"], {"summarize", "review"}),
        ([None] * 4, set()),
    ],
)
def test_only_commands_that_can_succeed_are_offered(tmp_path, labels, expected):
    assert label_sample(tmp_path, labels, population_size=4).keys() == expected
