"""An error names the option and the remedy, and a message agrees with its count."""

from pathlib import Path

import pytest

from cois_lightning.cli import main
from cois_lightning.errors import format_count
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.predict import write_numbered_photos
from tests.helpers.summaries import ScoredPosts, write_csv


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("--by", "posted:fortnight", "Choose from: year"),
        ("--by", "acount", "Did you mean 'account'?"),
        ("--cluster", "acount", "Did you mean 'account'?"),
        ("--labels", "missing.csv", "Name a table"),
    ],
)
def test_summarize_error_names_option_and_remedy(capsys, option, value, remedy):
    message = ScoredPosts().summarize_expecting_error(capsys, option, value)
    assert message.startswith(f"{option} is {value}")
    assert remedy in message


def test_misspelled_root_suggests_directory(capsys):
    Path("photos").mkdir()
    assert main(["predict", "posts.csv", "--root", "phtos"]) == 2
    expected = "--root is phtos, which is not a directory. Did you mean 'photos'?"
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(("user_column", "expected"), [("text", "error"), ("error", "cois_error")])
def test_warning_about_missing_images_names_error_column(capsys, user_column, expected):
    write_numbered_photos("photos", 1)
    write_csv("posts.csv", [("image", user_column), ("photos/1.png", "a"), ("photos/2.png", "b")])
    run_directory = REPOSITORY_ROOT / "tests/fixtures/released/format1"
    assert main(["predict", "posts.csv", "--model", str(run_directory)]) == 0
    assert f"in 1 row. The column {expected} gives" in capsys.readouterr().err


def test_prompt_head_without_text_encoder_names_alternatives(train_expecting_error):
    assert "encoder=siglip2_base" in train_expecting_error("head=kernel")


@pytest.mark.parametrize(("count", "expected"), [(0, "0 rows"), (1, "1 row"), (1200, "1,200 rows")])
def test_noun_agrees_with_count(count, expected):
    assert format_count(count, "row") == expected
