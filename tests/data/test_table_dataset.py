"""Loading a dataset from a table of labels."""

import json
import random

import numpy as np
import openpyxl
import polars as pl
import pytest

from cois_lightning.data.datasets.table_dataset import load_table_dataset
from cois_lightning.errors import UserError
from cois_lightning.inference.label_alignment import LabelAlignment
from cois_lightning.targets import OutputSpace
from tests.helpers.dataset_files import get_labels_by_image, split_images, touch_files, write_file
from tests.helpers.seeds import make_seed_params

TWELVE_IMAGES = [f"p{index}.jpg" for index in range(12)]
POLARITIES = ["positive", "negative"] * 6
SPLIT_TABLE = "image,label,split,user\na,0,train,x\nb,1,Train,y\nc,0,val,z\nd,1,test,X"


@pytest.fixture
def load_table(tmp_path):
    """A function that writes a table's text beside empty image files, and loads the dataset."""

    def write_and_load_table(text, image_names=("a.jpg", "b.jpg", "c.jpg", "d.jpg"), **options):
        write_file(tmp_path / "labels.csv", text)
        touch_files(tmp_path, *image_names)
        return load_table_dataset(labels=str(tmp_path / "labels.csv"), **options)

    return write_and_load_table


def format_label_table(labels):
    """Return a table that assigns the "|"-separated `labels` to a.jpg, b.jpg and so on."""
    rows = zip("abcd", labels.split("|"), strict=False)
    return "image;label\n" + "".join(f"{stem}.jpg;{label}\n" for stem, label in rows)


def format_columns(header, *columns, delimiter=","):
    """Return an unquoted table of `TWELVE_IMAGES` and `columns`, as long as the shortest one."""
    rows = zip(TWELVE_IMAGES, *columns, strict=False)
    return "\n".join([header, *(delimiter.join(map(str, row)) for row in rows)])


@pytest.mark.parametrize(
    ("labels", "options", "expected_classes", "is_ordered", "expected_indices"),
    [
        ("1|0|1.0", {}, "negative|positive", True, [1, 0, 1]),
        ("-1|1", {}, "negative|positive", True, [0, 1]),
        ("POS| neg|Positive.", {}, "negative|positive", True, [1, 0, 1]),
        ("neutral|Very_negative|pos", {}, "very negative|neutral|positive", True, [1, 0, 2]),
        ("fear|Awe|awe", {}, "awe|fear", False, [1, 0, 0]),
        ("fear|awe|sad", {"polarity": True}, "negative|positive", True, [0, 1, 0]),
        ("pleasant|pleasant|pleasant|unpleasant", {}, "pleasant|unpleasant", False, [0, 0, 0, 1]),
        ("10|7|8", {}, "7|8|9|10", True, [3, 0, 1]),
        ("2|0|1", {"kind": "classes"}, "0|1|2", False, [2, 0, 1]),
        ("High|low", {"classes": ["low", "mid", "high"]}, "low|mid|high", True, [2, 0]),
        ("weakly positive|-2", {"classes": [-2, -1, 0, 1, 2]}, "-2|-1|0|1|2", True, [3, 0]),
    ],
)
def test_classes_and_order_are_inferred_from_labels(
    load_table, labels, options, expected_classes, is_ordered, expected_indices
):
    targets = load_table(format_label_table(labels), **options).targets
    assert "|".join(targets.classes) == expected_classes
    assert targets.ordered == is_ordered
    assert targets.labels.tolist() == expected_indices
    assert targets.measurement_level != "interval"


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ("+|-|o", {}, "positive|negative|neutral"),
        ("pos|#VALUE!|neg|#DIV/0!", {}, "positive|negative"),
        (
            "Extremely bad|Neither good nor bad|Somewhat good",
            {},
            "extremely bad|neither good nor bad|somewhat good",
        ),
        ("1|2|3|99", {"missing": 99}, "1|2|3"),
        ("85%|10 %|50%", {}, "85|10|50"),
        ("987|1,234|12,500.5", {"decimal": "point"}, "987|1234|12500.5"),
        ("987|1,234|0,5", {}, "987|1.234|0.5"),
        ("joy|joy,love|fear", {"kind": "classes"}, "joy|joy,love|fear"),
    ],
)
def test_survey_and_spreadsheet_notations_are_parsed(load_table, labels, options, expected):
    dataset = load_table(format_label_table(labels), **options)
    assert "|".join(get_labels_by_image(dataset).values()) == expected
    assert dataset.targets.ordered == ("kind" not in options)


def test_rating_is_mean_of_annotations_and_binned_for_stratification(load_table):
    targets = load_table("image;r1;r2\na;1,5;2,5\nb;6.25;\nc;3;4\nd;1;1").targets
    assert targets.ratings.tolist() == [2, 6.25, 3.5, 1]
    assert targets.labels.tolist() == [0, 1, 1, 0]
    assert targets.votes is None
    np.testing.assert_equal(targets.annotations[:2].numpy(), [[1.5, 2.5], [6.25, np.nan]])


def test_kind_rating_reads_integers_as_ratings(load_table):
    targets = load_table(format_label_table("1|2|5"), kind="rating").targets
    assert targets.ratings.tolist() == [1, 2, 5]


@pytest.mark.parametrize(
    "text",
    [
        "image,rater_a,rater_b,rater_c\na,pos,neg,pos\nb,,neg,\nc,neg,pos,\nd,,,",
        "image,worker,label\na,x,1\nb,y,0\nA.jpg,y,0\nc,x,0\nc,y,1\na,z,1\nd,x,",
        "image,label\na,1\nb,0\na,0\nc,0\nc,1\na,1\nd,",
    ],
    ids=["wide", "long", "long_without_rater"],
)
def test_images_with_rater_disagreement_retain_their_votes(load_table, text):
    dataset = load_table(text)
    assert dataset.targets.votes[:, 1].tolist() == pytest.approx([2 / 3, 0, 1 / 2])
    assert dataset.targets.labels[:2].tolist() == [1, 0]
    assert dataset.excluded == {"d.jpg": "has no label"}


def test_tie_breaking_is_unbiased(load_table):
    names = [f"{index}.jpg" for index in range(200)]
    dataset = load_table("image,r1,r2\n" + "".join(f"{name},0,1\n" for name in names), names)
    assert 70 < dataset.targets.labels.sum() < 130


def test_vote_columns_become_soft_labels(load_table):
    text = "image,awe,fear,sadness\na,7,2,1\nb,0,1,3\nc,0,0,0"
    dataset = load_table(text, vote_columns="awe,fear,sadness")
    assert get_labels_by_image(dataset) == {"a.jpg": "awe", "b.jpg": "sadness"}
    assert dataset.excluded == {"c.jpg": "has no votes"}
    np.testing.assert_allclose(dataset.targets.votes, [[0.7, 0.2, 0.1], [0, 0.25, 0.75]])
    polarity_dataset = load_table(text, vote_columns="awe,fear,sadness", polarity=True)
    np.testing.assert_allclose(polarity_dataset.targets.votes, [[0.3, 0.7], [1, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffFile Name;Sentiment\r\nx\\Café.JPG;POSITIVE\r\n;\r\nday.2;Negative\r\n",
        "Name,my study\n\nimage,label\nC:\\me\\x\\cafe\u0301.jpg,1\n./day.2.png,0",
        "id\tphoto\tlabel\r1\tcafé\t pos \r2\tday.2.png\tneg",
    ],
    ids=["semicolons", "title_row", "tabs"],
)
def test_dataset_is_independent_of_table_dialect(load_table, text):
    dataset = load_table(text, ["x/café.jpg", "day.2.png", "day.png"])
    assert get_labels_by_image(dataset) == {"day.2.png": "negative", "x/café.jpg": "positive"}


def test_missing_image_does_not_resolve_to_similar_name(load_table):
    text = "image,label\ncats/1.jpg,0\ndogs/1.jpg,1\nday.2,0"
    dataset = load_table(text, ["dogs/1.jpg", "day.jpg"])
    assert get_labels_by_image(dataset) == {"dogs/1.jpg": "positive"}
    assert dataset.targets.votes is None
    assert dataset.excluded == {"cats/1.jpg": "is missing", "day.2": "is missing"}


@pytest.mark.parametrize(
    ("text", "options", "error_pattern"),
    [
        (
            format_label_table("positive|positive|postive|positive"),
            {},
            "line 4: is 'postive' a typo",
        ),
        (format_label_table("1|2|three"), {}, "line 4: 'three' is among numbers"),
        (format_label_table("1|5"), {"classes": [-2, -1, 0, 1, 2]}, "line 3: Unknown label '5'"),
        (format_label_table("awe|calm"), {"polarity": True}, "line 3: data.polarity doesn't know"),
        ("image,emotion,score\na,awe,1", {}, "emotion, score. Choose with data.label_column"),
        ("file,photo,label\na,b,1", {}, "data.image_column"),
        ("image,label\nz,1", {}, "Check data.root"),
        ("image,label\na,1", {"group_column": "user"}, "Unknown column 'user'"),
        ("image,label,user\na,1,x\na,1,y", {"group_column": "user"}, "line 3: the user of a"),
        ("image,label,split\na,1,train\nb,0,", {}, "line 3: the split is ''"),
    ],
)
def test_invalid_table_is_rejected(load_table, text, options, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        load_table(text, **options)


@pytest.mark.parametrize(
    ("text", "options", "error_pattern"),
    [
        (
            format_columns("image,text,label", ['"a, b"', '"Best', "hi"], POLARITIES),
            {},
            "line 3: a quotation",
        ),
        (format_columns("image,score,feel", range(12), POLARITIES), {}, "data.label_column"),
        (format_columns("image,label,my_label", POLARITIES, POLARITIES), {}, "data.label_column"),
        (
            format_columns(
                "image,prediction,score,p_a,error", POLARITIES, range(12), range(12), " " * 12
            ),
            {},
            "Which col",
        ),
        (format_columns("image,label_0,label_1", [0, 1] * 6, [1, 0] * 6), {}, "data.vote_columns"),
        (
            format_columns("image,valence,arousal", range(12), range(12)),
            {"label_column": "valence,arousal"},
            "differ in name",
        ),
        (
            format_columns("image,v,a", range(12), range(12, 0, -1)),
            {"label_column": "v,a"},
            "less than chance",
        ),
        (
            format_columns("image,label", [1, 2, 3, 4, 99]),
            {},
            "line 6: is 99 a code.*data.missing=99",
        ),
        (format_columns("image,label", [1.5, 2.25, -999]), {}, "is -999 a code"),
        (
            format_columns("image,label", [987, '"1,234"']),
            {},
            "line 3: does the comma.*data.decimal",
        ),
        (format_columns("image,label", ['"joy,love"', "fear", '"love,joy"']), {}, "several labels"),
        ("image,label\ncats/p1.jpg,0\ndogs/p1.jpg,1", {}, "line 2: cats/p1.jpg and dogs/p1.jpg"),
        ("id,label\n1.23457E+17,1", {}, "line 2: a spreadsheet has rounded"),
        (
            format_columns("image,label,user", POLARITIES, ["u", "", "v", ""]),
            {"group_column": "user"},
            "line 3: the user is blank",
        ),
    ],
)
def test_ambiguous_table_is_rejected(load_table, text, options, error_pattern):
    with pytest.raises(UserError, match=error_pattern):
        load_table(text, TWELVE_IMAGES, **options)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "texts", [['"Best', "hi", 'said "no"'], ['"Best', "hi", 'day"'], ["a", '"B', "c"]]
)
def test_unbalanced_quote_does_not_merge_rows(load_table, delimiter, texts):
    header = delimiter.join(["image", "text", "label"])
    text = format_columns(header, texts, POLARITIES, delimiter=delimiter)
    expected = dict(zip(TWELVE_IMAGES[:3], POLARITIES[:3], strict=True))
    assert get_labels_by_image(load_table(text, TWELVE_IMAGES)) == expected


@pytest.mark.parametrize(
    ("header", "other_columns"),
    [
        (
            "image,prediction,score,p_positive,error,mine",
            ["ab" * 6, range(12), range(12), " " * 12],
        ),
        ("image,text,sentiment", [['"one, two\nthree, four, five"'] * 12]),
    ],
    ids=["model_outputs", "multiline_text"],
)
def test_label_column_is_detected_among_other_columns(load_table, header, other_columns):
    dataset = load_table(format_columns(header, *other_columns, POLARITIES), TWELVE_IMAGES)
    assert get_labels_by_image(dataset) == dict(zip(TWELVE_IMAGES, POLARITIES, strict=True))


def test_mechanical_turk_export_resolves_references_and_skips_rejected_assignments(load_table):
    lines = [
        "WorkerId,AssignmentStatus,Input.url,Answer.label",
        "w,Approved,7.0,1",
        "x,Rejected,7,0",
        "y,Rejected,7,0",
        "w,Approved,https://a.org/b/c%20d.jpg?x=1,0",
    ]
    dataset = load_table("\n".join(lines), ["0007.jpg", "c d.jpg"])
    assert get_labels_by_image(dataset) == {"0007.jpg": "positive", "c d.jpg": "negative"}


def make_label_studio_annotation(rater_id, choice, was_cancelled=False):
    """Return one rater's annotation of a task in Label Studio's JSON export."""
    result = {"type": "choices", "from_name": "feel", "value": {"choices": [choice]}}
    return {"completed_by": rater_id, "was_cancelled": was_cancelled, "result": [result]}


def test_label_studio_export_gives_votes_of_completed_annotations(tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    annotations_by_stem = {
        "a": [
            make_label_studio_annotation(1, "Positive"),
            make_label_studio_annotation(2, "Negative"),
        ],
        "b": [
            make_label_studio_annotation(1, "Negative"),
            make_label_studio_annotation(2, "Positive", was_cancelled=True),
        ],
        "c": [],
    }
    tasks = [
        {
            "id": 1,
            "annotations": annotations,
            "data": {"image": f"/data/upload/1/0a1b2c3d-{stem}.jpg", "n": 1},
        }
        for stem, annotations in annotations_by_stem.items()
    ]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    dataset = load_table_dataset(labels=str(tmp_path / "export.json"))
    assert dataset.targets.votes.tolist() == [[0.5, 0.5], [1, 0]]
    assert dataset.excluded == {"c.jpg": "has no label"}


def test_merged_cell_applies_to_all_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("image", "label", "user"), ("a", 1, "u"), ("b", 0), ("c", 1, "v"), ("d", 0)]:
        workbook.active.append(row)
    workbook.active.merge_cells("C2:C3")
    workbook.active.merge_cells("C4:C5")
    workbook.save(tmp_path / "labels.xlsx")
    root = touch_files(tmp_path, "a.jpg", "b.jpg", "c.jpg", "d.jpg")
    dataset = load_table_dataset(root, "labels.xlsx", group_column="user")
    assert list(dataset.groups.values()) == ["u", "u", "v", "v"]


def generate_labels(rng, encoding):
    """Return random labels by image names that `encoding` can represent. Every class occurs."""
    stems = ["cat", "my café", "day.2", "IMG_0"]
    if "utf" in encoding:
        stems += ["写真", "😀 фото"]
    names = [f"{rng.choice(stems)}{index}.jpg" for index in range(rng.randint(4, 30))]
    label_values = rng.choice(
        [["negative", "positive"], ["awe", "fear", "joy"], ["1", "2", "3"], ["0.5", "2.25", "-7.5"]]
    )
    labels = label_values + [rng.choice(label_values) for _ in names[len(label_values) :]]
    return dict(zip(names, labels, strict=True))


def generate_rows(rng, labels_by_image, use_decimal_comma):
    """Return the labels as rows with a blank row, and a random case, header and title."""
    convert_case = rng.choice([str, str.upper, str.title])
    rows = []
    for name, label in labels_by_image.items():
        path_prefix = rng.choice(["", "C:\\me\\"])
        cell = label.replace(".", ",") if use_decimal_comma else label
        rows.append([path_prefix + name, convert_case(cell)])
    header = rng.choice([None, ["Image", "Label"], ["file", "sentiment"], ["Bild", "Urteil"]])
    if header:
        rows.insert(0, header)
    rows.insert(rng.randrange(1, len(rows)), [])
    title_rows = rng.choice([[], [["Labels"], []]])
    return title_rows + rows


@pytest.mark.parametrize("seed", make_seed_params(120))
def test_random_labels_round_trip_in_random_format(tmp_path, seed):
    rng = random.Random(seed)
    delimiter = rng.choice([",", ";", "\t", "|", " ", None])  # None selects a workbook
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    expected = generate_labels(rng, encoding)
    rows = generate_rows(rng, expected, use_decimal_comma=delimiter == ";")
    if delimiter is None:
        path = tmp_path / "labels.xlsx"
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append([float(cell) if cell[-1:].isdigit() else cell for cell in row])
        workbook.save(path)
    else:
        path = tmp_path / "labels.txt"
        if delimiter != " " and rng.random() < 0.3:
            rows = [[f'"{cell}"' for cell in row] for row in rows]
        newline = rng.choice(["\n", "\r\n", "\r"])
        path.write_bytes(newline.join(map(delimiter.join, rows)).encode(encoding))
    root = touch_files(tmp_path, *expected)
    dataset = load_table_dataset(root, str(path), encoding=None if "utf" in encoding else encoding)
    assert get_labels_by_image(dataset) == expected


def test_split_column_defines_split(load_table):
    expected = {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"], "test": ["d.jpg"]}
    assert split_images(load_table(SPLIT_TABLE)) == expected


def test_split_column_is_rejected_if_group_spans_splits(load_table):
    with pytest.raises(UserError, match="group 'x' in both train and test"):
        split_images(load_table(SPLIT_TABLE, group_column="User"))


@pytest.mark.parametrize("column_name", ["fold", "meta.split", "note"])
def test_split_is_detected_from_cells_or_directories(load_table, column_name):
    split_names = ["train", "train", "val", "test"]
    is_split_in_paths = column_name == "note"
    directories = split_names if is_split_in_paths else ["all"] * 4
    cells = ["x"] * 4 if is_split_in_paths else split_names
    names = [f"{directory}/{index}.jpg" for index, directory in enumerate(directories)]
    rows = "".join(f"{names[index]},{index % 2},{cells[index]}\n" for index in range(4))
    dataset = load_table(f"image,label,{column_name}\n{rows}", names)
    assert dataset.published_folds() == [(names[:3], names[3:])]


def test_paths_outside_root_are_rejected_unless_files_are_identical(tmp_path):
    for name in ("march/0.jpg", "march/1.jpg", "april/0.jpg", "april/1.jpg"):
        write_file(tmp_path / name, name)
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("image,label\nmarch/0.jpg,0\nmarch/1.jpg,1\n")
    root = tmp_path / "april"
    with pytest.raises(UserError, match=r"line 2: march/0\.jpg exists outside"):
        load_table_dataset(str(root), str(labels_path))
    for name in ("0.jpg", "1.jpg"):
        write_file(root / name, f"march/{name}")
    assert load_table_dataset(str(root), str(labels_path)).images == ["0.jpg", "1.jpg"]


def test_images_of_one_post_get_same_label_and_group(tmp_path):
    touch_files(tmp_path, *(f"{stem}.jpg" for stem in "abcde"))
    columns = {
        "images": [["a.jpg", "b.jpg"], ["c.jpg", "gone.jpg"], ["b.jpg", "d.jpg"], ["e.jpg"]],
        "label": [1, 0, 1, 0],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "labels.parquet")
    dataset = load_table_dataset(labels=str(tmp_path / "labels.parquet"))
    assert dataset.targets.labels.tolist() == [1, 1, 0, 1, 0]
    assert dataset.groups == dict.fromkeys(["a.jpg", "b.jpg", "d.jpg"], "the post of a.jpg")
    assert list(dataset.excluded.values()) == ["has an image that is missing"]


def test_encoding_is_required_only_for_columns_that_are_read(tmp_path):
    touch_files(tmp_path, "a.jpg", "b.jpg")
    path = tmp_path / "labels.csv"
    path.write_bytes("image,label,note\na.jpg,x,é\nb.jpg,y,\n".encode("cp1252"))
    assert load_table_dataset(labels=str(path)).targets.classes == ("x", "y")
    path.write_bytes("image,label\na.jpg,x\nb.jpg,año\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 3.*data\.encoding="):
        load_table_dataset(labels=str(path))
    assert load_table_dataset(labels=str(path), encoding="cp1252").targets.classes == ("año", "x")


def test_group_names_ignore_only_case_and_surrounding_whitespace(load_table):
    text = "image,label,user\na.jpg,0,John Smith\nb.jpg,1,john_smith\nc.jpg,1, JOHN SMITH\n"
    groups = load_table(text, ["a.jpg", "b.jpg", "c.jpg"], group_column="user").groups
    assert groups["a.jpg"] == groups["c.jpg"]
    assert groups["b.jpg"] != groups["c.jpg"]


def test_binary_classes_named_after_header_align_with_polarity_model(load_table):
    targets = load_table("image,protest\na.jpg,1\nb.jpg,0\n", ["a.jpg", "b.jpg"]).targets
    assert [targets.format_label(index) for index in (0, 1)] == ["protest", "not protest"]
    output_space = OutputSpace(("negative", "positive"), ordered=True)
    aligned_targets = LabelAlignment(output_space, targets).targets
    assert [aligned_targets.format_label(index) for index in (0, 1)] == ["positive", "negative"]
