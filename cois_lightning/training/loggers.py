"""Create the Lightning loggers of one stage of one fold."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.loggers.logger import DummyLogger

from cois_lightning.config import specs
from cois_lightning.config.schema import LoggerConfig
from cois_lightning.runs.wandb_logging import WandbTracker


class StageWandbLogger(WandbLogger):
    """Lightning's `WandbLogger` for a W&B run that all stages and folds share.

    Args:
        run: The W&B run.
        log_directory: The directory in which callbacks write their files.
        stage_name: `classifier`, or `detector`, whose metrics get the prefix `detector/`.
        fold_number: The number of the fold, from 1.
        epoch_count: The number of epochs that each fold occupies on the axis `epoch`.
    """

    def __init__(
        self, run: Any, log_directory: Path, stage_name: str, fold_number: int, epoch_count: int
    ) -> None:
        super().__init__(experiment=run, save_dir=log_directory, project=run.project)
        self._key_prefix = "detector/" if stage_name == "detector" else ""
        self._fold_number = fold_number
        self._first_epoch = (fold_number - 1) * epoch_count + 1

    def log_hyperparams(self, params: Any) -> None:
        """Do nothing, since the run's config has every setting already."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log `metrics` with the fold's number, and with epochs that continue across the folds."""
        point = {**metrics, "fold": self._fold_number}
        if "epoch" in point:
            point["epoch"] += self._first_epoch
        super().log_metrics({self._key_prefix + name: value for name, value in point.items()}, step)


def build_loggers(
    logger_config: LoggerConfig,
    tracker: WandbTracker,
    log_directory: Path,
    stage_name: str,
    fold_number: int,
    epoch_count: int,
) -> list[Logger]:
    """Build the loggers in `logger.extra`, and W&B's if it is enabled.

    Args:
        logger_config: The `logger` section.
        tracker: Has the W&B run, on rank 0.
        log_directory: The `save_dir` of each logger that has that argument and no value for it.
        stage_name: `detector` or `classifier`.
        fold_number: The number of the fold, from 1.
        epoch_count: The stage's maximum number of epochs.

    Returns:
        At least one logger, since callbacks such as `LearningRateMonitor` require one.
    """
    loggers: list[Logger] = []
    if tracker.run:
        loggers.append(
            StageWandbLogger(tracker.run, log_directory, stage_name, fold_number, epoch_count)
        )
    for spec in filter(None, logger_config.extra.values()):
        if "save_dir" in inspect.signature(specs.resolve_target(spec)).parameters:
            spec = {"save_dir": str(log_directory)} | spec
        loggers.append(specs.instantiate(spec))
    return loggers or [DummyLogger()]
