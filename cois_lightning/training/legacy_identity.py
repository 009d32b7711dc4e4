"""Recognize the runs of COIS 0.1.0, whose identity has one code digest for the whole package.

That version trains as this one does. A test ties this claim to the reference curves.
"""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from cois_lightning.config.registry import get_released_path
from cois_lightning.config.schema import Config
from cois_lightning.data.duplicates.content_crop import THUMBNAIL
from cois_lightning.runs.provenance import compute_custom_code_digest
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.json_files import read_json
from cois_lightning.storage.paths import expand_user
from cois_lightning.training.detector_stage import TrainedDetectorStage
from cois_lightning.training.identity import (
    get_effective_settings,
    rename_config_targets,
    rename_targets,
)
from cois_lightning.training.plan import RunPlan
from cois_lightning.training.resume import is_recorded_split

RELEASED_PACKAGE_DIGEST = "ae6a462537c3e682b2d8aa2bf7e65c2ffe1f8801919d52f2d61deeee3d57476d"
"""The digest of the package's files in 0.1.0."""

_RECORDED_CONFIG_PATH = Path(".hydra", "config.yaml")
_ADDED_KEYS = (
    "callbacks",
    "model.task_options",
    "recipe.layer_decay",
    "recipe.lora_rank",
    "recipe.detector.layer_decay",
)
"""The options that 0.1.0 lacks. Each defaults to a falsy value, with which it trains as 0.1.0."""


def get_released_settings(config: Config) -> dict[str, Any]:
    """Return the settings of `config` as 0.1.0 would have recorded them.

    Args:
        config: A run's configuration.

    Returns:
        The effective settings with the import paths of 0.1.0, all Trainer flags, and only those
        added options that are set. With any of these, they match no run of 0.1.0.
    """
    settings = get_effective_settings(config) | {"trainer": config.trainer}
    settings = rename_config_targets(settings, get_released_path)
    for key in _ADDED_KEYS:
        *section_names, name = key.split(".")
        section = reduce(getitem, section_names, settings)
        if not section.get(name):
            section.pop(name, None)
    return settings


def migrate_identity(
    plan: RunPlan, current: Mapping[str, str], stored: Mapping[str, str]
) -> dict[str, str]:
    """Translate a stored identity of 0.1.0 into the current scheme.

    Args:
        plan: The requested run.
        current: The result of `plan.compute_identity()`.
        stored: The identity in the run directory.

    Returns:
        `stored`, with the current digest in place of each one that describes `plan` too.
    """
    settings = get_effective_settings(plan.context.config)
    custom_code_digest = compute_custom_code_digest(settings)
    migrated = dict(stored)
    if stored.get("code") == compute_digest(RELEASED_PACKAGE_DIGEST, custom_code_digest):
        migrated["code"] = current["code"]
        recorded_config = _read_recorded_config(plan)
        if recorded_config and _has_same_settings(plan, recorded_config, stored["settings"]):
            migrated["settings"] = current["settings"]
        if _has_same_data(plan, recorded_config, stored["data"]) and _has_same_training_images(
            plan
        ):
            migrated["data"] = current["data"]
    return migrated


def _read_recorded_config(plan: RunPlan) -> dict[str, Any] | None:
    """Read the configuration in the run directory, or return None if it is missing or corrupt."""
    try:
        config = yaml.safe_load(
            (plan.context.run_directory.path / _RECORDED_CONFIG_PATH).read_bytes()
        )
    except OSError, yaml.YAMLError:
        return None
    return config if isinstance(config, dict) and isinstance(config.get("data"), dict) else None


def _has_same_settings(plan: RunPlan, recorded_config: dict[str, Any], stored_digest: str) -> bool:
    """Return whether the run of 0.1.0 had the settings and pretrained weights of `plan`."""
    settings = get_released_settings(plan.context.config)
    # The data options have gained keys since 0.1.0, and the data digest covers their effect.
    settings["data"] = recorded_config["data"]
    upstream_directories = [
        component.upstream_run.model_directory
        for component in plan.prebuilt_components
        if component.upstream_run
    ]
    if upstream_directories:
        # The stored digest includes the source code of that model in 0.1.0, which is unavailable.
        is_equal = all(recorded_config.get(name) == value for name, value in settings.items())
        return is_equal and _are_unmodified_since_start(plan, upstream_directories)
    model_spec = plan.classifier.make_model_spec(None) if plan.classifier else None
    model_spec = rename_targets(model_spec, get_released_path)
    component_digests = [component.input_digest for component in plan.prebuilt_components]
    return stored_digest == compute_digest(
        settings, model_spec, plan.weight_digests, component_digests
    )


def _has_same_data(
    plan: RunPlan, recorded_config: dict[str, Any] | None, stored_digest: str
) -> bool:
    """Return whether the run of 0.1.0 had the images, labels, boxes and folds of `plan`."""
    detector_inputs = None
    stage = plan.detector
    if isinstance(stage, TrainedDetectorStage):
        if stage.box_targets.sources or stage.warm_start:
            # The stored digest includes the source code of the labeler or the initial detector in
            # 0.1.0, which is unavailable.
            return recorded_config is not None and _has_same_input_files(plan, recorded_config)
        detector_inputs = [stage.box_targets.input_digest, None]
    return stored_digest == compute_digest(
        plan.context.dataset.digest, plan.split_indices, detector_inputs
    )


def _has_same_input_files(plan: RunPlan, recorded_config: dict[str, Any]) -> bool:
    """Return whether a run of 0.1.0 had the data of `plan`, without using its stored data digest.

    The folds and the data options must be equal, and no input file may have changed since the run
    started. For a finished run, the digest in metrics.json replaces the options and modification
    times of the images and labels.
    """
    config = plan.context.config
    dataset = plan.context.dataset
    run_directory = plan.context.run_directory
    input_paths = [upstream_run.model_directory for upstream_run in plan.upstream_runs]
    boxes_path = expand_user(config.detector.boxes) if config.detector.boxes else dataset.data.boxes
    if boxes_path:
        input_paths.append(boxes_path)
    if run_directory.is_finished:
        has_same_dataset = read_json(run_directory.metrics_path)["data_digest"] == dataset.digest
    else:
        has_same_dataset = _has_same_data_options(config.data, recorded_config["data"])
        input_paths += [file.path for file in dataset.files]
        if config.data.get("labels"):
            labels_path = expand_user(str(config.data["labels"]))
            input_paths.append(
                labels_path if labels_path.exists() else dataset.data.root / labels_path
            )
    return (
        has_same_dataset
        and _are_unmodified_since_start(plan, input_paths)
        and _has_same_folds(plan)
    )


def _has_same_data_options(data_spec: dict[str, Any], recorded_spec: dict[str, Any]) -> bool:
    """Return whether the options are equal, and those that were added after 0.1.0 are unset."""
    released_spec = rename_targets(data_spec, get_released_path)
    options = {
        name: value for name, value in released_spec.items() if value or name in recorded_spec
    }
    return options == recorded_spec


def _are_unmodified_since_start(plan: RunPlan, paths: list[Path]) -> bool:
    """Return whether all files at or below `paths` are older than the recorded configuration."""
    start_time = (plan.context.run_directory.path / _RECORDED_CONFIG_PATH).stat().st_mtime
    for path in paths:
        file_paths = path.rglob("*") if path.is_dir() else [path]
        if any(file.is_file() and file.stat().st_mtime > start_time for file in file_paths):
            return False
    return True


def _has_same_training_images(plan: RunPlan) -> bool:
    """Return whether 0.1.0 trained on the same images.

    With a supplied split, it trained on duplicates of held-out images, and refitted on test images.
    """
    if not plan.split.is_supplied(plan.context.dataset.data):
        return True
    if plan.context.config.refit and len(plan.provisional_folds) > 1:
        return False
    return _has_same_folds(plan)


def _has_same_folds(plan: RunPlan) -> bool:
    """Return whether the run's split.csv, staged or final, lists the folds of `plan`."""
    dataset = plan.context.dataset
    run_directory = plan.context.run_directory
    dataset.populate_cache([THUMBNAIL])
    folds = plan.make_folds(dataset.duplicate_groups)
    paths = [
        directory / "split.csv"
        for directory in (run_directory.staging_directory, run_directory.path)
    ]
    return any(is_recorded_split(path, folds, dataset.data.images) for path in paths)
