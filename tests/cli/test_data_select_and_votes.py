"""`cois data select` and `cois data votes`: Xu et al.'s tag filter and label aggregation."""

import csv
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from cois_lightning.cli import main
from tests.helpers.dataset_files import write_file
from tests.helpers.training import RunFiles

POSTS = """image,tags,user
a.jpg,"So Happy, beach",u1
b.jpg,#sad#rain,u1
c.jpg,"mar, okay, happyish",u2
d.jpg,,u2
=e.jpg,happy; sad,u3
"""
MPQA_LEXICON = """type=strongsubj len=1 word1=happy pos1=adj stemmed1=n priorpolarity=positive
type=strongsubj len=1 word1=sad pos1=adj stemmed1=n m priorpolarity=negative
type=weaksubj len=1 word1=mar pos1=verb stemmed1=y priorpolarity=negative
type=strongsubj len=1 word1=okay pos1=adj stemmed1=n priorpolarity=neutral
"""
WIDE_SCORES = """image,rater 1,rater 2,rater 3,user
a.jpg,2,2,1,u1
b.jpg,-2,,-2,u1
c.jpg,-1,0,1,u2
d.jpg,0,,,u2
e.jpg,0,0,0,u3
"""
LONG_SCORES = "file,annotator,score,user\n" + "".join(
    f"{row['image']},r{rater_number},{row[f'rater {rater_number}']},{row['user']}\n"
    for rater_number in (1, 2, 3)
    for row in csv.DictReader(WIDE_SCORES.splitlines())
)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    """Run each test with tmp_path as the working directory."""
    monkeypatch.chdir(tmp_path)


def read_output_columns(*column_names):
    """Return each row of out.csv as a tuple of its cells in `column_names`."""
    rows = RunFiles(".").read_table("out.csv")
    return [tuple(row[name] for name in column_names) for row in rows]


def run_votes(scores, *options, output_path="out.csv"):
    """Run `cois data votes` on the table text `scores`, and return the exit status."""
    write_file(Path("scores.csv"), scores)
    return main(["data", "votes", "scores.csv", "--out", output_path, *options])


def run_select(lexicon, *options):
    """Run `cois data select` on `POSTS` with the text `lexicon`, and return the exit status."""
    write_file(Path("posts.csv"), POSTS)
    write_file(Path("lexicon.txt"), lexicon)
    input_args = ("posts.csv", "--lexicon", "lexicon.txt")
    return main(["data", "select", *input_args, "--out", "out.csv", *options])


@pytest.mark.parametrize(
    ("lexicon", "options"),
    [
        pytest.param(MPQA_LEXICON, (), id="mpqa"),
        ("word,score\nhappy,2\nsad,-2\nmar,-1\nokay,0", ()),
        ("Word;Score\r\nHappy;0,9\r\nsad;-0,6\r\nmar;-0,3", ()),
        ("happy\t3\nsad\t-2\nmar\t-1\nawful\t-5", ("--strong", "2")),
        ("word,valence\nhappy,8.5\nsad,2.1\nmar,4", ("--neutral", "5")),
    ],
)
def test_select_retains_posts_with_strongly_polar_tag(lexicon, options):
    assert run_select(lexicon, *options) == 0
    assert read_output_columns("image", "user", "polar_words", "tag_polarity") == [
        ("a.jpg", "u1", "happy", "positive"),
        ("b.jpg", "u1", "sad", "negative"),
        ("'=e.jpg", "u3", "happy, sad", "mixed"),
    ]


@pytest.mark.parametrize(
    ("lexicon", "expected_error"),
    [
        ("word,score\nhappy,9\nsad,1", "--neutral"),
        ("word,score\nhappy,high", "line 2: the score of 'happy'"),
        pytest.param(MPQA_LEXICON + "type=strongsubj len=1", "line 5", id="truncated_mpqa"),
        ("happy\nsad", "word and score"),
    ],
)
def test_select_rejects_invalid_lexicon(lexicon, expected_error, capsys):
    assert run_select(lexicon) == 2
    assert expected_error in capsys.readouterr().err


@pytest.mark.parametrize(
    "scores",
    [
        WIDE_SCORES,
        LONG_SCORES,
        WIDE_SCORES + "Total,-1,2,0,\n",
        LONG_SCORES + "A.JPG,r3,1,u1\n",
        "\ufeffMy scores;;\r\n\r\n" + WIDE_SCORES.replace(",", ";").replace(";2;2", ";2,0;+2"),
        WIDE_SCORES.replace(",,-2", ",N/A,\N{MINUS SIGN}2").replace("\n", "\r"),
    ],
    ids=["wide", "long", "total_row", "repeated_row", "semicolons", "unicode_minus"],
)
def test_votes_retains_labels_with_two_of_three_votes(scores, capsys):
    assert run_votes(scores) == 0
    assert read_output_columns("image", "label", "agreeing", "user") == [
        ("a.jpg", "2", "2", "u1"),
        ("b.jpg", "-2", "2", "u1"),
        ("e.jpg", "0", "3", "u3"),
    ]
    output = capsys.readouterr().out
    assert "Kept 3 (60.0%)" in output
    assert "alpha (ordinal)" in output
    assert "c.jpg: -1, 0, 1\n  d.jpg: 0\n" in output


def test_votes_selects_worksheet_that_contains_table():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Scores"], [], ["Image", "A", "B"], [7, 1, 1.0], [8, -1, None], [9, 2, 2]):
        sheet.append(row)
    workbook.save("scores.xlsx")
    assert main(["data", "votes", "scores.xlsx", "--out", "out.csv", "--label-column", "A,B"]) == 0
    assert read_output_columns("image", "label") == [("7", "1"), ("9", "2")]


def test_votes_applies_agreement_threshold_and_drops_ties():
    scores = "image,r1,r2,r3,r4,r5\na,1,1,2,3,4\nb,1,1,2,2,3\nc,1,1,1,2,2"
    assert run_votes(scores) == 0
    assert read_output_columns("image") == [("c",)]
    assert run_votes(scores, "--agree", "2") == 0
    assert read_output_columns("image") == [("a",), ("c",)]


@pytest.mark.parametrize(
    ("scores", "expected_error"),
    [
        (LONG_SCORES + "a.jpg,r1,-1,u1", "line 17: r1 has already labeled a.jpg '2'"),
        (WIDE_SCORES + "f.jpg,1,good,1,u3", "line 7: 'good' is among numbers"),
        (WIDE_SCORES + ",1,1,1,u3", "line 7: there is a label, and no image"),
        ("image,first,second\na.jpg,1,1", "--label-column"),
    ],
    ids=["conflicting_scores", "non_numeric_score", "blank_image", "ambiguous_columns"],
)
def test_votes_rejects_invalid_scores(scores, expected_error, capsys):
    assert run_votes(scores) == 2
    assert expected_error in capsys.readouterr().err


def test_votes_does_not_overwrite_its_input():
    assert run_votes(WIDE_SCORES, output_path="scores.csv") == 2
    assert Path("scores.csv").read_text() == WIDE_SCORES


def test_earlier_output_is_overwritten_only_if_unmodified():
    assert run_select(MPQA_LEXICON) == 0
    assert run_select(MPQA_LEXICON) == 0
    output_path = Path("out.csv")
    modified_text = output_path.read_text().replace("\n", ",rater 1\n", 1)
    write_file(output_path, modified_text)
    assert run_select(MPQA_LEXICON) == 2
    assert run_votes(WIDE_SCORES) == 2
    assert output_path.read_text() == modified_text


def test_select_and_votes_do_not_import_torch():
    write_file(Path("scores.csv"), WIDE_SCORES)
    write_file(Path("posts.csv"), POSTS)
    write_file(Path("clues.tff"), MPQA_LEXICON)
    script = """
import sys
from cois_lightning.cli import main

assert main("data votes scores.csv --out a.csv".split()) == 0
assert main("data select posts.csv --lexicon clues.tff --out b.csv".split()) == 0
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
