"""The CSV, Markdown and LaTeX files of a report's tables, and the format of their numbers."""

import pytest

from cois_lightning.cli import main
from cois_lightning.report.detail_tables import _format_p_value
from cois_lightning.report.table_model import Cell
from tests.helpers.reports import compute_accuracy, make_predictions, write_sweep_report

# The test accuracies of the two learning rates in `write_sweep_report`.
UNSELECTED_ACCURACY = compute_accuracy(make_predictions(2))
SELECTED_ACCURACY = compute_accuracy(make_predictions(1))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, small_run):
    """The report of a sweep, which tests must not modify."""
    return write_sweep_report(tmp_path_factory.mktemp("sweep"), small_run)


@pytest.mark.parametrize("suffix", ["csv", "md", "tex"])
def test_every_table_of_page_is_exported(sweep, suffix):
    table_count = sum(tag == "table" for tag, _ in sweep.page.tags)
    assert len(list(sweep.output.directory.rglob(f"*.{suffix}"))) == table_count


def test_ablation_table_includes_unselected_settings(sweep):
    rows = sweep.output.read_table("tables/demo-ablation.csv")
    assert [(row["settings"], row["test accuracy (%)"]) for row in rows] == [
        ("recipe.lr=1", f"{100 * UNSELECTED_ACCURACY:.1f}"),
        ("recipe.lr=2 picked", f"{100 * SELECTED_ACCURACY:.1f}"),
    ]


def test_paired_table_has_columns_for_difference_and_bounds(sweep):
    row = sweep.output.read_table("tables/demo-paired.csv")[0]
    difference = float(row["accuracy (%)"])
    assert float(row["accuracy (%) low"]) < difference < float(row["accuracy (%) high"])
    assert difference == pytest.approx(100 * (UNSELECTED_ACCURACY - SELECTED_ACCURACY), abs=0.05)


@pytest.mark.parametrize("file_name", ["table.csv", "table.md", "table.tex", "report.html"])
def test_edited_output_without_manifest_is_not_overwritten(
    sweep, small_run, tmp_path, capsys, file_name
):
    edited_content = (sweep.output.directory / file_name).read_bytes() + b"an added line\n"
    (tmp_path / file_name).write_bytes(edited_content)
    assert main(["report", str(small_run.directory), "--out", str(tmp_path)]) == 2
    assert f"{file_name} was not written by COIS" in capsys.readouterr().err
    assert (tmp_path / file_name).read_bytes() == edited_content


def test_rounding_keeps_sign_of_interval_bound():
    assert str(Cell.from_metric(0.01, "accuracy", [-0.0002, 0.02], "+")) == "+1.0 [-0.02, +2.0]"
    assert str(Cell.from_metric(0.01, "accuracy", [0.00004, 0.02], "+")) == "+1.0 [+0.004, +2.0]"


def test_rounding_keeps_p_value_below_significance_level():
    assert _format_p_value(0.0497).text == "0.0497"
