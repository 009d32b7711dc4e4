"""The tables of a report and of a summary fit on A4 paper."""

from tests.helpers.pages import UNSAFE_TEXT
from tests.helpers.reports import ReportBuilder, make_predictions
from tests.helpers.summaries import POST_COUNT, ScoredPosts

A4_TEXT_WIDTH_PIXELS = round((210 - 2 * 15) / 25.4 * 96)
FIND_CUT_OFF_ELEMENTS = """() => [...document.querySelectorAll(".scrollable table, .chart, img")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth + 0.5)
    .map((element) => element.className || element.id)"""


def find_cut_off_elements(page, html):
    """Lay out `html` for print, and return the elements that exceed the width of the paper."""
    page.set_viewport_size({"width": A4_TEXT_WIDTH_PIXELS, "height": 1000})
    page.emulate_media(media="print")
    page.set_content(html)
    return page.evaluate(FIND_CUT_OFF_ELEMENTS)


def test_report_of_five_datasets_fits(page, small_run, tmp_path):
    builder = ReportBuilder(tmp_path, small_run)
    predictions = make_predictions(1, image_count=30)
    builder.add_run("x" * 80, predictions, model="y" * 80, data="dataset0")
    for index in range(5):
        builder.add_run(str(index), predictions, data=f"dataset{index}")
    builder.write_report()
    assert find_cut_off_elements(page, builder.page.html) == []


def test_summary_of_eight_classes_fits(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    posts = ScoredPosts()
    posts.set_column("account", [UNSAFE_TEXT, "x" * 80] * (POST_COUNT // 2))
    posts.labels = posts.permutation % 8
    labels = posts.write_labels(
        posts.permutation[:200], [f"contentment_{name}" for name in "abcdefgh"]
    )
    posts.summarize(*labels, "--by", "account", "--random-sample")
    assert find_cut_off_elements(page, posts.page.html) == []
