"""The callbacks behind `recipe.early_stopping` and `recipe.patience`."""

import math
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, WeightAveraging
from torch import Tensor, nn

_MONITORED_METRIC = "val/loss"


class BestEpochWeights(Callback):
    """Restores the weights of the epoch with the lowest validation loss when `fit` ends.

    Unlike `ModelCheckpoint` it keeps them in memory, since writing VGG-16 to disk takes longer than
    an epoch on a GPU.

    Attributes:
        best: The `loss`, 1-based `epoch` and trainable `state` of the best epoch.
    """

    def __init__(self) -> None:
        self.best: dict[str, Any] = {"loss": math.inf, "epoch": None, "state": {}}
        self._averaged_state: dict[str, Tensor] | None = None

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Copy averaged weights, which `WeightAveraging` removes before the loss is known."""
        if batch_idx == 0 and uses_weight_averaging(trainer):
            self._averaged_state = _copy_trainable_state(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy the weights if the validation loss is the lowest so far."""
        if trainer.sanity_checking:
            return
        loss = float(trainer.callback_metrics.get(_MONITORED_METRIC, math.inf))
        if loss < self.best["loss"]:
            state = self._averaged_state or _copy_trainable_state(pl_module)
            self.best = {"loss": loss, "epoch": trainer.current_epoch + 1, "state": state}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the weights of the best epoch."""
        pl_module.load_state_dict(self.best["state"], strict=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add the best epoch to the checkpoint, under the key that version 0.1.0 used."""
        checkpoint["best"] = self.best

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Read the best epoch from the checkpoint."""
        self.best = checkpoint["best"]


class RecipeEarlyStopping(EarlyStopping):
    """Lightning's `EarlyStopping` on the validation loss, which can resume a run of 0.1.0.

    Args:
        patience: The number of validations without a lower loss after which training stops.
    """

    def __init__(self, patience: int) -> None:
        super().__init__(_MONITORED_METRIC, patience=patience, check_finite=False)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Derive the state from the best epoch. A checkpoint's own state then replaces it."""
        best = checkpoint["best"]
        self.best_score = self.best_score.new_tensor(best["loss"])
        self.wait_count = checkpoint["epoch"] + 1 - (best["epoch"] or 0)


def uses_weight_averaging(trainer: Any) -> bool:
    """Return whether one of the Trainer's callbacks validates and saves averaged weights."""
    return any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)


def remove_frozen_parameters(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict of `module` without its frozen parameters. Buffers are retained."""
    parameters = module.named_parameters(remove_duplicate=False)
    frozen_names = {name for name, parameter in parameters if not parameter.requires_grad}
    return {name: tensor for name, tensor in state.items() if name not in frozen_names}


def _copy_trainable_state(module: nn.Module) -> dict[str, Tensor]:
    """Copy the trainable parameters and the buffers of `module` to the CPU."""
    state = remove_frozen_parameters(module, module.state_dict())
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
