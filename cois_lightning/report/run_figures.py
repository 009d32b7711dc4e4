"""The figures of a report."""

from collections.abc import Sequence

from cois_lightning.evaluation.predictions import Predictions, RatingPredictions
from cois_lightning.report.dataset_groups import DatasetGroup
from cois_lightning.report.figures import (
    Axis,
    Figure,
    FigureCollection,
    XYPlot,
    XYSeries,
    get_series_style,
)
from cois_lightning.report.findings import get_distinct_name
from cois_lightning.report.metric_specs import METRIC_TITLES, REGRESSION, get_column_title
from cois_lightning.report.plot_data import (
    LOSS_TITLES,
    MIN_IMAGES_PER_BIN,
    compute_calibration_curve,
    compute_loss_curves,
    compute_roc_curve,
    sample_scatter_points,
)
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.table_model import ReportTable
from cois_lightning.report.table_plots import build_confusion_plot, build_interval_plot
from cois_lightning.report.variants import Variant

_LOSS_ASPECT_RATIO = 0.7


class RunFigureBuilder:
    """Builds the figures of a report. A method has the same style in all of them.

    Args:
        datasets: The groups of runs.
        collection: Receives each figure.
    """

    def __init__(self, datasets: Sequence[DatasetGroup], collection: FigureCollection) -> None:
        self._collection = collection
        methods = dict.fromkeys(method for dataset in datasets for method in dataset.best_variants)
        self._styles = {method: get_series_style(index) for index, method in enumerate(methods)}

    def add_table_figure(self, dataset: DatasetGroup, table: ReportTable) -> Figure | None:
        """Add the plot of a table.

        Args:
            dataset: The dataset that the table describes.
            table: A confusion matrix, paired tests, an ablation or any other table.

        Returns:
            The heatmap or the forest plot, or None if the table has neither.
        """
        if table.name == "confusion":
            name = f"{dataset.title} confusion {table.title}"
            return self._collection.add(name, build_confusion_plot(table))
        if not table.metric:
            return None
        if table.name == "paired":
            name = f"{dataset.title} paired"
            unit = " (points)" if table.metric == "accuracy" else ""
            axis_title = f"Difference in {METRIC_TITLES[table.metric]}{unit}"
            series_names = (f"{table.title}, 95% interval", "")
            plot = build_interval_plot(table, table.title, axis_title, series_names, reference=0)
        else:
            name = f"{dataset.title} {table.title}"
            metric_title = get_column_title(table.metric)
            axis_title = metric_title[0].upper() + metric_title[1:]
            series_names = ("Test, 95% interval", "Validation")
            plot = build_interval_plot(table, table.title, axis_title, series_names)
        return self._collection.add(name, plot)

    def add_prediction_figures(self, dataset: DatasetGroup) -> list[Figure]:
        """Add the plots of a dataset's test predictions.

        Args:
            dataset: The runs on one dataset.

        Returns:
            The ROC and calibration curves or, for ratings, a scatter plot for each method.
        """
        if dataset.metric_spec is REGRESSION:
            variants = dataset.best_variants.values()
            return [self._add_scatter_figure(dataset, variant) for variant in variants]
        return self._add_curve_figures(dataset)

    def add_loss_figures(self, run: Run) -> list[Figure]:
        """Add the loss curves of a run.

        Args:
            run: A finished run.

        Returns:
            A figure for each stage that has at least two epochs.
        """
        styles = {name: get_series_style(index) for index, name in enumerate(LOSS_TITLES.values())}
        figures = []
        for stage in ("classifier", "detector"):
            curves = compute_loss_curves(run, stage)
            if not curves:
                continue
            epochs, losses = zip(
                *(point for curve in curves.values() for point in curve), strict=True
            )
            plot = XYPlot(
                f"The {stage}'s loss",
                [XYSeries(name, points, styles[name]) for name, points in curves.items()],
                Axis.from_values("Epoch", epochs, min_step=1),
                Axis.from_values("Loss, mean over folds", losses),
                aspect_ratio=_LOSS_ASPECT_RATIO,
            )
            figures.append(self._collection.add(f"{stage} loss", plot))
        return figures

    def _add_curve_figures(self, dataset: DatasetGroup) -> list[Figure]:
        """Add the ROC and the calibration plot, each with a note on the methods that it omits."""
        roc_series = []
        calibration_series = []
        names_without_probabilities = []
        for method, variant in dataset.best_variants.items():
            name = get_distinct_name(dataset, variant)
            predictions = [
                run.predictions for run in variant.runs if isinstance(run.predictions, Predictions)
            ]
            if not predictions[0].has_probabilities:
                names_without_probabilities.append(name)
                continue
            style = self._styles[method]
            roc_series.append(XYSeries(name, compute_roc_curve(predictions), style))
            calibration_series.append(XYSeries(name, compute_calibration_curve(predictions), style))

        is_binary = len(dataset.runs[0].metrics["classes"]) == 2
        roc_plot = XYPlot(
            "ROC" if is_binary else "ROC, each class against the rest",
            roc_series,
            Axis.from_values("False positive rate", [0, 1]),
            Axis.from_values("True positive rate", [0, 1]),
            has_diagonal=True,
        )
        calibration_plot = XYPlot(
            "Calibration",
            calibration_series,
            Axis.from_values("Confidence in the predicted class", [0, 1]),
            Axis.from_values("Accuracy", [0, 1]),
            has_markers=True,
            has_diagonal=True,
        )
        figures = []
        for name, plot, cause in (
            ("roc", roc_plot, "no fold has test images of two classes"),
            ("calibration", calibration_plot, f"no confidence bin has {MIN_IMAGES_PER_BIN} images"),
        ):
            omitted_names = {
                "its predictions have no probabilities": names_without_probabilities,
                cause: [series.name for series in plot.series if not series.points],
            }
            note = " ".join(
                f"No curve for {'; '.join(names)}: {reason}."
                for reason, names in omitted_names.items()
                if names
            )
            figures.append(self._collection.add(f"{dataset.title} {name}", plot, note))
        return figures

    def _add_scatter_figure(self, dataset: DatasetGroup, variant: Variant) -> Figure:
        """Add the plot of the predictions of a variant's first run against their labels."""
        ratings = variant.runs[0].predictions
        assert isinstance(ratings, RatingPredictions)
        points = sample_scatter_points(ratings)
        labels, predictions = zip(*points, strict=True)
        # Only predictions on the labels' scale have an absolute error.
        is_same_scale = bool(variant.get_values("mean_absolute_error"))
        if is_same_scale:
            x_axis = Axis.from_values("Label", labels + predictions)
            y_axis = Axis.from_values("Prediction", labels + predictions)
        else:
            x_axis = Axis.from_values("Label", labels)
            y_axis = Axis.from_values("The model's score", predictions)
        name = get_distinct_name(dataset, variant)
        series = XYSeries(name, points, self._styles[variant.method])
        plot = XYPlot(name, [series], x_axis, y_axis, has_diagonal=is_same_scale, is_scatter=True)
        return self._collection.add(f"{dataset.title} scatter {name}", plot)
