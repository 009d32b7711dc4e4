"""Visual sentiment analysis with PyTorch Lightning.

Score images with the built-in model, or train a model on a table of labels:

    from cois_lightning import load, train

    predictor = load()
    for prediction in predictor.predict(["a.jpg", "photos/"]):
        print(prediction.image, prediction.prediction, prediction.score)

    custom_predictor = train("labels.csv", root="photos", out="study")

The public API:

- `load` returns a `Predictor` for the built-in model or for saved models.
- `train` trains on a table or a data frame of labels, and returns a `Predictor`.
- `Predictor` scores images, videos, directories and data frames.
- `Prediction` is the result for one image or video.
- `TransferTask`, `CoisTask` and `DetectorTask` are the LightningModules, and `ImageDataModule` is
  their LightningDataModule. They work under any `pytorch_lightning.Trainer`.
- `UserError` is raised for invalid input.

Importing the package does not import torch. The first access to a name but `UserError` does.

The import sets four environment variables, unless they are set already:
`NO_ALBUMENTATIONS_UPDATE=1`, `WANDB_ERROR_REPORTING=false`, `HF_HUB_DISABLE_TELEMETRY=1` and
`PYTORCH_ENABLE_MPS_FALLBACK=1`. `load` lists the other effects on the process.

Neither `load`, `train` nor a `Predictor` is thread-safe. Call them from one thread at a time.
"""

import importlib
import os
from typing import TYPE_CHECKING

from cois_lightning.errors import UserError

__all__ = [
    "CoisTask",
    "DetectorTask",
    "ImageDataModule",
    "Prediction",
    "Predictor",
    "TransferTask",
    "UserError",
    "load",
    "train",
]
__version__ = "0.2.0"

# These libraries send telemetry or check for updates by default, some of them on import.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Apple's MPS backend lacks a few of torchvision's operators.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

# Imported on first access, so that the command line starts without torch.
_MODULE_BY_NAME = {
    "CoisTask": "cois_lightning.tasks.classifier",
    "DetectorTask": "cois_lightning.tasks.detector",
    "ImageDataModule": "cois_lightning.data.datamodule",
    "TransferTask": "cois_lightning.tasks.classifier",
    "Prediction": "cois_lightning.inference.predictor",
    "Predictor": "cois_lightning.inference.predictor",
    "load": "cois_lightning.inference.loading",
    "train": "cois_lightning.launch.api",
}

if TYPE_CHECKING:
    from cois_lightning.data.datamodule import ImageDataModule
    from cois_lightning.inference.loading import load
    from cois_lightning.inference.predictor import Prediction, Predictor
    from cois_lightning.launch.api import train
    from cois_lightning.tasks.classifier import CoisTask, TransferTask
    from cois_lightning.tasks.detector import DetectorTask
else:
    # Hidden from type checkers, which would otherwise accept any misspelled attribute.
    def __getattr__(name: str) -> object:
        """Import and return the public object `name`."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    """Return the public names and the module's dunder attributes, for `help` and completion."""
    dunder_names = [name for name in globals() if name.startswith("__")]
    return sorted([*__all__, *dunder_names])
