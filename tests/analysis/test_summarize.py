"""The inputs, estimates and output files of `cois summarize`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from cois_lightning.evaluation.agreement import compute_krippendorff_alpha
from tests.helpers.pages import UNSAFE_TEXT
from tests.helpers.summaries import CLASSES, LABELS_ARGS, POST_COUNT, parse_column, write_csv
from tests.helpers.training import RunFiles

CLASS_VALUES = np.array([-1, 0, 1])


def select_group(rows, group):
    """Return the rows of summary.csv that describe `group`."""
    return [row for row in rows if row["group"] == group]


def drop_column(rows, column_name):
    """Return copies of `rows` without one column."""
    return [{key: value for key, value in row.items() if key != column_name} for row in rows]


def test_overall_estimates_match_ppi_python(posts):
    from ppi_py import ppi_mean_pointestimate

    sample = posts.permutation[:200]
    rows = posts.summarize(*posts.write_labels(sample), "--by", "Account")
    assert ",".join(rows[0]) == "group,class,pictures,labelled,share,low,high,model_share"
    ppi_inputs = (
        np.eye(3)[posts.labels[sample]].T,
        posts.probabilities[sample].T,
        np.delete(posts.probabilities, sample, axis=0).T,
    )
    expected = np.ravel(list(map(ppi_mean_pointestimate, *ppi_inputs, strict=True)))
    assert parse_column(rows[:3], "share") == pytest.approx(expected / expected.sum(), abs=1e-5)

    overall = posts.output.read_table("means.csv")[0]
    (expected_mean,) = ppi_mean_pointestimate(*(CLASS_VALUES @ array for array in ppi_inputs))
    assert float(overall["mean"]) == pytest.approx(expected_mean, abs=1e-5)
    assert float(overall["model_score"]) == pytest.approx(posts.columns["score"].mean(), abs=1e-6)


def test_groups_have_counts_and_need_enough_labels_for_intervals(posts):
    sample = posts.permutation[:200]
    rows = posts.summarize(*posts.write_labels(sample), "--by", "Account")
    for group in ("all", "ann", "bo", "cy"):
        group_rows = select_group(rows, group)
        is_member = (posts.columns["account"] == group) | (group == "all")
        assert [row["class"] for row in group_rows] == list(CLASSES)
        assert group_rows[0]["pictures"] == str(is_member.sum())
        assert group_rows[0]["labelled"] == str(is_member[sample].sum())
        predicted = np.eye(3)[posts.probabilities[is_member].argmax(axis=1)].mean(axis=0)
        assert parse_column(group_rows, "model_share") == pytest.approx(predicted, abs=1e-6)
        if group == "cy":
            assert {row[name] for row in group_rows for name in ("share", "low", "high")} == {""}
        else:
            true_prevalences = np.eye(3)[posts.labels[is_member]].mean(axis=0)
            assert (parse_column(group_rows, "low") < true_prevalences).all()
            assert (true_prevalences < parse_column(group_rows, "high")).all()
    assert "Too few labels for cy" in posts.page.html


def test_differences_equal_differences_of_group_estimates(posts):
    rows = posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "Account")
    differences = posts.output.read_table("differences.csv")
    assert {(row["group"], row["minus"]) for row in differences} == {("bo", "ann")}
    ann_prevalences = parse_column(select_group(rows, "ann"), "share")
    bo_prevalences = parse_column(select_group(rows, "bo"), "share")
    ann_mean, bo_mean = parse_column(posts.output.read_table("means.csv")[1:-1], "mean")
    expected = [*(bo_prevalences - ann_prevalences), bo_mean - ann_mean]
    assert parse_column(differences, "difference") == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_summary_without_labels_is_uncorrected_and_does_not_import_torch(posts):
    script = "import sys; from cois_lightning.cli import main; main(sys.argv[1:]); "
    script += "print('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "summarize", "scored.csv", "--by", "month"]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "the model's alone" in stdout
    assert stdout.endswith("False\n")
    output = RunFiles("summary")
    rows = output.read_table("summary.csv")
    assert [row["group"] for row in rows[::3]] == ["all", "2024-01", "2024-02", "2024-03"]
    assert {(row["labelled"], row["share"], row["low"]) for row in rows} == {("0", "", "")}
    assert "are the model's alone" in output.read_text("summary.html")


def test_trend_chart_has_one_line_per_class_and_one_point_per_period(posts):
    posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "posted:month")
    lines = [attributes["points"] for tag, attributes in posts.page.tags if tag == "polyline"]
    assert [len(points.split()) for points in lines] == [3, 3, 3]
    assert ">2024-02</text>" in posts.page.html


def test_summary_is_independent_of_encoding_locale_and_spelling(posts):
    sample = posts.permutation[:150]
    label_args = posts.write_labels(sample)
    expected = posts.summarize(*label_args, "--by", "posted:month", "--by", "account")
    assert expected[3]["group"] == "2024-01, ann"

    posts.columns["posted"] = [f"{day.item():%d.%m.%Y} 9:05" for day in posts.columns["posted"]]
    posts.columns["account"][200::2] = np.char.upper(posts.columns["account"][200::2])
    for name in ("score", *(f"p_{class_name}" for class_name in CLASSES)):
        posts.columns[name] = [str(value).replace(".", ",") for value in posts.columns[name]]
    unscored_row = ("p", "bo", "", "photos/broken.jpg", *[""] * 5, "can't be read")
    shards = (posts.get_rows()[:500], [unscored_row, *posts.get_rows()[500:]])
    for shard_index, rows in enumerate(shards):
        posts.write_table(rows, f"part{shard_index}.csv", encoding="utf-8-sig", delimiter=";")

    spellings = [("NEG", "Negative "), ("Neu", "neutral"), ("Pos", "POSITIVE")]
    label_rows = [
        (f"C:\\Study\\Photos\\{index}.JPG", spellings[posts.labels[index]][index % 2])
        for index in reversed(sample)
    ]
    unusable_rows = [("broken.jpg", "pos"), (f"{posts.permutation[-1]}.jpg", ""), ("", "")]
    header = ("File name", "Sentiment")
    write_csv("exported.txt", [header, *label_rows, *unusable_rows], "utf-16", "\t")

    args = ("--labels", "exported.txt", "--by", "Posted:Month", "--by", "account")
    assert posts.summarize(*args, score_paths=["part*.csv"]) == expected
    assert "1 row has no scores" in posts.page.html
    assert "broken.jpg" in posts.page.html


def test_labels_can_be_joined_on_id_column(posts):
    sample = posts.permutation[:100]
    expected = posts.summarize(*posts.write_labels(sample))
    rows = [(posts.columns["post_id"][index], CLASSES[posts.labels[index]]) for index in sample]
    write_csv("ids.csv", [("post_id", "label"), *rows])
    assert posts.summarize("--labels", "ids.csv") == expected


def test_labels_can_be_column_of_scored_table(posts):
    sample = posts.permutation[:100]
    expected = posts.summarize(*posts.write_labels(sample))
    is_sampled = np.isin(np.arange(POST_COUNT), sample)
    posts.set_column("in_sample", is_sampled)
    posts.set_column("label", np.where(is_sampled, CLASSES[posts.labels], ""))
    assert posts.summarize("--labels", "scored.csv") == expected


def test_prefixed_output_columns_take_precedence_over_user_columns(posts):
    expected = posts.summarize()
    prefixed_columns = {
        f"cois_{name}" if name in ("prediction", "score") else name: values
        for name, values in posts.columns.items()
    }
    user_columns = {"prediction": ["rain"] * POST_COUNT, "score": range(POST_COUNT)}
    posts.columns = user_columns | prefixed_columns
    posts.write_table()
    assert posts.summarize() == expected
    assert abs(float(posts.output.read_table("means.csv")[0]["model_score"])) < 1


@pytest.mark.parametrize("class_names", [("bad", "meh", "good"), ("-1", "0", "1")])
def test_estimates_and_diagnostics_use_class_names_of_labels(posts, class_names):
    sample = posts.permutation[:150]
    expected_rows = posts.summarize(*posts.write_labels(sample))
    rows = posts.summarize(*posts.write_labels(sample, class_names))
    assert [row["class"] for row in rows] == list(class_names)
    assert drop_column(rows, "class") == drop_column(expected_rows, "class")

    labels = posts.labels[sample]
    predicted = posts.probabilities[sample].argmax(axis=1)
    header, *confusion_rows = posts.page.tables[None]
    assert header[1:] == list(class_names)
    assert [row[0] for row in confusion_rows] == list(class_names)
    counts = [list(map(int, row[1:])) for row in confusion_rows]
    assert counts == confusion_matrix(labels, predicted).tolist()

    diagnostic_rows = posts.page.tables["checks"][1:]
    actual = np.array([[float(cell.split()[0]) for cell in row[2:]] for row in diagnostic_rows])
    precision, recall, *_ = precision_recall_fscore_support(labels, predicted, average=None)
    assert actual == pytest.approx(100 * np.c_[precision, recall], abs=0.051)


@pytest.mark.parametrize(
    ("class_names", "expected_classes", "maps_to_model_classes"),
    [
        (("Neg", "Pos", "Pos"), ["negative", "positive"], True),
        (("protest", "other", "other"), ["other", "protest"], False),
        (("1", "2", "3"), ["1", "2", "3"], False),
    ],
)
def test_label_classes_can_differ_from_model_classes(
    posts, class_names, expected_classes, maps_to_model_classes
):
    rows = posts.summarize(*posts.write_labels(posts.permutation[:300], class_names))
    assert [row["class"] for row in rows] == expected_classes
    assert all(bool(row["model_share"]) == maps_to_model_classes for row in rows)
    assert parse_column(rows, "share").sum() == pytest.approx(1, abs=1e-5)

    labels = np.char.lower(np.array(class_names)[posts.labels])
    is_class = [[name.startswith(label) for label in labels] for name in expected_classes]
    true_prevalences = np.mean(is_class, axis=1)
    low = parse_column(rows, "low")
    high = parse_column(rows, "high")
    assert (low < true_prevalences).all()
    assert (true_prevalences < high).all()
    label_only_widths = 2 * 1.96 * np.sqrt(true_prevalences * (1 - true_prevalences) / 300)
    assert (high - low < label_only_widths).all()


def test_class_without_labels_keeps_its_row(posts):
    posts.labels = posts.labels.clip(1)
    row, *_ = posts.summarize(*posts.write_labels(posts.permutation[:60]))
    assert row["class"] == "negative"
    assert float(row["low"]) == 0
    assert 0 < float(row["high"]) < 0.2


def test_ratings_give_corrected_mean(posts):
    ratings = (50 + 20 * posts.labels + np.random.default_rng(0).normal(0, 5, POST_COUNT)).round(1)
    for class_name in CLASSES:
        del posts.columns[f"p_{class_name}"]
    posts.columns["prediction"] = 5 + posts.columns["score"]
    posts.write_table()
    rows = [(f"{index}.jpg", ratings[index]) for index in posts.permutation[:200]]
    write_csv("rated.csv", [("image", "rating"), *rows])

    assert posts.summarize("--labels", "rated.csv", "--by", "account") == []
    overall_row = posts.output.read_table("means.csv")[0]
    overall = {name: float(value) for name, value in overall_row.items() if name != "group"}
    assert overall["low"] < ratings.mean() < overall["high"]
    assert overall["high"] - overall["low"] < 2 * 1.96 * ratings.std() / 200**0.5
    assert overall["model_score"] == pytest.approx(posts.columns["prediction"].mean(), abs=1e-6)


def test_multiple_raters_give_majority_label_and_agreement(posts):
    sample = posts.permutation[:100]
    expected = posts.summarize(*posts.write_labels(sample))
    annotations = np.tile(posts.labels[sample, None], 3)
    annotations[::3, 0] = 1
    rows = [
        (f"{index}.jpg", CLASSES[annotation], rater)
        for index, image_annotations in zip(sample, annotations, strict=True)
        for rater, annotation in zip("abc", image_annotations, strict=True)
    ]
    write_csv("labels.csv", [("image", "label", "rater"), *rows])
    assert posts.summarize(*LABELS_ARGS) == expected
    alpha = compute_krippendorff_alpha(annotations, "ordinal")
    assert f"(ordinal) was {alpha:.3f}" in posts.page.html


@pytest.mark.parametrize("samples_rows", [False, True])
def test_reposted_image_is_weighted_by_row_count(posts, samples_rows):
    image_indices = np.repeat(np.arange(POST_COUNT), np.where(posts.labels == 0, 5, 1))
    distinct_rows = posts.get_rows()
    posts.write_table([distinct_rows[index] for index in image_indices])
    shuffled_rows = np.random.default_rng(0).permutation(image_indices)
    sampling_order = shuffled_rows if samples_rows else posts.permutation
    sample = list(dict.fromkeys(sampling_order))[:200]
    negative, *_ = posts.summarize(*posts.write_labels(sample))
    assert negative["pictures"] == str(len(image_indices))
    assert negative["labelled"] == "200"
    true_prevalence = np.mean(posts.labels[image_indices] == 0)
    assert float(negative["low"]) < true_prevalence < float(negative["high"])


def test_user_text_is_escaped_in_html_and_csv(posts):
    posts.columns["account"] = [UNSAFE_TEXT, "All", ""] * (POST_COUNT // 3)
    posts.write_table()
    label_args = posts.write_labels(posts.permutation[:90], ["@x", "<b>", "y"])
    rows = posts.summarize(*label_args, "--by", "account")
    assert {row["group"] for row in rows} == {"all", f"'{UNSAFE_TEXT}", "All (account)", "(blank)"}
    assert {row["class"] for row in rows} == {"'@x", "<b>", "y"}
    assert not {"img", "script"} & {tag for tag, _ in posts.page.tags}
    assert UNSAFE_TEXT in [row[0] for row in posts.page.tables["groups"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [(("cat.jpg", "positive"), "is among the scored ones"), (("1.jpg", ""), "has no labels yet")],
)
def test_label_file_without_usable_labels_is_rejected(posts, capsys, row, message):
    write_csv("labels.csv", [("image", "label"), row])
    assert message in posts.summarize_expecting_error(capsys, *LABELS_ARGS)


def test_summary_overwrites_only_its_unmodified_outputs(posts, capsys):
    posts.summarize()
    posts.summarize("--by", "account")
    Path("out/means.csv").write_text("user content")
    assert "means.csv was not written by COIS" in posts.summarize_expecting_error(capsys)
    assert Path("out/means.csv").read_text() == "user content"
