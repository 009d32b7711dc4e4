"""Plots that a page embeds, and that are also written as standalone SVG and PDF files.

A plot's `draw` method returns a `Drawing`, which `svg.py` and `pdf.py` serialize. Pages and files
therefore have the same geometry. A command adds its plots to a `FigureCollection`:

    figures = FigureCollection("regression")
    corrected = IntervalSeries("corrected", [Interval(0.6, 0.4, 0.8)])
    uncorrected = IntervalSeries("uncorrected", [Interval(0.18)], SECONDARY_STYLE)
    plot = IntervalPlot("Coefficients", "Estimate", ["negative"], [corrected, uncorrected], 0)
    figure = figures.add("coefficients", plot)  # in a template: {{ plots.figure(figure) }}
    files = figures.render_files()  # figures/regression-coefficients.svg and .pdf
"""

from cois_lightning.report.figures.axis import Axis
from cois_lightning.report.figures.collection import Figure, FigureCollection
from cois_lightning.report.figures.confusion_plot import ConfusionPlot
from cois_lightning.report.figures.interval_plot import Interval, IntervalPlot, IntervalSeries
from cois_lightning.report.figures.styles import (
    PRIMARY_STYLE,
    SECONDARY_STYLE,
    SeriesStyle,
    get_class_styles,
    get_series_style,
)
from cois_lightning.report.figures.xy_plot import XYPlot, XYSeries

__all__ = [
    "PRIMARY_STYLE",
    "SECONDARY_STYLE",
    "Axis",
    "ConfusionPlot",
    "Figure",
    "FigureCollection",
    "Interval",
    "IntervalPlot",
    "IntervalSeries",
    "SeriesStyle",
    "XYPlot",
    "XYSeries",
    "get_class_styles",
    "get_series_style",
]
