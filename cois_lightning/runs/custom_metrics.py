"""Compute the user's torchmetrics, which the option `metrics` specifies."""

import inspect
import logging
import math
import warnings
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric

from cois_lightning.config import specs
from cois_lightning.errors import UserError
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions

log = logging.getLogger(__name__)

# A metric's direction does not depend on its number of classes, but `top_k` can't exceed that.
_PLACEHOLDER_CLASS_COUNT = 100


def build_metric(name: str, spec: specs.Spec, class_count: int | None) -> Metric:
    """Instantiate a custom metric that computes in this process alone.

    Args:
        name: Its key in the option `metrics`.
        spec: Its spec. If the target takes `num_classes` or `task` and the spec omits them, they
            are `class_count` and "multiclass".
        class_count: The number of classes, or None for ratings.

    Returns:
        The metric.

    Raises:
        UserError: If the spec is invalid, or its target is not a `torchmetrics.Metric`.
    """
    if not isinstance(spec, dict) or "_target_" not in spec:
        raise UserError(
            f"metrics.{name} is {spec!r}, and has no _target_. Name a torchmetrics class, as in "
            f"+metrics.{name}._target_=torchmetrics.CohenKappa."
        )
    target = specs.resolve_target(spec)
    try:
        parameters = inspect.signature(target, annotation_format=Format.FORWARDREF).parameters
        defaults = {"task": "multiclass", "num_classes": class_count} if class_count else {}
        accepted_defaults = {key: value for key, value in defaults.items() if key in parameters}
        metric = specs.instantiate(accepted_defaults | spec)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"metrics.{name} can't be created: {error} Check the options of {spec['_target_']}, "
            "which must be a torchmetrics.Metric that suits the dataset's classes or ratings."
        ) from error
    if not isinstance(metric, Metric):
        raise UserError(
            f"metrics.{name}._target_ is {spec['_target_']}, which is not a torchmetrics.Metric. "
            "Name a subclass of it."
        )
    # Rank 0 has the predictions of all ranks, and the others would not join a collective.
    for module in metric.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = lambda: False
    return metric


def get_metric_direction(name: str, spec: specs.Spec) -> bool | None:
    """Return a custom metric's `higher_is_better`, without knowledge of the dataset.

    Args:
        name: Its key in the option `metrics`.
        spec: Its spec.
    """
    return build_metric(name, spec, _PLACEHOLDER_CLASS_COUNT).higher_is_better


def compute_custom_metric(name: str, spec: specs.Spec, predictions: AnyPredictions) -> float | None:
    """Compute one custom metric.

    For classes it receives the probabilities `(images, classes)` and the class indices `(images,)`,
    and a binary metric the probabilities of the second class `(images,)`. For ratings it receives
    the predictions and the labels, both `(images,)`.

    Args:
        name: Its key in the option `metrics`.
        spec: Its spec.
        predictions: The predictions of one fold.

    Returns:
        The value, or None if it is not finite.

    Raises:
        UserError: If the metric can't be created, raises an error, or returns several values.
    """
    if isinstance(predictions, Predictions):
        class_count = len(predictions.classes)
        metric = build_metric(name, spec, class_count)
        outputs = torch.tensor(predictions.probabilities)
        if any(base.__name__.startswith("Binary") for base in type(metric).__mro__):
            if class_count != 2:
                raise UserError(
                    f"metrics.{name} is a binary metric, and the dataset has {class_count} "
                    "classes. Use its multiclass version."
                )
            outputs = outputs[:, 1]
    else:
        metric = build_metric(name, spec, None)
        outputs = torch.tensor(predictions.predicted)
    labels = torch.tensor(predictions.labels)
    try:
        with warnings.catch_warnings(action="ignore"):  # they would repeat for each fold
            metric.update(outputs, labels)
            value = float(metric.compute())
    except Exception as error:
        raise UserError(
            f"metrics.{name} failed with {error!r}. It must accept predictions of shape "
            f"{tuple(outputs.shape)} and labels of shape {tuple(labels.shape)}, and return one "
            "number."
        ) from error
    return value if math.isfinite(value) else None


def compute_custom_metrics(
    metric_specs: Mapping[str, specs.Spec], predictions: AnyPredictions
) -> dict[str, float | None]:
    """Compute all custom metrics. One that fails is logged, so that the run keeps its results.

    Args:
        metric_specs: The option `metrics`.
        predictions: The predictions of one fold.

    Returns:
        Each metric's value by its name, or None if it is undefined or failed.
    """
    values: dict[str, float | None] = dict.fromkeys(metric_specs)
    for name, spec in metric_specs.items():
        try:
            values[name] = compute_custom_metric(name, spec, predictions)
        except UserError as error:
            log.warning("%s", error)
    return values


def describe_custom_metrics(metric_specs: Mapping[str, specs.Spec]) -> dict[str, Any]:
    """Return the entry of `metrics.json` that lists the custom metrics, if there are any.

    Args:
        metric_specs: The option `metrics`.
    """
    descriptions = {
        name: {"spec": spec, "higher_is_better": get_metric_direction(name, spec)}
        for name, spec in metric_specs.items()
    }
    return {"custom_metrics": descriptions} if descriptions else {}
