"""Find run directories, and read their settings, metrics and predictions."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from cois_lightning.config.flatten import flatten_config, get_dataset_title
from cois_lightning.errors import UserError
from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.objective import HIGHER_IS_BETTER, LOSS, Objective
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions
from cois_lightning.report.metric_specs import CLASSIFICATION, REGRESSION
from cois_lightning.runs.search_record import SearchRecord
from cois_lightning.runs.thumbnails import Thumbnail, read_thumbnails
from cois_lightning.storage.json_files import read_json
from cois_lightning.storage.records import read_columns
from cois_lightning.storage.text import read_text

_REQUIRED_METRICS = {"model", "data", "data_digest", "test_images", "fold_count"}
_RUN_MARKERS = ("metrics.json", "error.txt", ".hydra")
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Run:
    """The settings and results of one run. Its larger files are read on first use.

    Args:
        directory: The run directory, which has the configuration under `.hydra`.
        name: The name under which a report lists the run.
        metrics: The content of `metrics.json`.
        results_directory: Where the result files are, if they are still being staged.

    Attributes:
        directory: The run directory.
        name: The name under which a report lists the run.
        metrics: The content of `metrics.json`.
        settings: The settings that the run used, by dotted key.
        overrides: The values that the user gave on the command line, by key.
        dataset_title: The name under which a report shows the dataset.
        metric_spec: `CLASSIFICATION` or `REGRESSION`.
        has_predictions: False for a run of a detector alone.
        is_external: Whether it stands for the predictions of a model that was trained elsewhere.
        objective: The validation metric that its search or its configuration names, if any.
        search: The search of which it is a trial, if any.
        search_trials: If it reruns the result of a search, the number of that search's trials.
            Otherwise 0.

    Raises:
        UserError: If `config.yaml` or `overrides.yaml` is missing or damaged.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        metrics: dict[str, Any],
        results_directory: Path | None = None,
    ) -> None:
        """Read the run's configuration and overrides."""
        self.directory = directory
        self.name = name
        self.metrics = metrics
        self._results_directory = results_directory or directory
        config = self._read_hydra_file("config.yaml", dict)
        self.settings = flatten_config(config, _list_gradient_stages(metrics))
        # Runs of format 1 have no title in their metrics.
        self.dataset_title: str = metrics.get("data_title") or get_dataset_title(
            config["data"] | {"_name_": metrics["data"]}
        )
        self.overrides: dict[str, str] = {}
        for override in self._read_hydra_file("overrides.yaml", list):
            key, _, value = str(override).partition("=")
            self.overrides[key.lstrip("+")] = value
        self.metric_spec = REGRESSION if "pearson" in metrics else CLASSIFICATION
        self.has_predictions = self.metric_spec.primary_metric in metrics
        self.is_external = False
        self.search: SearchRecord | None = None
        self.search_trials: int = config.get("search_trials") or 0
        self.objective = _get_configured_objective(config, metrics)

    @cached_property
    def predictions(self) -> AnyPredictions:
        """The test predictions of all folds."""
        path = self._results_directory / "predictions.csv"
        predictions = self.metric_spec.predictions_class.read(path)
        absent_classes = self.metrics.get("absent_classes")
        if absent_classes and isinstance(predictions, Predictions):
            return replace(predictions, expected_classes=absent_classes)
        return predictions

    @cached_property
    def thumbnails(self) -> list[Thumbnail]:
        """The stored examples of test images."""
        return read_thumbnails(self._results_directory)

    @cached_property
    def history(self) -> list[dict[str, str]]:
        """The rows of `history.csv`. A run without training has none."""
        path = self._results_directory / "history.csv"
        if not path.exists():
            return []
        return list(read_columns(path, "stage", "epoch").rows.values())

    @property
    def test_assignment(self) -> frozenset[tuple[int, str]]:
        """The pairs of a fold's number and the name of an image that it tests."""
        return frozenset(zip(self.predictions.folds, self.predictions.images, strict=True))

    def read_custom_code_digest(self, has_custom_components: bool) -> str:
        """Return the digest of the user's code that the run executed.

        Args:
            has_custom_components: Whether the settings name a class from outside the package.

        Returns:
            The digest, or "" if the run executed no such code.
        """
        identity_path = self.directory / ".hydra" / "run.json"
        if "own_code" not in self.metrics and has_custom_components and identity_path.exists():
            # Format 1 has only this digest, which covers the package too.
            return read_json(identity_path)["identity"]["code"]
        return self.metrics.get("own_code") or ""

    def _read_hydra_file(self, file_name: str, expected_type: type) -> Any:
        """Parse a YAML file in `.hydra`. Raise `UserError` if it is missing or of another type."""
        path = self.directory / ".hydra" / file_name
        if not path.exists():
            raise UserError(
                f"It has no .hydra/{file_name}. Copy run directories with their hidden files."
            )
        content = yaml.load(read_text(path), _YAML_LOADER)
        if not isinstance(content, expected_type):
            raise UserError(f"Its .hydra/{file_name} is damaged.")
        return content


@dataclass(frozen=True)
class FailedRun:
    """A run without usable results.

    Attributes:
        name: The name under which a report lists the run.
        cause: A sentence that says whether it failed, is unfinished or is unreadable.
    """

    name: str
    cause: str


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[FailedRun]]:
    """Read every run in or below some directories, each once.

    Args:
        paths: Directories of runs or of sweeps.

    Returns:
        The finished runs, and the runs that failed, are unfinished or cannot be read.

    Raises:
        UserError: If one of `paths` is not a directory, or contains no run.
    """
    runs = []
    failed_runs = []
    for directory, name in _name_run_directories(paths).items():
        # A failed job's directory may also hold an earlier run's results.
        error_path = directory / "error.txt"
        has_failed = error_path.exists()
        if has_failed:
            error_text = error_path.read_text(encoding="utf-8", errors="replace")
            first_line = error_text.partition("\n")[0]
            failed_runs.append(FailedRun(name, f"Failed. {first_line}"))
        if (directory / "metrics.json").exists():
            try:
                run = _read_run(directory, name)
            except (UserError, OSError, ValueError, LookupError, yaml.YAMLError) as error:
                cause = str(error).replace(f"{directory}{os.sep}", "")
                failed_runs.append(FailedRun(name, f"Unreadable. {cause}"))
                continue
            if run.metrics.get("debug"):
                failed_runs.append(FailedRun(name, "A debug run, whose scores are not results."))
            else:
                runs.append(run)
        elif not has_failed:
            cause = "Unfinished: it is still running, or was interrupted."
            failed_runs.append(FailedRun(name, cause))
    return runs, failed_runs


def _get_configured_objective(config: dict[str, Any], metrics: dict[str, Any]) -> Objective | None:
    """Return the objective that a run's configuration implies, if its direction is known."""
    name = config.get("objective") or (LOSS if config.get("search_trials") else "")
    custom_metric = metrics.get("custom_metrics", {}).get(name, {})
    maximize = HIGHER_IS_BETTER.get(name, custom_metric.get("higher_is_better"))
    return None if maximize is None else Objective(name, maximize)


def _list_gradient_stages(metrics: dict[str, Any]) -> list[str]:
    """Return which of "detector" and "classifier" a run trained by gradient descent."""
    stages = []
    if "start" in metrics.get("detector", {}):
        stages.append("detector")
    if any(fold["epoch"] for fold in metrics.get("folds", ())):
        stages.append("classifier")
    return stages


def _name_run_directories(paths: Sequence[Path]) -> dict[Path, str]:
    """Map each resolved run directory to a relative name that starts with its search root.

    The search root is the first of `paths` that contains it. Raises `UserError` if one of `paths`
    is not a directory, or has no run.
    """
    names: dict[Path, str] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} isn't a directory. Give the directory of a run or of a sweep.")
        root = path.resolve()
        directories = list(_walk_run_directories(root))
        if not directories:
            raise UserError(f"{path} holds no run. Give the directory that `cois train` wrote to.")
        for directory in directories:
            names.setdefault(directory.resolve(), directory.relative_to(root.parent).as_posix())
    return names


def _walk_run_directories(root: Path) -> Iterator[Path]:
    """Yield the run directories in or below `root`, following links and skipping hidden names."""
    visited = set()
    for directory_name, subdirectories, _ in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        resolved_directory = directory.resolve()
        if resolved_directory in visited:
            subdirectories.clear()
            continue
        visited.add(resolved_directory)
        visible_names = [name for name in subdirectories if not name.startswith(".")]
        subdirectories[:] = sorted(visible_names, key=_get_sort_key)
        if any((directory / marker).exists() for marker in _RUN_MARKERS):
            yield directory


def _get_sort_key(name: str) -> tuple[int, str]:
    """Order numeric directory names by value, after all other names."""
    return (int(name) if name.isdecimal() else -1, name)


def _read_run(directory: Path, name: str) -> Run:
    """Read a finished run, including the files that `Run` reads lazily.

    Raises `UserError` if `metrics.json` lacks a required key. The intervals of a format 1 run are
    recomputed.
    """
    metrics = read_json(directory / "metrics.json")
    if not isinstance(metrics, dict) or not metrics.keys() >= _REQUIRED_METRICS:
        raise UserError("Its metrics.json isn't that of a run.")
    run = Run(directory, name, metrics)
    search = SearchRecord.read(directory.parent)
    if directory.name in search.trials:
        run.search = search
        run.objective = search.objective
    # A damaged file raises here, where it excludes one run and does not abort the report.
    _ = run.thumbnails
    if run.has_predictions:
        _ = run.predictions
        if "data_title" not in metrics:
            _recompute_intervals(run)
    return run


def _recompute_intervals(run: Run) -> None:
    """Recompute `run.metrics["intervals"]` from the run's predictions.

    Runs in format 1, the earlier layout of `metrics.json`, may have stored intervals of zero width.
    """
    recomputed = compute_confidence_intervals(run.predictions)
    stored = run.metrics.get("intervals", {})
    run.metrics["intervals"] = {metric: recomputed.get(metric) for metric in stored}
