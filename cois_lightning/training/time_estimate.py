"""Estimate the duration of a run by timing a few batches of each stage."""

import logging
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch

from cois_lightning.features import Column, Source
from cois_lightning.structures import Batch
from cois_lightning.tasks.base import Task
from cois_lightning.training.context import RunContext
from cois_lightning.training.detector_stage import TrainedDetectorStage
from cois_lightning.training.plan import RunPlan

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 2 * 3600
_STEP_OVERHEAD_SECONDS = 0.002  # in Lightning and the optimizer
_FOLD_OVERHEAD_SECONDS = 2  # for loading and saving
_SOLVER_SECONDS_PER_IMAGE = 0.002  # in each fold, for a head that is fitted by a solver
_INFERENCE_COST_RATIO = 1 / 3  # relative to training on the same image
_MAX_CPU_TRIAL_BATCH_SIZE = 8  # a CPU is no faster per image on larger batches
_TRIAL_IMAGE_COUNT = 2  # a trial batch repeats this many distinct images
_PLACEHOLDER_BOX = (0.2, 0.2, 0.8, 0.8, 1, 0)  # x1, y1, x2, y2, score, class


def log_time_estimate(plan: RunPlan) -> None:
    """Log the expected duration of the run, and suggest a cheaper recipe for a long CPU run.

    Args:
        plan: The run. Its prototype models are run on a few images, and are not updated.
    """
    context = plan.context
    single_process_seconds = {
        "frozen features": _estimate_feature_seconds(plan),
        "detector": _estimate_detector_seconds(plan),
        "classifier": _estimate_classifier_seconds(plan),
    }
    seconds_by_stage = {
        name: seconds / context.distributed.world_size
        for name, seconds in single_process_seconds.items()
        if seconds
    }
    total_seconds = sum(seconds_by_stage.values()) + _FOLD_OVERHEAD_SECONDS * len(
        plan.provisional_folds
    )
    entries = [f"{name} {format_duration(seconds)}" for name, seconds in seconds_by_stage.items()]
    breakdown = f" ({', '.join(entries)})" if entries else ""
    total = format_duration(total_seconds)
    log.info("Expected duration: about %s on %s%s.", total, context.hardware, breakdown)

    can_freeze = plan.trained_stages and context.config.recipe.name != "quick"
    if total_seconds > _LONG_RUN_SECONDS and context.hardware.device.type == "cpu" and can_freeze:
        log.info("recipe=quick freezes the pretrained layers, and is much faster on a CPU.")


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds below 90 s, in minutes below 90 min, and otherwise in hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _estimate_feature_seconds(plan: RunPlan) -> float:
    """Estimate the time to compute the shared features that are not cached yet.

    It times a batch of images, and so adds up to two batches to the cache.
    """
    dataset = plan.context.dataset
    batch_size = plan.context.hardware.batch_size
    uncached_files = dataset.store.find_uncached_images(plan.shared_sources, dataset.files)
    if not uncached_files:
        return 0
    warmup_batch = uncached_files[:batch_size]
    timed_batch = uncached_files[batch_size : 2 * batch_size] or warmup_batch
    batches = iter([warmup_batch, timed_batch])

    def cache_next_batch() -> None:
        """Compute and store the features of the next batch."""
        dataset.store.populate_cache(plan.shared_sources, next(batches), show_progress=False)

    seconds_per_batch = _measure_seconds(plan.context, cache_next_batch)
    return seconds_per_batch * len(uncached_files) / batch_size


def _estimate_detector_seconds(plan: RunPlan) -> float:
    """Estimate the time to train and run the detectors that are not cached yet."""
    stage = plan.detector
    if not isinstance(stage, TrainedDetectorStage):
        return 0
    dataset = plan.context.dataset
    detector = stage.untrained_detector
    # The final folds, and so the cache entries, are known only once the duplicates are.
    are_duplicates_known = dataset.duplicate_groups_path.exists()
    folds = (
        plan.make_folds(dataset.duplicate_groups)
        if are_duplicates_known
        else plan.provisional_folds
    )
    pending_folds = [
        fold for fold in folds if not stage.get_cache_directory(detector, fold).exists()
    ]
    if not pending_folds:
        return 0
    image_count = len(dataset.files)
    boxes = torch.tensor(_PLACEHOLDER_BOX).expand(image_count, 1, len(_PLACEHOLDER_BOX))
    sources = detector.get_sources(bool(plan.context.augmentation))
    columns: dict[str, Column] = {**sources, "truth": boxes}
    training_count = sum(len(fold.train) for fold in pending_folds) * stage.optimization.epochs
    inference_count = image_count * len(pending_folds)
    task = stage.build_task(detector)
    batch_size = stage.optimization.batch_size
    seconds_per_image = _measure_seconds_per_image(plan.context, task, columns, batch_size)
    return seconds_per_image * (training_count + inference_count * _INFERENCE_COST_RATIO)


def _estimate_classifier_seconds(plan: RunPlan) -> float:
    """Estimate the time to fit the classifiers of all folds."""
    task = plan.prototype_task
    if not (plan.classifier and task):
        return 0
    training_count = sum(len(fold.train) for fold in plan.provisional_folds)
    validation_count = sum(len(fold.val) for fold in plan.provisional_folds)
    if not task.has_trainable_parameters:
        return _SOLVER_SECONDS_PER_IMAGE * (training_count + validation_count)
    encoder = task.model.encoder
    recipe = plan.context.config.recipe
    if encoder and (encoder.trained_layers or plan.context.augmentation):
        columns = task.get_sources(bool(plan.context.augmentation))
        columns |= plan.classifier.make_target_columns(plan.provisional_folds[0])
        seconds_per_image = _measure_seconds_per_image(
            plan.context, task, columns, recipe.batch_size
        )
    else:  # the features are cached, so the overhead dominates
        seconds_per_image = _STEP_OVERHEAD_SECONDS / recipe.batch_size
    images_per_epoch = training_count + validation_count * _INFERENCE_COST_RATIO
    return seconds_per_image * images_per_epoch * recipe.epochs


def _measure_seconds_per_image(
    context: RunContext, task: Task, columns: dict[str, Column], batch_size: int
) -> float:
    """Time a forward and backward pass of `task`, and return the training time per image."""
    hardware = context.hardware
    trial_batch_size = min(batch_size, len(context.dataset.files))
    if hardware.device.type == "cpu":
        trial_batch_size = min(trial_batch_size, _MAX_CPU_TRIAL_BATCH_SIZE)
    batch = _make_trial_batch(context, columns, trial_batch_size)
    task.to(hardware.device).train()

    def run_step() -> None:
        """Compute the gradients for the trial batch."""
        with hardware.autocast(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`self.log")  # the task has no Trainer yet
            loss = task.compute_loss(batch)
        loss.backward()

    seconds = _measure_seconds(context, run_step)
    task.zero_grad()
    task.cpu()
    return seconds / trial_batch_size + _STEP_OVERHEAD_SECONDS / batch_size


def _make_trial_batch(context: RunContext, columns: dict[str, Column], batch_size: int) -> Batch:
    """Make a batch of `columns` by repeating the features of the first images."""
    dataset = context.dataset
    indices = np.arange(batch_size)
    sources = {name: column for name, column in columns.items() if isinstance(column, Source)}
    other_columns = {name: column for name, column in columns.items() if name not in sources}
    files = [dataset.files[index] for index in indices[:_TRIAL_IMAGE_COUNT]]
    features = dataset.store.compute_features(list(sources.values()), files)
    repeated_indices = indices % len(files)
    batch = {name: values[repeated_indices] for name, values in zip(sources, features, strict=True)}
    other_columns["index"] = torch.arange(len(dataset.files))
    return batch | dataset.read_batch(other_columns, indices)


def _measure_seconds(context: RunContext, function: Callable[[], None]) -> float:
    """Call `function` once to warm up, and return the duration of a second call in seconds."""
    function()
    context.hardware.synchronize()
    start_time = time.perf_counter()
    function()
    context.hardware.synchronize()
    return time.perf_counter() - start_time
