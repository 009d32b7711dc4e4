"""Configure Lightning's Trainer for a run, and fit a task with it."""

import gc
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.plugins.io import AsyncCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from cois_lightning.config import specs
from cois_lightning.config.schema import Config
from cois_lightning.data.datamodule import ImageDataModule
from cois_lightning.data.splits import Fold
from cois_lightning.errors import UserError
from cois_lightning.features import Column
from cois_lightning.runs.fold_result import History
from cois_lightning.runs.wandb_logging import WandbTracker
from cois_lightning.tasks.base import Task
from cois_lightning.training.callbacks import (
    AtomicCheckpointIO,
    HistoryCallback,
    ResumeCheckpoint,
    StageProgressBar,
)
from cois_lightning.training.context import RunContext
from cois_lightning.training.epoch_selection import BestEpochWeights, RecipeEarlyStopping
from cois_lightning.training.loggers import build_loggers

HARDWARE_FLAGS = ("accelerator", "devices", "num_nodes", "precision")
"""The `trainer` options that COIS resolves itself, instead of passing them to the Trainer."""

_MAX_LOGGING_INTERVAL_STEPS = 50  # the default of Lightning
_MISSING_METRIC_MESSAGE = "Early stopping conditioned on metric"


class FitResult(NamedTuple):
    """The outcome of training one stage by gradient descent.

    Attributes:
        history: The rows of history.csv, one per epoch.
        epoch: The 1-based epoch whose weights the task has.
    """

    history: History
    epoch: int


def get_checkpoint_path(context: RunContext, stage_name: str, fold: Fold) -> Path:
    """Return the path of the checkpoint of `stage_name`, `detector` or `classifier`, in `fold`."""
    return context.run_directory.checkpoint_directory / f"{stage_name}{fold.number}.ckpt"


def get_stage_callback_specs(config: Config, stage_name: str) -> dict[str, specs.Spec]:
    """Return the specs in `callbacks`, by name, if `stage_name` is the run's last stage."""
    last_stage_name = "classifier" if config.model.task else "detector"
    if stage_name != last_stage_name:
        return {}
    return {name: spec for name, spec in config.callbacks.items() if spec}


def fit_task(
    context: RunContext,
    tracker: WandbTracker,
    stage_name: str,
    task: Task,
    fold: Fold,
    target_columns: Mapping[str, Column],
) -> FitResult:
    """Train `task` by gradient descent, resuming from the stage's checkpoint if there is one.

    Args:
        context: The run's shared state.
        tracker: Has the W&B run.
        stage_name: `detector` or `classifier`.
        task: The LightningModule, which is trained in place.
        fold: The indices of the training and validation images.
        target_columns: The targets of a batch, by name.

    Returns:
        The history, and the epoch that was kept.

    Raises:
        UserError: If Lightning rejects a flag or a callback, or training diverges.
    """
    gc.collect()  # a finished Trainer is in a reference cycle, and keeps its data alive
    config = context.config
    is_classifier = stage_name == "classifier"
    recipe = config.recipe if is_classifier else config.recipe.detector
    datamodule = ImageDataModule(
        context.dataset,
        split=fold,
        augment=context.augmentation,
        batch_size=recipe.batch_size,
        seed=config.seed if is_classifier else config.detector.seed,
        num_workers=config.loader.workers,
        resident_gb=config.loader.resident_gb,
        target_columns=target_columns,
    )
    log_directory = context.run_directory.path / "logs" / f"{stage_name}{fold.number}"
    checkpoint_path = get_checkpoint_path(context, stage_name, fold)
    resume_path = checkpoint_path if checkpoint_path.exists() else None
    task.strict_loading = False  # that checkpoint omits the frozen parameters
    history_callback = HistoryCallback()
    best_weights = BestEpochWeights()
    stage_flags: dict[str, Any] = {"max_epochs": recipe.epochs}
    if "log_every_n_steps" not in config.trainer:  # so that even a short epoch logs a step
        batch_count = datamodule.count_training_batches()
        stage_flags["log_every_n_steps"] = min(batch_count, _MAX_LOGGING_INTERVAL_STEPS)
    callbacks: list[Callback] = [history_callback]
    if not is_classifier:
        stage_flags["overfit_batches"] = 0
    elif config.recipe.early_stopping:
        callbacks.append(best_weights)
        if config.recipe.patience:
            callbacks.append(RecipeEarlyStopping(config.recipe.patience))

    _silence_lightning()
    try:
        callbacks += _build_callbacks(context, stage_name, fold)
        loggers = build_loggers(
            config.logger, tracker, log_directory, stage_name, fold.number, recipe.epochs
        )
        trainer = _build_trainer(context, stage_flags, callbacks, loggers, log_directory)
        if not is_classifier:
            # The stage evaluates the detector at its end. fast_dev_run would replace this flag.
            trainer.limit_val_batches = 0
        trainer.fit(task, datamodule, ckpt_path=resume_path, weights_only=True)
    except (MisconfigurationException, RuntimeError) as error:
        is_missing_metric = str(error).startswith(_MISSING_METRIC_MESSAGE)
        if not (is_missing_metric or isinstance(error, MisconfigurationException)):
            raise
        raise UserError(f"From Lightning, in the {stage_name} stage: {error}") from error
    history = [
        {**row, "stage": stage_name, "fold": fold.number} for row in history_callback.history
    ]
    return FitResult(history, best_weights.best["epoch"] or len(history))


def _silence_lightning() -> None:
    """Hide Lightning's INFO messages, and its warnings that don't apply to COIS."""
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # These print, at the INFO level, only if the user asks for them.
    for module in ("profilers", "callbacks.model_summary", "callbacks.early_stopping"):
        logging.getLogger(f"pytorch_lightning.{module}").setLevel(logging.INFO)
    # These advise more workers and no modules in eval mode, and both choices are deliberate.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings(
        "ignore",
        ".*(treespec|available but not used|`srun`|broadcast_buffers|Checkpoint directory)",
    )


def _build_callbacks(context: RunContext, stage_name: str, fold: Fold) -> list[Callback]:
    """Build the user's callbacks, and the progress bar and checkpoint unless they are disabled."""
    config = context.config
    callback_specs = get_stage_callback_specs(config, stage_name).values()
    callbacks: list[Callback] = [specs.instantiate(spec) for spec in callback_specs]
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config.trainer.get("enable_progress_bar", True) and not has_progress_bar:
        callbacks.append(StageProgressBar(f"Fold {fold.number} {stage_name}"))
    if config.trainer.get("enable_checkpointing", True):
        checkpoint_path = get_checkpoint_path(context, stage_name, fold)
        callbacks.append(ResumeCheckpoint(checkpoint_path, config.checkpoint_minutes))
    return callbacks


def _build_trainer(
    context: RunContext,
    stage_flags: Mapping[str, Any],
    callbacks: list[Callback],
    loggers: list[Logger],
    log_directory: Path,
) -> Trainer:
    """Build a Trainer for this process's device, with DDP if the run has several ranks.

    The user's flags replace the defaults, and `stage_flags` replace both.
    """
    user_flags = {
        name: specs.instantiate(value)
        for name, value in context.config.trainer.items()
        if name not in HARDWARE_FLAGS
    }
    distributed = context.distributed
    is_distributed = distributed.world_size > 1
    if is_distributed and user_flags.get("strategy", "auto") == "auto":
        user_flags["strategy"] = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
    user_plugins = user_flags.get("plugins") or []
    environment = TorchElasticEnvironment() if is_distributed else LightningEnvironment()
    default_flags: dict[str, Any] = {
        "benchmark": not user_flags.get("deterministic"),
        "default_root_dir": log_directory,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    run_flags: dict[str, Any] = {
        "accelerator": context.hardware.device.type,
        "devices": distributed.local_world_size,
        "num_nodes": distributed.world_size // distributed.local_world_size,
        "precision": context.hardware.precision,
        "plugins": [
            environment,
            AsyncCheckpointIO(AtomicCheckpointIO()),
            *(user_plugins if isinstance(user_plugins, list) else [user_plugins]),
        ],
        "callbacks": callbacks,
        "logger": loggers,
        "enable_checkpointing": True,  # since `HistoryCallback` is a `Checkpoint`
    }
    return Trainer(**{**default_flags, **user_flags, **run_flags, **stage_flags})
