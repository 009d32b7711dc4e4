"""Recording, correcting and undoing answers through the label screen's API."""

import json
import os
import random
from collections import Counter

import pytest

from cois_lightning.data.datasets.table_dataset import load_table_dataset
from cois_lightning.data.labels.label_table import LabelTable
from tests.helpers.review import (
    CLASSES,
    compute_sample_order,
    create_client,
    make_scored_rows,
    put_answer,
    read_label_rows,
    undo_answer,
    write_scores,
)

ROWS = make_scored_rows(30)
SAMPLE_ORDER = compute_sample_order(ROWS)
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]


@pytest.fixture
def scores_path(tmp_path):
    """A scores file of `ROWS`, without image files."""
    return write_scores(tmp_path / "scored.csv", ROWS)


@pytest.fixture
def labels_path(tmp_path):
    """The path of the labels file, which does not exist yet."""
    return tmp_path / "labels.csv"


@pytest.fixture
def history_path(tmp_path):
    """The path of the labels file's history, which does not exist yet."""
    return tmp_path / ".labels.csv.review"


def read_labels(directory):
    """Return the nonempty labels of labels.csv in `directory`, by image."""
    return {row["image"]: row["label"] for row in read_label_rows(directory) if row["label"]}


def read_raters(directory):
    """Return the column rater of labels.csv in `directory`."""
    return [row["rater"] for row in read_label_rows(directory)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_answers_undos_and_restarts_leave_expected_labels(scores_path, labels_path, seed):
    rng = random.Random(seed)
    sample_size = 12
    client = create_client(scores_path, sample_size=sample_size)
    raters = ["rater 1", "Zoë", "=cmd, x"][: 1 + seed % 3]
    answers_by_rater = {rater: [] for rater in raters}
    for _ in range(40):
        rater = rng.choice(raters)
        answers = answers_by_rater[rater]
        if answers and rng.random() < 0.1:
            client = create_client(scores_path)  # a restart
        if len(answers) == sample_size or (answers and rng.random() < 0.3):
            answers.pop()
            progress = undo_answer(client, len(answers), rater).json()
        else:
            label = rng.choice([*CLASSES, None])
            progress = put_answer(client, len(answers), label, rater).json()
            answers.append(label)
        assert progress["next"] == list(range(len(answers), sample_size))[:3]
        assert progress["last"] == (len(answers) - 1 if answers else None)
        assert progress["skipped"] == answers.count(None)
        assert progress["labeled"] == len(answers) - answers.count(None)

    items = LabelTable(labels_path).group_rows_by_image().values()
    actual = Counter(
        (item.image, annotation.text) for item in items for annotation in item.all_annotations
    )
    expected = Counter(
        (SAMPLE_ORDER[index], label)
        for answers in answers_by_rater.values()
        for index, label in enumerate(answers)
        if label
    )
    assert actual == expected
    expected_header = ["image", "label", "rater"] if len(raters) > 1 else ["image", "label"]
    assert list(read_label_rows(labels_path.parent)[0]) == expected_header


@pytest.mark.parametrize("seed", SEEDS)
def test_random_corrections_and_undos_match_snapshot_stack(scores_path, history_path, seed):
    rng = random.Random(seed)
    client = create_client(scores_path, sample_size=5)
    snapshots = [{}]
    for _ in range(50):
        answers = snapshots[-1]
        if len(snapshots) > 1 and rng.random() < 0.35:
            snapshots.pop()
            last_index = client.get("sample").json()["last"]
            response = undo_answer(client, last_index)
        else:
            index = rng.randrange(5)
            label = rng.choice([*CLASSES, None])
            previous_label = answers.get(index)
            if index not in answers or label not in (None, previous_label):
                snapshots.append(answers | {index: label})
            response = put_answer(client, index, label, previous_label=previous_label)

        expected = snapshots[-1]
        assert response.json()["answers"] == {str(key): label for key, label in expected.items()}
        assert read_labels(scores_path.parent) == {
            SAMPLE_ORDER[index]: label for index, label in expected.items() if label
        }
        steps = json.loads(history_path.read_text())["steps"]["rater_1"]
        assert {image for image, step in steps.items() if step == "skipped"} == {
            SAMPLE_ORDER[index] for index, label in expected.items() if label is None
        }


def test_labels_file_loads_as_training_dataset(tmp_path, labels_path):
    client = create_client(write_scores(tmp_path / "scored.csv", ROWS, with_images=True))
    for rater in ("", "Bo"):
        for index, label in enumerate([*CLASSES, None, "positive"]):
            put_answer(client, index, label, rater)
        undo_answer(client, 4, rater)

    dataset = load_table_dataset(str(tmp_path / "photos"), str(labels_path))
    actual = {
        f"photos/{image}": dataset.targets.classes[class_index]
        for image, class_index in zip(dataset.images, dataset.targets.labels, strict=True)
    }
    assert actual == dict(zip(SAMPLE_ORDER[:3], CLASSES, strict=True))


def test_conflicting_or_invalid_requests_leave_first_answer(scores_path):
    first_client = create_client(scores_path)
    second_client = create_client(scores_path)
    put_answer(first_client, 0, "positive", "Ana")
    assert "another tab" in put_answer(second_client, 0, "negative", " ana ").json()["error"]
    assert undo_answer(second_client, 0, "Bo").status_code == 400
    assert put_answer(first_client, 1, "good").status_code == 400
    expected_row = {"image": SAMPLE_ORDER[0], "label": "positive", "rater": "Ana"}
    assert read_label_rows(scores_path.parent) == [expected_row]


@pytest.mark.parametrize(
    ("encoding", "separator", "newline"),
    [
        ("utf-8", ",", "\n"),
        ("utf-8-sig", ",", "\r\n"),
        ("cp1252", ";", "\r\n"),
        ("utf-16", "\t", "\r\n"),
    ],
)
def test_existing_file_keeps_encoding_and_dialect(
    scores_path, labels_path, encoding, separator, newline
):
    def encode_rows(*rows):
        return "".join(separator.join(row) + newline for row in rows).encode(encoding)

    header = ("Notes", "File name", "Label")
    quoted_note = f'"déjà vu{separator} ""très"" gai\nencore"'
    labeled_row = (quoted_note, SAMPLE_ORDER[0].removeprefix("photos/"), "Pos")
    unlabeled_row = ("=A1", SAMPLE_ORDER[1], "")
    unrelated_row = ("", "elsewhere.jpg", "neutral")
    original_content = encode_rows(header, labeled_row, unlabeled_row, unrelated_row)
    labels_path.write_bytes(original_content)
    client = create_client(scores_path)

    progress = client.get("sample").json()
    assert progress["next"] == [1, 2, 3]
    assert progress["labeled"] == 1
    assert progress["last"] is None
    assert undo_answer(client, 0).status_code == 400

    put_answer(client, 1, "negative")
    put_answer(client, 2, "neutral")
    filled_row = ("=A1", SAMPLE_ORDER[1], "negative")
    added_row = ("", SAMPLE_ORDER[2], "neutral")
    expected_content = encode_rows(header, labeled_row, filled_row, unrelated_row, added_row)
    assert labels_path.read_bytes() == expected_content

    undo_answer(client, 2)
    undo_answer(client, 1)
    assert labels_path.read_bytes() == original_content


def test_unencodable_rater_name_converts_file_to_utf8(scores_path, labels_path):
    labels_path.write_bytes(b"image,label\ncaf\xe9.jpg,neutral\n")
    put_answer(create_client(scores_path, encoding="cp1252"), 0, "neutral", "李")
    assert labels_path.read_text("utf-8-sig").splitlines()[1:] == [
        "café.jpg,neutral,rater 1",
        f"{SAMPLE_ORDER[0]},neutral,李",
    ]


def test_added_rater_column_distinguishes_repeated_rows(scores_path, labels_path):
    labels_path.write_text("image,label\na.jpg,neutral\na.jpg,positive")
    put_answer(create_client(scores_path), 0, "neutral", "Ana")
    assert read_raters(labels_path.parent) == ["rater 1", "rater 2", "Ana"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"image,label\na.jpg,cat\n", id="unknown_class"),
        pytest.param(b"image,mood\na.jpg,neutral\n", id="no_label_column"),
        pytest.param(b"image,label\na.jpg,neutral,x\n", id="extra_cell"),
        pytest.param(b'image,label\na.jpg,"neutral\nb.jpg,neutral\n', id="unclosed_quote"),
        pytest.param(b"\0\1\2\xff" * 99, id="binary"),
    ],
)
def test_invalid_labels_file_is_left_unchanged(scores_path, labels_path, content):
    labels_path.write_bytes(content)
    client = create_client(scores_path)
    assert "labels.csv" in put_answer(client, 0, "neutral").json()["error"]
    assert labels_path.read_bytes() == content
    assert client.get("rows").status_code == 200


def test_settings_persist_until_labels_file_is_deleted(scores_path, labels_path):
    client = create_client(scores_path, classes=["calm", " very tense"], sample_size=5, seed=3)
    put_answer(client, 0, "very tense")
    put_answer(client, 1, None)

    progress = create_client(scores_path, sample_size=9).get("sample").json()
    assert progress["classes"] == ["calm", "very tense"]
    assert progress["seed"] == 3
    assert progress["sample"] == 9
    assert progress["next"] == [2, 3, 4]

    labels_path.unlink()
    progress = create_client(scores_path).get("sample").json()
    assert progress["classes"] == CLASSES
    assert progress["sample"] == 30
    assert progress["next"] == [0, 1, 2]


def test_failed_write_is_reported_and_keeps_earlier_answers(scores_path, monkeypatch):
    def fail_sync(_):
        raise OSError(28, "No space left on device")

    client = create_client(scores_path)
    put_answer(client, 0, "neutral")
    monkeypatch.setattr(os, "fsync", fail_sync)
    assert "No space left" in put_answer(client, 1, "neutral").json()["error"]
    assert len(read_label_rows(scores_path.parent)) == 1
    assert client.get("sample").json()["next"][0] == 1


def test_undoing_correction_restores_preexisting_label(scores_path, labels_path):
    original_content = f"image,label\n{SAMPLE_ORDER[0]},Pos\n"
    labels_path.write_text(original_content)
    client = create_client(scores_path)
    put_answer(client, 0, "neutral", previous_label="positive")
    assert read_labels(labels_path.parent) == {SAMPLE_ORDER[0]: "neutral"}
    assert undo_answer(client, 0).json()["last"] is None
    assert labels_path.read_text() == original_content


@pytest.mark.parametrize("first_label", ["neutral", None])
def test_empty_rater_name_is_rejected_after_named_rater_answers(scores_path, first_label):
    client = create_client(scores_path)
    put_answer(client, 0, first_label, "Ana Lu")
    progress = client.get("sample?rater=").json()
    assert progress["rater"] is None
    assert list(progress["raters"]) == ["Ana Lu"]
    assert "Choose your name" in put_answer(client, 1, "neutral", " ").json()["error"]
    assert SAMPLE_ORDER[1] not in read_labels(scores_path.parent)


def test_rater_name_keeps_first_spelling(scores_path):
    client = create_client(scores_path)
    put_answer(client, 0, "neutral", "Ana")
    put_answer(client, 1, "neutral", "ANA")
    assert read_raters(scores_path.parent) == ["Ana", "Ana"]


def test_history_without_optional_keys_is_resumed(scores_path, labels_path, history_path):
    labels_path.write_text(f"image,label,rater\n{SAMPLE_ORDER[0]},neutral,A\n")
    steps = {"a": {SAMPLE_ORDER[0]: "added", SAMPLE_ORDER[1]: "skipped"}}
    history = {"classes": CLASSES, "sample": 4, "seed": 0, "steps": steps}
    history_path.write_text(json.dumps(history))
    progress = put_answer(create_client(scores_path), 2, "positive", "a").json()
    assert progress["answers"] == {"0": "neutral", "1": None, "2": "positive"}
    assert progress["next"] == [3]
