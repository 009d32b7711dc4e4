"""The metrics that a report shows for classification and for regression, and their titles."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cois_lightning.errors import UserError
from cois_lightning.evaluation.objective import HIGHER_IS_BETTER
from cois_lightning.evaluation.predictions import Predictions, RatingPredictions
from cois_lightning.report.table_model import PERCENTAGE_SUFFIXES

METRIC_TITLES = {
    "accuracy": "accuracy",
    "majority_accuracy": "majority-class accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "log_loss": "log loss",
    "calibration_error": "calibration error",
    "pearson": "Pearson r",
    "spearman": "Spearman r",
    "mean_absolute_error": "mean absolute error",
    "root_mean_squared_error": "RMS error",
    "constant_mean_absolute_error": "absolute error of the mean rating",
    "constant_root_mean_squared_error": "RMS error of the mean rating",
    "weighted_kappa": "weighted kappa",
}
DISTRIBUTION_METRIC_TITLES = {
    "kl_divergence": "KL divergence",
    "chebyshev": "Chebyshev",
    "clark": "Clark",
    "canberra": "Canberra",
    "cosine": "cosine",
    "intersection": "intersection",
}
DETECTOR_METRIC_TITLES = {
    "map": "mAP",
    "map_50": "mAP at IoU 0.5",
    "recall": "recall of five boxes",
}

# A custom metric's name is a key of metrics.json and a column of table.csv, next to these.
_RESERVED_NAMES = frozenset(
    (
        *METRIC_TITLES,
        *HIGHER_IS_BETTER,
        *("absent_classes", "agreement", "auc_per_class", "built_in", "classes", "compiled"),
        *("confusion", "control", "custom_metrics", "data", "data_digest", "data_title"),
        *("detector", "encoder", "epoch", "excluded_duplicates", "fold", "fold_count", "folds"),
        *("git_commit", "hardware", "hash_only_training_images", "intervals", "method", "model"),
        *("leaked_test_images", "output", "own_code", "processes", "random_weights", "recipe"),
        *("saved_model", "search_trials", "seeds", "seen_images", "settings", "settings_tried"),
        *("shuffled_labels", "source", "split", "subsets", "test_images", "trained_layers"),
        *("validation", "validation_accuracy", "validation_pearson", "versions"),
    )
)
_CUSTOM_NAME_PATTERN = re.compile(r"(?!constant_)[^\W\d]\w*(?<!_low)(?<!_high)(?<!_over_seeds)")


class MetricSpec(NamedTuple):
    """How a report treats one type of target: classes or ratings.

    Attributes:
        predictions_class: The class that reads a run's `predictions.csv`.
        headline_metrics: The two metrics of the main table.
        paired_metrics: The two metrics of the paired tests. Model selection maximizes the first
            on the validation images, and breaks ties by the second.
        constant_baseline_title: The name of the baseline that predicts one value for all images.
        errors_title: The heading of the gallery of errors.
        plots_template: The template that draws the plots.
    """

    predictions_class: type[Predictions] | type[RatingPredictions]
    headline_metrics: tuple[str, str]
    paired_metrics: tuple[str, str]
    constant_baseline_title: str
    errors_title: str
    plots_template: str

    @property
    def primary_metric(self) -> str:
        """The first headline metric."""
        return self.headline_metrics[0]


CLASSIFICATION = MetricSpec(
    predictions_class=Predictions,
    headline_metrics=("accuracy", "auc"),
    paired_metrics=("accuracy", "auc"),
    constant_baseline_title="majority class",
    errors_title="The most confident misclassifications",
    plots_template="classes.html",
)
REGRESSION = MetricSpec(
    predictions_class=RatingPredictions,
    headline_metrics=("pearson", "mean_absolute_error"),
    paired_metrics=("pearson", "spearman"),
    constant_baseline_title="mean rating",
    errors_title="The largest errors",
    plots_template="ratings.html",
)


def check_custom_metric_names(names: Iterable[str]) -> None:
    """Check the keys of the option `metrics`.

    Args:
        names: The keys.

    Raises:
        UserError: If one is not an identifier, or a run or a report has an entry of that name.
    """
    for name in map(str, names):
        if name in _RESERVED_NAMES or not _CUSTOM_NAME_PATTERN.fullmatch(name):
            raise UserError(
                f"The name of metrics.{name} is reserved, or is not an identifier. "
                "Choose another, such as metrics.my_score."
            )


def get_custom_metric_names(metrics: Mapping[str, Any]) -> list[str]:
    """Return the names of a run's custom metrics, from the content of its `metrics.json`."""
    return list(metrics.get("custom_metrics", ()))


def get_metric_title(metric: str) -> str:
    """Return the title of a built-in `metric`, or the name of a custom one."""
    return METRIC_TITLES.get(metric) or DISTRIBUTION_METRIC_TITLES.get(metric, metric)


def get_column_title(metric: str) -> str:
    """Return the header of a metric's column.

    Args:
        metric: The name of a built-in or a custom metric.

    Returns:
        The metric's title, followed by `(%)` if it is shown in percent.
    """
    title = get_metric_title(metric)
    return f"{title} (%)" if metric.endswith(PERCENTAGE_SUFFIXES) else title
