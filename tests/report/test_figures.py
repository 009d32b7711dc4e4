"""The geometry of plots, and their SVG and PDF files."""

import re
import shutil
import subprocess
from math import inf, nan
from xml.etree import ElementTree

import numpy as np
import pytest

from cois_lightning.report.figures import (
    SECONDARY_STYLE,
    Axis,
    ConfusionPlot,
    FigureCollection,
    Interval,
    IntervalPlot,
    IntervalSeries,
    XYPlot,
    XYSeries,
    get_class_styles,
    get_series_style,
)
from tests.helpers.pages import UNSAFE_TEXT

LONG_NAME = "cois with Siglip (siglip2-base-patch16-224), weak boxes: fusion=attention"
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="no pdftotext is on PATH")


def make_interval_plot(labels=("negative", "party")):
    """Return a plot of two rows, of which the first has two estimates."""
    corrected = IntervalSeries("corrected", [Interval(0.6, 0.4, 0.8), Interval(-0.2, -0.4, 0.1)])
    uncorrected = IntervalSeries("uncorrected", [Interval(0.18), None], SECONDARY_STYLE)
    return IntervalPlot("Coefficients", "Estimate", labels, [corrected, uncorrected], 0)


def render_plot(plot):
    """Return the root element of a plot's SVG file, and its PDF file."""
    figures = FigureCollection("test")
    figures.add("plot", plot)
    files = figures.render_files()
    return ElementTree.fromstring(files["figures/test-plot.svg"]), files["figures/test-plot.pdf"]


def read_pdf_words(pdf):
    """Return each word of a PDF with its left, top, right and bottom, according to Poppler."""
    result = subprocess.run(["pdftotext", "-bbox", "-", "-"], input=pdf, capture_output=True)
    words = ElementTree.fromstring(result.stdout).findall(".//{*}word")
    return [
        (word.text, *(float(word.get(key)) for key in ("xMin", "yMin", "xMax", "yMax")))
        for word in words
    ]


def test_marks_are_positioned_on_axis_scale():
    svg, _ = render_plot(make_interval_plot())
    text_positions = {text.text: float(text.get("x")) for text in svg.findall("{*}text")}
    scale = (text_positions["0.5"] - text_positions["0"]) / 0.5
    positions = [float(circle.get("cx")) for circle in svg.findall("{*}g/{*}circle")]
    line = svg.find("{*}g/{*}line")
    positions += [float(line.get("x1")), float(line.get("x2"))]
    actual = (np.array(positions) - text_positions["0"]) / scale
    assert actual == pytest.approx([0.6, 0.18, -0.2, 0.4, 0.8], abs=0.005)


def test_svg_has_column_width_legend_and_axis_title():
    svg, _ = render_plot(make_interval_plot())
    assert float(svg.get("width").removesuffix("pt")) / 72 * 25.4 == pytest.approx(85, abs=0.2)
    assert {"corrected", "uncorrected", "Estimate"} <= set(svg.itertext())
    assert not svg.findall(".//*[@class]")


def test_user_text_stays_text_in_svg():
    svg, _ = render_plot(make_interval_plot([UNSAFE_TEXT, "a\x00\ud800b"]))
    text = " ".join(element.text for element in svg.findall("{*}text"))
    assert UNSAFE_TEXT in text
    assert "a??b" in text


def test_pdf_is_reproducible_and_embeds_its_only_font():
    _, pdf = render_plot(make_interval_plot())
    assert render_plot(make_interval_plot())[1] == pdf
    assert re.findall(rb"/BaseFont /(\S+)", pdf) == [b"AAAAAA+BitstreamVeraSans-Roman"]
    assert b"/FontFile2" in pdf


@needs_poppler
@pytest.mark.parametrize(
    "plot",
    [
        make_interval_plot([LONG_NAME, "W" * 90]),
        ConfusionPlot("", ["very negative", LONG_NAME], ["contentment"] * 7, [[12345] * 7] * 2),
        ConfusionPlot("", list("ab" * 15), ["amusement"] * 30, [[100] * 30] * 30),
        XYPlot(
            "",
            [XYSeries(LONG_NAME, [(0, 0), (2e6, 1e-5)], get_series_style(0))] * 3,
            Axis.from_values(LONG_NAME, [0, 2e6]),
            Axis.from_values(LONG_NAME, [0, 1e-5]),
        ),
    ],
)
def test_long_text_is_inside_pdf_page_and_does_not_overlap(plot):
    drawing = plot.draw()
    boxes = np.array([box for _, *box in read_pdf_words(render_plot(plot)[1])])
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] <= [drawing.width, drawing.height]).all()
    starts_before_end = (boxes[:, None, :2] + 1 < boxes[None, :, 2:]).all(axis=2)
    assert (starts_before_end & starts_before_end.T).sum() == len(boxes)  # each with itself


@needs_poppler
def test_pdf_has_text_of_svg_at_same_position():
    svg, pdf = render_plot(make_interval_plot())
    centers = {word: (left + right) / 2 for word, left, _, right, _ in read_pdf_words(pdf)}
    assert centers.keys() == {text.text for text in svg.findall("{*}text")}
    for text in svg.findall("{*}text[@text-anchor='middle']"):
        assert centers[text.text] == pytest.approx(float(text.get("x")), abs=0.1)


def test_text_that_pdf_cannot_show_is_reported(caplog):
    render_plot(make_interval_plot(["économie", "أخبار"]))
    assert "'أخبار'" in caplog.text
    assert "économie" not in caplog.text


def test_undefined_estimates_are_omitted_and_infinite_bounds_are_clipped():
    intervals = [Interval(nan), Interval(1, nan, nan), Interval(2, 1, inf)]
    svg, _ = render_plot(IntervalPlot("", "", list("abc"), [IntervalSeries("", intervals)]))
    assert len(svg.findall("{*}g/{*}circle")) == 2
    (line,) = svg.findall("{*}g/{*}line")
    assert float(line.get("x1")) < float(line.get("x2")) < 241


@pytest.mark.parametrize(
    "values", [[], [0], [0.5], [-3, -3], [1e-7, 3e-7], [0, 4e9], [1, 1 + 1e-9]]
)
def test_axis_contains_values_and_has_distinct_labels(values):
    axis = Axis.from_values("", values)
    assert all(axis.limits[0] <= value <= axis.limits[1] for value in values)
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8


def test_class_colors_follow_sentiment_not_order_or_spelling():
    negative, neutral, positive = get_class_styles(["negative", "neutral", "positive"])
    assert (negative.color, neutral.color, positive.color) == ("#d55e00", "#707070", "#0072b2")
    assert get_class_styles(["good", "bad"]) == [positive, negative]
    assert get_class_styles(["-1", "0", "1"]) == [negative, neutral, positive]
    styles = get_class_styles(["very negative", "negative", "unclear", "positive"])
    assert styles[1::2] == [negative, positive]
    assert len({style.color for style in styles}) == 4


def test_file_names_are_safe_and_distinct():
    figures = FigureCollection("test")
    stems = [figures.add(name, make_interval_plot()).file_stem for name in ("../É b", "e/b", "中")]
    assert stems == ["figures/test-e-b", "figures/test-e-b-2", "figures/test-"]
