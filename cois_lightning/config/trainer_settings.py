"""Classify the Trainer's flags and callbacks by their effect on a run's results."""

from collections.abc import Mapping
from typing import Any

_OBSERVING_FLAGS = (
    "profiler",
    "enable_progress_bar",
    "enable_model_summary",
    "enable_checkpointing",
    "log_every_n_steps",
    "default_root_dir",
    "num_sanity_val_steps",
    "detect_anomaly",
)
_OBSERVING_CALLBACKS = (
    "LearningRateMonitor",
    "DeviceStatsMonitor",
    "ThroughputMonitor",
    "ModelSummary",
    "RichModelSummary",
    "TQDMProgressBar",
    "RichProgressBar",
    "ModelCheckpoint",
    "OnExceptionCheckpoint",
)


def select_effective_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the section `trainer` without the flags that only display, check or save."""
    return {name: value for name, value in flags.items() if name not in _OBSERVING_FLAGS}


def select_effective_callbacks(callback_specs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the section `callbacks` without Lightning's callbacks that only display or save.

    Any other callback, including each of the user's, may change the results.
    """
    return {name: spec for name, spec in callback_specs.items() if spec and not _is_observer(spec)}


def is_debug_run(flags: Mapping[str, Any]) -> bool:
    """Return whether the section `trainer` makes a run skip most of its training or validation."""
    limit = flags.get("limit_val_batches")
    # Lightning reads the float 1.0 as all batches, and the integer 1 as one batch.
    validates_fully = limit is None or (isinstance(limit, float) and limit == 1)
    return bool(flags.get("fast_dev_run") or flags.get("overfit_batches") or not validates_fully)


def _is_observer(spec: Mapping[str, Any]) -> bool:
    """Return whether `spec` names one of `_OBSERVING_CALLBACKS`."""
    module, _, class_name = spec.get("_target_", "").rpartition(".")
    return module.startswith("pytorch_lightning.") and class_name in _OBSERVING_CALLBACKS
