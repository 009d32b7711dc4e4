"""Create a W&B workspace view of the metrics and settings that training runs log."""

from typing import Any

import pydantic
import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from cois_lightning.errors import UserError
from cois_lightning.runs.wandb_logging import require_login

_COMPARED_METRICS = ("test/accuracy", "test/auc", "validation/accuracy", "test/majority_accuracy")
_ABLATED_CONFIG_KEYS = ("pooling/grids", "regions/count", "detector")
_PINNED_CONFIG_KEYS = ("model", "data", "encoder", "recipe", "seed", "shuffle_labels")
_PINNED_SUMMARY_KEYS = ("trained_layers", "random_weights", *_COMPARED_METRICS)
_X_AXIS_BY_CURVE = {
    "train/loss": "epoch",
    "val/loss": "epoch",
    "val/accuracy": "epoch",
    "detector/train/loss": "detector/epoch",
}
_MAX_RUNS_PER_PANEL = 50


def create_dashboard(entity: str | None, project: str, name: str) -> str:
    """Save a new workspace view in a W&B project.

    Args:
        entity: The user or team, or None for the login's default.
        project: An existing project.
        name: The name of the view.

    Returns:
        The URL of the view.

    Raises:
        UserError: If there is no login or entity, or W&B does not save the view.
    """
    require_login("`cois dashboard`")
    try:
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise UserError("Your W&B login has no default entity. Give one with --entity.")
        return _make_workspace(entity, project, name).save().url
    except pydantic.ValidationError as error:
        raise UserError(f"W&B can't use this name: {error.errors()[0]['msg']}") from error
    except (wandb.Error, WandbApiFailedError) as error:
        cause = str(error).strip().rstrip(".")
        raise UserError(
            f"W&B didn't save the dashboard: {cause}. "
            f"Check the login, and that the project '{project}' exists: its first run creates it."
        ) from error


def _make_workspace(entity: str, project: str, name: str) -> workspaces.Workspace:
    """Return the unsaved view, with its four sections and the pinned columns of the runs table."""
    panels_by_section = {
        "Comparison": _make_comparison_panels(),
        "Curves": _make_curve_panels(),
        "Ablation": _make_ablation_panels(),
        "Predictions": _make_prediction_panels(),
    }
    sections = [
        workspaces.Section(name=title, panels=section_panels, is_open=True)
        for title, section_panels in panels_by_section.items()
    ]
    pinned_columns = [
        "run:displayName",
        *(f"config:{key}.value" for key in _PINNED_CONFIG_KEYS),
        *(f"summary:{key}" for key in _PINNED_SUMMARY_KEYS),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=sections,
        settings=workspaces.WorkspaceSettings(max_runs=_MAX_RUNS_PER_PANEL),
        runset_settings=workspaces.RunsetSettings(pinned_columns=pinned_columns),
    )


def _make_comparison_panels() -> list[Any]:
    """Return a bar plot for each final metric, and a table of the settings that differ."""
    bar_plots = [panels.BarPlot(title=metric, metrics=[metric]) for metric in _COMPARED_METRICS]
    return [*bar_plots, panels.RunComparer(diff_only=True)]


def _make_curve_panels() -> list[Any]:
    """Return a line plot for each training curve."""
    return [
        panels.LinePlot(title=curve, x=x_axis, y=[curve])
        for curve, x_axis in _X_AXIS_BY_CURVE.items()
    ]


def _make_ablation_panels() -> list[Any]:
    """Return plots of the accuracy against each setting that the paper ablates."""
    metrics = ["validation/accuracy", "test/accuracy"]
    bar_plots = [
        panels.BarPlot(
            title=f"Accuracy by {key}",
            metrics=[*metrics],
            groupby=panels.Config(key),
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
        )
        for key in _ABLATED_CONFIG_KEYS
    ]
    axes: list[Any] = [
        *map(panels.Config, ("model", "data", *_ABLATED_CONFIG_KEYS)),
        *map(panels.SummaryMetric, metrics),
    ]
    columns = [panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]
    parallel_plot = panels.ParallelCoordinatesPlot(title="Settings and accuracy", columns=columns)
    return [*bar_plots, parallel_plot]


def _make_prediction_panels() -> list[Any]:
    """Return the gallery of test images, and the confusion matrix."""
    confusion_chart = panels.CustomChart(
        query={"summaryTable": {"tableKey": "test/confusion_table"}},
        chart_name="wandb/confusion_matrix/v1",
        chart_fields={field: field for field in ("Actual", "Predicted", "nPredictions")},
        chart_strings={"title": "Confusion on the test images"},
    )
    return [panels.MediaBrowser(title="Test images", media_keys=["test/samples"]), confusion_chart]
