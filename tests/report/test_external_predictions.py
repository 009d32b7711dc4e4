"""A report compares its runs with a table of predictions from another codebase."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

from tests.helpers.reports import report_external_table
from tests.helpers.training import RunFiles


@pytest.mark.parametrize("has_probabilities", [False, True])
def test_external_table_gets_row_and_paired_test(small_run, tmp_path, has_probabilities):
    test_rows = small_run.read_table("predictions.csv")
    labels = [row["label"] == "positive" for row in test_rows]
    probabilities = np.linspace(0.1, 0.8, 8)
    column_count = 3 if has_probabilities else 2
    header = ["Image", "Prediction", "p_positive"][:column_count]
    rows = [
        (f"/elsewhere/{row['image']}", int(probability > 0.5), probability)[:column_count]
        for row, probability in zip(test_rows, probabilities, strict=True)
    ]
    table = [header, *reversed(rows), ("other.jpg", 1)]
    assert report_external_table(tmp_path, table, small_run) == 0

    report = RunFiles(tmp_path / "report")
    _, row = report.read_table("table.csv")
    assert row["method"] == "external"
    assert row["data"] == "demo"
    accuracy = float(row["accuracy"])
    assert accuracy == accuracy_score(labels, probabilities > 0.5)
    assert row["auc"] == (str(roc_auc_score(labels, probabilities)) if has_probabilities else "")
    difference = float(report.read_table("tables/demo-paired.csv")[0]["accuracy (%)"])
    assert difference == pytest.approx(100 * (accuracy - small_run.metrics["accuracy"]))


def test_invalid_external_table_is_rejected_with_cause(small_run, tmp_path, capsys):
    header = ("image", "prediction", "p_positive")
    rows = [(row["image"], "positive", 0.9) for row in small_run.read_table("predictions.csv")]
    first_image = rows[0][0]
    cases = {
        f"It lacks {first_image}": rows[1:],
        "lists an image twice": rows + rows[:1],
        "line 2: 'glad' is not a valid prediction": [(first_image, "glad", 0.9), *rows[1:]],
        "line 2: the prediction isn't the likeliest": [(first_image, "negative", 0.9), *rows[1:]],
    }
    for message, invalid_rows in cases.items():
        assert report_external_table(tmp_path, [header, *invalid_rows], small_run) == 2
        assert message in capsys.readouterr().err
