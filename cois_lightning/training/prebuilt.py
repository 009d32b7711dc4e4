"""Model components that are built once per run, and the earlier runs that they come from."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from cois_lightning.config.specs import Spec
from cois_lightning.data.training_overlap import TrainingHashes


@dataclass(frozen=True)
class UpstreamRun:
    """An earlier run that this run builds on. It must not have trained on this run's test images.

    Attributes:
        override: The override that names it, such as `detector.init=runs/voc`, for messages.
        training_hashes: The hashes of its training images.
        remedy: What the error message advises if it was trained on a test image.
        model_directory: The directory of its saved model.
    """

    override: str
    training_hashes: TrainingHashes
    remedy: str
    model_directory: Path


@dataclass(frozen=True)
class PrebuiltComponent:
    """A component that a function in `model.network` returns, such as a concept encoder.

    Attributes:
        module: The component, which all folds share.
        spec: The spec that a saved model records for it.
        input_digest: A digest of everything that it was built from.
        upstream_run: The run that it comes from, if any.
    """

    module: nn.Module
    spec: Spec
    input_digest: str
    upstream_run: UpstreamRun | None = None
