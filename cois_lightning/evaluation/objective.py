"""The objective: the validation metric by which a search or a report compares runs."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from cois_lightning.errors import UserError, make_unknown_choice_error

LOSS = "loss"
"""The default objective: log loss for classes, and root mean squared error for ratings.

Unlike the training loss, it does not depend on a trial's loss function or its weights.
"""

DETECTOR_PREFIX = "detector_"
"""The prefix of the objectives of `model=detector`."""

HIGHER_IS_BETTER = {
    **dict.fromkeys((LOSS, "log_loss", "calibration_error"), False),
    **dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1", "auc", "weighted_kappa"), True),
    **dict.fromkeys(("pearson", "spearman"), True),
    **dict.fromkeys(("mean_absolute_error", "root_mean_squared_error"), False),
    **dict.fromkeys(("kl_divergence", "chebyshev", "clark", "canberra"), False),
    **dict.fromkeys(("cosine", "intersection"), True),
    **dict.fromkeys(("detector_map", "detector_map_50", "detector_recall"), True),
}
"""The direction of each built-in objective, by its name."""

_TEST_METRIC_PATTERN = re.compile(r"(^|[/._])test([/._]|$)")


@dataclass(frozen=True)
class Objective:
    """A validation metric and its direction.

    Attributes:
        name: A key of `HIGHER_IS_BETTER`, or the name of a custom metric.
        maximize: Whether a higher value is better.
    """

    name: str = LOSS
    maximize: bool = False

    @property
    def worst_value(self) -> float:
        """The infinity that any defined value is better than."""
        return -math.inf if self.maximize else math.inf

    def resolve_metric(self, metrics: Mapping[str, Any]) -> str:
        """Return the name of the metric, with `loss` resolved for the run's type of target.

        Args:
            metrics: The content of `metrics.json`, or one of its `folds`.
        """
        if self.name != LOSS:
            return self.name
        has_ratings = "pearson" in (metrics.get("validation") or {})
        return "root_mean_squared_error" if has_ratings else "log_loss"

    def get_value(self, metrics: Mapping[str, Any]) -> float | None:
        """Look up the objective among a run's validation metrics.

        Args:
            metrics: The content of `metrics.json`, or one of its `folds`.

        Returns:
            The value, or None if it is undefined or the run did not record it.
        """
        metric = self.resolve_metric(metrics)
        if metric in HIGHER_IS_BETTER and metric.startswith(DETECTOR_PREFIX):
            metrics = metrics.get("detector", {})
            metric = metric.removeprefix(DETECTOR_PREFIX)
        return (metrics.get("validation") or {}).get(metric)

    def compute_sort_key(self, metrics: Mapping[str, Any]) -> list[float]:
        """Compute a key that is greater for a better run. The validation loss breaks ties.

        Args:
            metrics: The content of `metrics.json`, or one of its `folds`.

        Returns:
            The objective and the loss, each negated if lower is better, or -inf if undefined.
        """
        key = []
        for objective in (self, Objective()):
            value = objective.get_value(metrics)
            if value is None:
                value = objective.worst_value
            key.append(value if objective.maximize else -value)
        return key


def check_objective_name(name: str | None, custom_metrics: Collection[str]) -> None:
    """Check the option `objective`.

    Args:
        name: Its value. None stands for `loss`.
        custom_metrics: The keys of the option `metrics`.

    Raises:
        UserError: If `name` is a test metric, or is unknown.
    """
    if name is None or name in HIGHER_IS_BETTER or name in custom_metrics:
        return
    if _TEST_METRIC_PATTERN.search(name):
        raise UserError(
            f"objective={name} is a test metric, and selecting by it would bias the test scores. "
            "Name a metric without a split, such as objective=accuracy: it is computed on the "
            "validation images."
        )
    raise make_unknown_choice_error("objective", name, [*HIGHER_IS_BETTER, *custom_metrics])
