"""The findings, figures and LaTeX tables of a summary."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tests.helpers.summaries import POST_COUNT


def test_findings_and_latex_have_estimates_of_csv(posts):
    rows = posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "account")
    values = [
        [f"{100 * float(row[key]):.1f}" for key in ("share", "low", "high")] for row in rows[:4]
    ]
    assert "{}% (95% interval {} to {}) are negative".format(*values[0]) in posts.page.findings
    assert "The groups show no clear difference" in posts.page.findings
    ann_cell = "{} {{[}}{}, {}{{]}}".format(*values[3])
    assert ann_cell in posts.output.read_text("latex/summary-groups.tex")


def test_findings_name_planted_difference(posts):
    is_left = np.random.default_rng(0).random(POST_COUNT) < np.where(posts.labels == 0, 0.9, 0.3)
    posts.set_column("party", np.where(is_left, "left", "right"))
    posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "party")
    assert "The groups differ, also after allowing for 4 comparisons" in posts.page.findings
    assert "“right” minus “left”" in posts.page.findings


def test_findings_do_not_report_chance_difference_among_many(posts):
    posts.set_column("noise", np.random.default_rng(0).integers(0, 6, POST_COUNT))
    posts.summarize(*posts.write_labels(posts.permutation[:600]), "--by", "noise")
    assert "excludes 0</small>" in posts.page.html
    assert "no clear difference once the number of comparisons" in posts.page.findings


def test_trend_is_interrupted_at_months_without_rows_or_estimate(posts):
    months = np.resize([1, 2, 4, 5, 7, 8], POST_COUNT)
    months[posts.permutation[:3]] = 6
    posts.set_column("posted", [f"2024-{month:02}-15" for month in months])
    posts.summarize(*posts.write_labels(posts.permutation[:200]), "--by", "posted:month")
    svg = ElementTree.parse("out/figures/summary-trend.svg")
    curves = {group[0].text: group.findall("{*}polyline") for group in svg.findall("{*}g")}
    assert [len(curve.get("points").split()) for curve in curves["negative"]] == [2, 2, 2]
    assert curves["negative"][0].get("stroke") == "#d55e00"
    assert "labels have no estimate: 1 of 7." in posts.html


def test_trend_without_estimates_is_replaced_by_its_cause(posts):
    posts.summarize(*posts.write_labels(posts.permutation[:12]), "--by", "posted:month")
    assert '<p class="empty">Periods with fewer than 10 labels have no estimate' in posts.html
    assert not Path("out/figures/summary-trend.svg").exists()


def test_only_unmodified_stale_figures_of_summary_are_removed(posts):
    posts.summarize("--by", "posted:month")
    assert "supports no conclusion" in posts.page.findings
    Path("out/figures/summary-trend.svg").write_text("edited")
    Path("out/figures/summary-mine.svg").write_text("user content")
    posts.summarize()
    assert not Path("out/figures/summary-trend.pdf").exists()
    assert not Path("out/latex/summary-groups.tex").exists()
    assert Path("out/figures/summary-trend.svg").read_text() == "edited"
    assert Path("out/figures/summary-mine.svg").read_text() == "user content"


def test_user_figure_stops_summary_before_any_file_is_written(posts, capsys):
    Path("out/figures").mkdir(parents=True)
    Path("out/figures/summary-prevalence.pdf").write_text("user content")
    assert "was not written by COIS" in posts.summarize_expecting_error(capsys)
    assert [path.read_text() for path in Path("out").rglob("*.*")] == ["user content"]
