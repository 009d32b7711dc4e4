"""The adaptations of Lightning's checkpointing and progress bar that a run needs."""

import io
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.plugins.io import TorchCheckpointIO
from tqdm import tqdm

from cois_lightning.runtime.progress import make_progress_bar
from cois_lightning.storage.atomic import write_atomically
from cois_lightning.training.epoch_selection import remove_frozen_parameters, uses_weight_averaging


def write_checkpoint(path: Path, checkpoint: object) -> None:
    """Write `checkpoint` to `path` atomically, in the format of `torch.save`."""
    buffer = io.BytesIO()  # given a file, torch.save would hide the error of a full disk
    torch.save(checkpoint, buffer)
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(buffer.getvalue())


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically.

    Lightning copies a checkpoint from the temporary directory, so an interrupted copy would corrupt
    the previous checkpoint.
    """

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint` to the local `path`."""
        write_checkpoint(Path(path), checkpoint)


class ResumeCheckpoint(ModelCheckpoint):
    """The `ModelCheckpoint` from which an interrupted run resumes. It omits frozen parameters.

    It saves after an epoch other than the last, if enough time has passed. Lightning's
    `train_time_interval` would save within an epoch, from where resuming is not exact.

    Args:
        path: The checkpoint file, which each save replaces.
        interval_minutes: The minimum time between saves, on the clock of rank 0.
    """

    def __init__(self, path: Path, interval_minutes: float) -> None:
        super().__init__(
            path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        self._interval_seconds = 60 * interval_minutes
        self._last_save_time = time.monotonic()
        self._is_saving = False

    def state_dict(self) -> dict[str, Any]:
        """Return no state, so that a checkpoint does not depend on the run directory's path."""
        return {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save a checkpoint if one is due."""
        is_last_epoch = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        elapsed_seconds = time.monotonic() - self._last_save_time
        is_due = trainer.strategy.broadcast(elapsed_seconds >= self._interval_seconds)
        if is_due and not is_last_epoch:
            self._is_saving = True
            super().on_train_epoch_end(trainer, pl_module)
            self._is_saving = False
            self._last_save_time = time.monotonic()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Remove the frozen parameters from this callback's checkpoints, and from no others."""
        if self._is_saving and not uses_weight_averaging(trainer):  # which loads strictly
            checkpoint["state_dict"] = remove_frozen_parameters(pl_module, checkpoint["state_dict"])


class StageProgressBar(TQDMProgressBar):
    """Lightning's progress bar as one bar for all epochs, which is redrawn rarely in a log file.

    Args:
        title: The description of the bar.
    """

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def init_train_tqdm(self) -> Any:
        """Open the bar on standard error, at the batch from which training resumes."""
        batches_per_epoch = int(self.trainer.num_training_batches)
        total_batches = batches_per_epoch * (self.trainer.max_epochs or 0)
        completed_batches = batches_per_epoch * self.trainer.current_epoch
        return make_progress_bar(
            self._title, total_batches, "batch", self.is_enabled, initial=completed_batches
        )

    def init_sanity_tqdm(self) -> Any:
        """Return a disabled bar."""
        return tqdm(disable=True)

    def init_validation_tqdm(self) -> Any:
        """Return a disabled bar."""
        return tqdm(disable=True)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """Leave the bar as it is, where Lightning resets it."""

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Advance the bar."""
        self.train_progress_bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the bar as it is, where Lightning redraws it."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Display the epoch, and the metrics that were logged with `prog_bar=True`."""
        metrics = {"epoch": trainer.current_epoch + 1, **trainer.progress_bar_metrics}
        self.train_progress_bar.set_postfix(metrics, refresh=False)


class HistoryCallback(Checkpoint):
    """Records all that was logged by the end of each epoch, and logs the epoch's `seconds`.

    It subclasses `Checkpoint` because Lightning calls those after the module's own hooks. A logger
    would receive an epoch's metrics only after that epoch's checkpoint was written.

    Attributes:
        history: The metrics of each completed epoch, including those before a resume.
    """

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self._epoch_start_time = 0.0
        self._was_validated = False

    @property
    def state_key(self) -> str:
        """The key of this callback in checkpoints, which must not change with the class name."""
        return "Progress"

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the history, for a checkpoint."""
        return {"history": list(self.history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the history from a checkpoint."""
        self.history = state_dict["history"]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start timing the epoch."""
        self._epoch_start_time = time.perf_counter()
        self._was_validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note that the metrics under `val/` belong to the current epoch."""
        self._was_validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Append the epoch's row to the history."""
        metrics = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if self._was_validated or not name.startswith("val/")
        }
        seconds = time.perf_counter() - self._epoch_start_time
        pl_module.log("seconds", seconds)
        self.history.append(metrics | {"epoch": trainer.current_epoch + 1, "seconds": seconds})
